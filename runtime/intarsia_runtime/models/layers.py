"""The parts that a decoder's layers are made of. Descriptions only: each runner has its own code for them.

To add a kind of mixer or MLP, describe it here and add it to `Mixer` or `Mlp`. Mypy then points at each
`match` that lacks it: one for the weights, and one in each runner.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeAlias


@dataclass(frozen=True)
class RmsNorm:
    eps: float


@dataclass(frozen=True)
class KvPages:
    """State that grows with the sequence: a key and a value for each token, in blocks of the KV pool."""

    num_heads: int
    head_size: int


@dataclass(frozen=True)
class Recurrent:
    """State of one size, into which each token is folded. It cannot be cut back, only copied beforehand."""

    num_floats: int


@dataclass(frozen=True)
class Attention:
    """Causal attention. The rotation pairs the two halves of each head."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    qkv_bias: bool = False
    qk_norm: RmsNorm | None = None  # of each head's query and key, before the rotation
    gated: bool = False  # each attended value is multiplied by the sigmoid of a further projection
    value_norm: RmsNorm | None = None  # of each head's value, with no gains
    window: int = 0  # if set, a token looks back at this many at most, itself included
    sees_whole_images: bool = False  # an image's token also sees the later ones of that image
    keys_from: int | None = None  # the layer whose keys and values it reads, having none of its own
    first_angle: int = 0  # where its frequencies begin among the decoder's

    @property
    def pages(self) -> KvPages:
        return KvPages(self.num_kv_heads, self.head_size)

    @property
    def state(self) -> KvPages | None:
        return self.pages if self.keys_from is None else None

    @property
    def angles(self) -> slice:
        return slice(self.first_angle, self.first_angle + self.head_size // 2)

    @property
    def qkv_heads(self) -> tuple[int, int, int]:
        """How many heads of queries, of keys and of values it makes."""
        own = self.num_kv_heads if self.keys_from is None else 0
        return self.num_heads, own, own


@dataclass(frozen=True)
class DeltaNet:
    """A gated delta net: each value head keeps a matrix that takes keys to values.

    Queries, keys and values pass a causal convolution and SiLU, and keys get a length of 1. A token lets the
    matrix decay, moves what it holds for the key towards the value by some strength, and reads it with the
    query. The result is normalised, and multiplied by the SiLU of a gate.
    """

    num_key_heads: int  # each serves a run of value heads
    num_value_heads: int
    head_size: int
    num_taps: int  # of the convolution
    norm: RmsNorm

    @property
    def qkv_heads(self) -> tuple[int, int, int]:
        return self.num_key_heads, self.num_key_heads, self.num_value_heads

    @property
    def channels(self) -> int:
        """Of the convolution."""
        return sum(self.qkv_heads) * self.head_size

    @property
    def window_floats(self) -> int:
        """The convolution's latest inputs. They begin the state, and the matrices follow."""
        return (self.num_taps - 1) * self.channels

    @property
    def state(self) -> Recurrent:
        return Recurrent(self.window_floats + self.num_value_heads * self.head_size**2)


@dataclass(frozen=True)
class SwiGlu:
    """`down(silu(gate(x)) * up(x))`."""

    inner_size: int
    is_gelu: bool = False  # GELU, in its tanh form, takes SiLU's place


@dataclass(frozen=True)
class Experts:
    """A router scores `count` MLPs for each token, and the best are summed, weighted by a softmax."""

    count: int
    num_active: int
    expert: SwiGlu
    renormalised: bool = True  # the softmax is over the active experts alone
    has_shared: bool = False  # one more takes every token, weighted by the sigmoid of a score of its own

    @property
    def num_stored(self) -> int:
        return self.count + self.has_shared

    @property
    def num_picks(self) -> int:
        """How many experts a token passes."""
        return self.num_active + self.has_shared


@dataclass(frozen=True)
class DenseAndExperts:
    """The sum of both, each normalised.

    The experts and their router have norms of the stream of their own. Each expert has a learned factor.
    """

    dense: SwiGlu
    experts: Experts
    norm: RmsNorm


@dataclass(frozen=True)
class LayerInput:
    """`out(gelu(gate(x)) * own)`, where each layer has its `own` view of the token.

    That is a normalised projection of the token's first embedding, plus its part of a row of a second table.
    """

    size: int
    norm: RmsNorm
    table_scale: float
    image_token_id: int  # whose row an image's tokens take


# A mixer lets a token read earlier ones. Its `state` says what it keeps of them between steps.
Mixer: TypeAlias = Attention | DeltaNet
Mlp: TypeAlias = SwiGlu | Experts | DenseAndExperts
Part: TypeAlias = Mixer | Mlp | LayerInput


@dataclass(frozen=True)
class Layer:
    """`x += mixer(mixer_norm(x))`, and then `x += mlp(mlp_norm(x))`."""

    mixer_norm: RmsNorm
    mixer: Mixer
    mlp_norm: RmsNorm
    mlp: Mlp
    out_norm: RmsNorm | None = None  # of each part's output before it is added, with gains of its own
    own_input: LayerInput | None = None  # a third part, which reads `x` with no norm
    is_scaled: bool = False  # a learned number multiplies `x` at the end

    @property
    def parts(self) -> list[tuple[str, RmsNorm | None, Part]]:
        """In order, each after the name that its norms' weights begin with, and the norm of its input."""
        both: list[tuple[str, RmsNorm | None, Part]] = [
            ("mixer", self.mixer_norm, self.mixer),
            ("mlp", self.mlp_norm, self.mlp),
        ]
        return [*both, ("own", None, self.own_input)] if self.own_input else both

    @property
    def experts(self) -> Experts | None:
        mlp = self.mlp.experts if isinstance(self.mlp, DenseAndExperts) else self.mlp
        return mlp if isinstance(mlp, Experts) else None


def state_spans(layers: Iterable[Layer]) -> dict[int, slice]:
    """Where each layer with recurrent state has its floats in a state slot, by the layer's index."""
    spans, end = {}, 0
    for index, layer in enumerate(layers):
        if isinstance(state := layer.mixer.state, Recurrent):
            spans[index] = slice(end, end := end + state.num_floats)
    return spans


def state_floats(layers: Iterable[Layer]) -> int:
    """The size of a state slot, which holds the recurrent state of one sequence. 0 if no layer has any."""
    return sum(span.stop - span.start for span in state_spans(layers).values())
