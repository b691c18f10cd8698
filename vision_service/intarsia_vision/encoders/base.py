"""What the service needs from a back end that runs a tower."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from hashlib import sha256
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from intarsia.settings import Settings
from intarsia_runtime.devices import DeviceProfile
from intarsia_runtime.models.base import TowerFamily
from intarsia_runtime.models.text_tower import TextTower, Tower

Inputs = Mapping[str, NDArray[Any]]
Pixels = NDArray[np.uint8]  # [height, width, 3]
Embeddings = NDArray[Any]  # float32, float16 or bfloat16


class Encoder(ABC):
    """Opened by its constructor, which builds what is missing. One thread uses it."""

    name: ClassVar[str]
    overflows_like_torch: ClassVar[bool] = False  # it has Torch's precision, so Torch is no cure for a NaN

    device: str
    precision: str  # part of every embedding's key
    max_batch: int
    artifact: Path | None = None  # the built files that it runs, with fp32's output for the self-check
    environment: tuple[object, ...] = ()  # whatever else could change the self-check's result

    @abstractmethod
    def __init__(self, family: Tower, settings: Settings, profile: DeviceProfile) -> None: ...

    @abstractmethod
    def run(self, inputs: Inputs) -> Embeddings:
        """[batch, rows, width] for at most `max_batch` pieces, in memory that nothing will reuse."""

    def close(self) -> None:  # noqa: B027
        """Give back device memory that another encoder may need."""

    @property
    def on_cpu(self) -> bool:
        return self.device == "cpu"

    def encode(self, inputs: Inputs, count: int = 1) -> Embeddings:
        """[count, rows, width] for the stacked inputs of any number of pieces."""
        if count <= self.max_batch:
            return self.run(inputs)
        parts = (slice(start, start + self.max_batch) for start in range(0, count, self.max_batch))
        return np.concatenate([self.run({name: x[part] for name, x in inputs.items()}) for part in parts])


def is_batched(family: Tower) -> bool:
    return all(axes.get(0) == "batch" for axes in family.tower_axes.values())


def batch_size(family: Tower, settings: Settings, on_cpu: bool) -> int:
    # One tile keeps a CPU busy, so a batch there would only lengthen the wait of a live request.
    return (settings.encoder_batch_size or (1 if on_cpu else 16)) if is_batched(family) else 1


def stack_inputs(family: TowerFamily, pieces: Sequence[Pixels]) -> Inputs:
    each = [family.tower_inputs(pixels) for pixels in pieces]
    return {name: np.concatenate([inputs[name] for inputs in each]) for name in each[0]}


def sample_inputs(family: Tower) -> Inputs:
    if isinstance(family, TextTower):
        return family.sample_pack(2)
    return stack_inputs(family, [sample_pixels(*family.sample_piece_sizes()[0])])


def identity_of(family: Tower) -> dict[str, object]:
    """What an export depends on, besides code."""
    model = {"model": family.checkpoint.tower_fingerprint}
    return (
        {**model, "text": sha256(repr(family.spec).encode()).hexdigest()}
        if isinstance(family, TextTower)
        else {**model}
    )


def sample_pixels(width: int, height: int, seed: int = 0) -> Pixels:
    """Blocks of colour with some grain: unlike noise alone, it gives the tower distinct rows."""
    random = np.random.default_rng(seed)
    blocks = random.integers(0, 224, (8, 8, 3), np.uint8)
    picture: Pixels = blocks[np.arange(height) * 8 // height][:, np.arange(width) * 8 // width]
    picture += random.integers(0, 32, picture.shape, np.uint8)
    return picture
