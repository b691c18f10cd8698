"""A tower as a list of layers, each naming its tensors. Descriptions only: no weights and no arithmetic.

A family describes its tower in its `description.py`, and every encoder runs that. To add a kind of layer,
describe it here and add it to `TowerLayer`. Mypy then points at each `match` that lacks it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any, TypeAlias

from intarsia_runtime.models.base import TowerFamily


@dataclass(frozen=True)
class Limits:
    """The least and the most that a matrix takes in and gives out. Other values are clamped."""

    name: str


@dataclass(frozen=True)
class Linear:
    """An [outputs, inputs] matrix, and perhaps a bias."""

    weight: str
    bias: str | None
    outputs: int
    inputs: int
    third: int | None = None  # if set, the tensors hold queries (0), keys (1) and values (2) together
    turns: int = 1  # how often those three take turns
    transposed: bool = False  # in the checkpoint
    limits: Limits | None = None  # only in a `NormedBlock`
    axial_head: int = 0  # if set, outputs are heads of this size, each half of which is rotated by itself


@dataclass(frozen=True)
class Norm:
    """A layer norm, or an RMS norm, which has no bias. As a layer of its own, `x = norm(x)`."""

    name: str  # empty for an RMS norm with no gains
    size: int
    eps: float
    is_rms: bool = False
    offset: float = 0  # the gains are `(stored + offset) * factor`
    factor: float = 1
    is_axial: bool = False  # it is of a head as in `Linear.axial_head`


@dataclass(frozen=True)
class Positions:
    """A learned square table, with a row for each place."""

    name: str
    side: int
    stretched_to: int = 0  # if set, it is resized to this side once, bicubically
    by_axis: bool = False  # instead it has a row for each column, and then one for each row

    @property
    def rows(self) -> int:
        return 2 * self.side if self.by_axis else (self.stretched_to or self.side) ** 2


@dataclass(frozen=True)
class Patches:
    """Turns each patch into a row. Rows go cell by cell, where a cell is `cell` x `cell` patches."""

    linear: Linear  # a convolution
    size: int
    cell: int = 1
    side: int = 0  # of every piece, in patches. If 0, pieces vary, and the family's inputs place each patch
    frames: int = 0  # the depth of a 3-D convolution
    positions: Positions | None = None
    class_token: str | None = None  # an extra first row, with the first row of the positions
    is_flat: bool = False  # the filters are stored as a matrix, in the order of a patch's bytes

    @property
    def rows(self) -> int:
        """Of every piece, or 0 if pieces vary."""
        return self.side**2 + bool(self.class_token)


@dataclass(frozen=True)
class Tokens:
    """Turns each token into a row: the sum of its word's, its position's and perhaps its type's."""

    width: int
    words: str
    vocab_size: int
    positions: str
    num_positions: int
    first_position: int = 0
    types: str | None = None
    num_types: int = 1


@dataclass(frozen=True)
class Attention:
    query: Linear
    key: Linear
    value: Linear
    out: Linear
    num_heads: int
    rotary: bool = False  # by the inputs' `cos` and `sin`, pairing the two halves of each head
    window: int = 0  # if set, a patch sees only its window, which has at most this many patches
    is_causal: bool = False  # a token sees none after it

    @property
    def head_size(self) -> int:
        return self.query.outputs // self.num_heads


@dataclass(frozen=True)
class Mlp:
    """`down(activation(up(x)))`."""

    up: Linear
    activation: str  # as Transformers names it
    down: Linear


@dataclass(frozen=True)
class GatedMlp:
    """`down(activation(gate(x)) * up(x))`."""

    gate: Linear
    up: Linear
    activation: str
    down: Linear


@dataclass(frozen=True)
class Block:
    """`x += attention(attention_norm(x))`, and then `x += mlp(mlp_norm(x))`.

    With `norms_after`, `x = attention_norm(x + attention(x))`, and so on. Only a text tower's may have it.
    """

    attention_norm: Norm
    attention: Attention
    mlp_norm: Norm
    mlp: Mlp | GatedMlp
    norms_after: bool = False


@dataclass(frozen=True)
class NormedBlock:
    """A block with a gated MLP, in which each head and each part's output has an RMS norm too."""

    block: Block
    head_norms: tuple[Norm, Norm, Norm]  # of queries, keys and values, before any rotation
    attention_out_norm: Norm
    mlp_out_norm: Norm

    @property
    def mlp(self) -> GatedMlp:
        assert isinstance(self.block.mlp, GatedMlp)
        return self.block.mlp


@dataclass(frozen=True)
class Averager:
    """Gives a row of the embedding for each cell: `projection(norm(mean of its patches * factor))`."""

    norm: Norm
    projection: Linear
    factor: float = 1
    standard: str = ""  # if set, the norm takes `(that - NAMEbias) * NAMEscale`


