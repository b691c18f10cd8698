"""A checkpoint's own drafter: a few layers that were trained beside a decoder, to guess its next tokens.

They take a token's embedding, and the decoder's normalised output for the token before. For a further
guess, their own output takes the place of the decoder's.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from intarsia_runtime.checkpoints.checkpoint import Checkpoint
from intarsia_runtime.models.layers import Layer, RmsNorm


@dataclass(frozen=True)
class Clusters:
    """The head's rows lie in `count` equal runs. A router scores those, and only the best are computed."""

    count: int
    num_active: int


@dataclass(frozen=True)
class DraftSpec:
    """A projection of each of the two inputs, whose sum passes `layers` and `norm`.

    A layer has attention, with keys of its own or with `keys_from` naming one of the decoder's layers.
    """

    hidden_size: int
    layers: tuple[Layer, ...]
    norm: RmsNorm
    input_norm: RmsNorm | None = None  # of each input, with gains of its own
    has_own_head: bool = False  # and a projection of its output to the decoder's width
    clusters: Clusters | None = None

    @property
    def keeps_keys(self) -> bool:
        """Then each token but the first has keys, and a further guess is one position further on."""
        return any(layer.mixer.state for layer in self.layers)


class DraftLayers(ABC):
    name: str  # for people
    spec: DraftSpec
    checkpoint: Checkpoint

    @abstractmethod
    def draft_weights(self) -> Iterator[tuple[str, NDArray[Any]]]:
        """As `DecoderFamily.decoder_weights`, with the names that `draft_weights_of` has."""


def split_inputs(matrix: NDArray[Any]) -> Iterator[tuple[str, NDArray[Any]]]:
    """Checkpoints have one matrix for both inputs, the embedding first."""
    half = matrix.shape[-1] // 2
    yield from (("embedded_proj.weight", matrix[..., :half]), ("earlier_proj.weight", matrix[..., half:]))
