"""How much of a picture the tower sees: the request's options, the server's limit, and slices."""

import math
from functools import cached_property

from intarsia.errors import ImageError
from intarsia.settings import Settings
from intarsia.v1.common_pb2 import DETAIL_AUTO, DETAIL_HIGH, DETAIL_LOW, ImageSource
from intarsia_runtime.models.base import Crop, ImagePlan, Resize, TowerFamily
from intarsia_runtime.models.embedders import TwoTowerFamily
from intarsia_vision.resolving.preprocess import piece_size

# A picture is very long if it passes both. Shrunk whole, its text could not be read.
_LONG_SIDE, _LONG_ASPECT = 4096, 4
_LEAST_SHORT_SIDE = 16  # a thinner one holds no line of text
_OVERLAP = 1 / 32  # of a slice, so that a line which one slice cuts is whole in the next
# An embedder's picture is decoded at this many times its tower's side. With SigLIP 2, that keeps a mean
# cosine of 0.9997 with the full picture's vector, where twice gives 0.9985 and once 0.989.
_EMBEDDER_MARGIN = 3


class Planner:
    def __init__(self, family: TowerFamily, settings: Settings) -> None:
        self._family, self._max_tokens, self._max_tiles = (
            family,
            settings.max_image_tokens,
            settings.max_tiles,
        )
        self._makes_one_vector = isinstance(family, TwoTowerFamily)
        # All that changes a plan besides the model, the picture's size and its ImageSource.
        self.fingerprint = str(self._max_tokens)

    @cached_property
    def pixels_per_token(self) -> int:
        """0 for a tower that takes one size, which no option changes."""
        least = self._family.plan_image(1, 1, DETAIL_LOW, 0)
        if _count_tokens(least) == _count_tokens(self._family.plan_image(4096, 4096, DETAIL_HIGH, 0)):
            return 0
        return math.prod(piece_size(least.pieces[0])) // least.pieces[0].rows

    def plan(self, width: int, height: int, source: ImageSource) -> ImagePlan:
        def within(max_pixels: int) -> ImagePlan:
            min_pixels = source.min_pixels if self.pixels_per_token else 0
            return self._family.plan_at_least(width, height, source.detail, max_pixels, min_pixels)

        plan = within(source.max_pixels)
        if self._max_tokens and _count_tokens(plan) > self._max_tokens:
            return within(self._max_tokens * self.pixels_per_token)
        return plan

    def slices(self, width: int, height: int, source: ImageSource) -> list[Crop]:
        """Equal parts in reading order, each to be planned as a picture of its own; or just the whole."""
        short, long = sorted((width, height))
        whole = [Crop(0, 0, width, height)]
        if (
            source.detail != DETAIL_AUTO
            or self._makes_one_vector
            or short < _LEAST_SHORT_SIDE
            or long <= max(_LONG_SIDE, _LONG_ASPECT * short)
        ):
            return whole
        longest = self._family.slice_length(short) if self.pixels_per_token else short
        overlap = int(longest * _OVERLAP)
        count = math.ceil((long - overlap) / (longest - overlap))
        if count <= 1:
            return whole
        length = max(short, math.ceil((long - overlap) / count) + overlap)
        pieces = self.plan(min(width, length), min(height, length), source).pieces
        if 0 < source.max_pixels < count * sum(math.prod(piece_size(piece)) for piece in pieces):
            return whole
        if (tiles := count * len(pieces)) > self._max_tiles:
            raise ImageError(
                f"it makes {tiles:,} tiles, and the limit is {self._max_tiles} (--max-tiles); "
                f"it {slicing_advice(f'{width}x{height}')}"
            )
        starts = (round(index * (long - length) / (count - 1)) for index in range(count))
        if width > height:
            return [Crop(start, 0, start + length, height) for start in starts]
        return [Crop(0, start, width, start + length) for start in starts]

    def needed_size(self, source: ImageSource, width: int, height: int) -> tuple[int, int]:
        """The least at which the picture may be decoded."""
        part = self.slices(width, height, source)[0]
        plan = self.plan(part.right, part.bottom, source)
        firsts = [step for piece in plan.pieces if isinstance(step := piece.steps[0], Resize)]
        margin = _EMBEDDER_MARGIN if self._makes_one_vector else 1
        return (
            math.ceil(margin * max(step.width for step in firsts) * width / part.right),
            math.ceil(margin * max(step.height for step in firsts) * height / part.bottom),
        )


def _count_tokens(plan: ImagePlan) -> int:
    return sum(piece.rows for piece in plan.pieces)


def slicing_advice(size: str) -> str:
    return (
        f"has {size} pixels and so is read in slices: send a part, or set detail to high to shrink it whole"
    )