@dataclass(frozen=True)
class Merger:
    """Gives a row of the embedding for each cell, from its patches side by side. It leaves `x` as it is."""

    norm: Norm | None  # of each patch or of the whole cell, as its size says
    projection: Linear | Mlp
    slot: int = 0  # the embedding has the rows of slot 0, of slot 1 and so on side by side
    depths: tuple[
        int, ...
    ] = ()  # if set, it reads `x` as it was after each of these many layers, side by side


@dataclass(frozen=True)
class Resampler:
    """Gives the whole embedding: learned queries attend to the patches."""

    queries: Positions
    positions: Positions  # added to the queries as it is, and to the keys stretched
    query_norm: Norm
    widen: Linear | None
    patch_norm: Norm
    attention: Attention
    norm: Norm
    projection: Linear


@dataclass(frozen=True)
class Probe:
    """Gives the whole embedding, one row: a learned query attends to the patches, and an MLP adds to that."""

    query: str
    patch_norm: Norm
    attention: Attention
    norm: Norm
    mlp: Mlp


@dataclass(frozen=True)
class ClassRow:
    """Gives the whole embedding, one row, from the class token's."""

    norm: Norm
    projection: Linear


TowerLayer: TypeAlias = Norm | Block | NormedBlock | Merger | Averager | Resampler | Probe | ClassRow


@dataclass(frozen=True)
class TowerSpec:
    patches: Patches
    layers: tuple[TowerLayer, ...]
    skipped_rows: int = 0  # the first rows of the output, which are no part of the embedding

    @property
    def width(self) -> int:
        return self.patches.linear.outputs

    @property
    def gives_vector(self) -> bool:
        """Whether it is an embedder's."""
        return isinstance(self.layers[-1], Probe | ClassRow)


@dataclass(frozen=True)
class TextSpec:
    """A token sees only those of its own text. The last layer's rows are pooled."""

    tokens: Tokens
    layers: tuple[Norm | Block, ...]

    @property
    def width(self) -> int:
        return self.tokens.width


def describe_tower(family: TowerFamily) -> TowerSpec:
    spec: TowerSpec = import_module(f"{__package__}.{family.name}.description").describe(family)
    return spec


def linear(name: str, outputs: int, inputs: int, bias: bool = True) -> Linear:
    return Linear(f"{name}.weight", f"{name}.bias" if bias else None, outputs, inputs)


def fused_attention(qkv: Linear, out: Linear, num_heads: int, turns: int = 1) -> Attention:
    """`qkv` has the shape of one third."""
    query, key, value = (replace(qkv, third=third, turns=turns) for third in range(3))
    return Attention(query, key, value, out, num_heads)


def mlp(up: str, down: str, width: int, inner: int, activation: str, outputs: int = 0) -> Mlp:
    return Mlp(linear(up, inner, width), activation, linear(down, outputs or width, inner))


def clip_block(name: str, width: int, inner: int, num_heads: int, eps: float, activation: str) -> Block:
    """As Transformers names it, in SigLIP too."""
    query, key, value, out = (
        linear(f"{name}.self_attn.{x}_proj", width, width) for x in ("q", "k", "v", "out")
    )
    return Block(
        Norm(f"{name}.layer_norm1", width, eps),
        Attention(query, key, value, out, num_heads),
        Norm(f"{name}.layer_norm2", width, eps),
        mlp(f"{name}.mlp.fc1", f"{name}.mlp.fc2", width, inner, activation),
    )


def clip_blocks(root: str, config: Mapping[str, Any]) -> list[Block]:
    names = ("hidden_size", "intermediate_size", "num_attention_heads", "layer_norm_eps", "hidden_act")
    shape = [config[name] for name in names]
    return [clip_block(f"{root}.encoder.layers.{i}", *shape) for i in range(config["num_hidden_layers"])]


def clip_patches(prefix: str, config: Mapping[str, Any]) -> Patches:
    size, side = config["patch_size"], config["image_size"] // config["patch_size"]
    return Patches(
        linear(f"{prefix}embeddings.patch_embedding", config["hidden_size"], 3 * size**2, bias=False),
        size,
        side=side,
        positions=Positions(f"{prefix}embeddings.position_embedding.weight", side),
        class_token=f"{prefix}embeddings.class_embedding",
    )


def clip_text(config: Mapping[str, Any], is_causal: bool) -> TextSpec:
    """CLIP's text tower, and SigLIP's."""
    width, tables = config["hidden_size"], "text_model.embeddings"
    tokens = Tokens(
        width,
        f"{tables}.token_embedding.weight",
        config["vocab_size"],
        f"{tables}.position_embedding.weight",
        config["max_position_embeddings"],
    )
    blocks = (
        replace(block, attention=replace(block.attention, is_causal=is_causal))
        for block in clip_blocks("text_model", config)
    )
    return TextSpec(tokens, (*blocks, Norm("text_model.final_layer_norm", width, config["layer_norm_eps"])))
