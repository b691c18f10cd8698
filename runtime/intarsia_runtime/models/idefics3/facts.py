"""Idefics3, SmolVLM and SmolVLM2: a grid of square tiles, then one tile that shows the whole image."""

import json
import math
import re
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Resampling

from intarsia.clips import Clip
from intarsia.v1.common_pb2 import DETAIL_AUTO, DETAIL_HIGH, DETAIL_LOW, Detail
from intarsia_runtime.checkpoints.checkpoint import Checkpoint
from intarsia_runtime.checkpoints.vocabulary import encode_text
from intarsia_runtime.models.base import Crop, ImagePlan, Moment, PiecePlan, Resize, VisionLanguageFamily
from intarsia_runtime.models.llama_style import LlamaStyleFamily

_FENCE = "<fake_token_around_image>"
_REFERENCE_MAX_EDGE = 4096
# Those that frame a turn or an image. In a vocabulary of DocTags, every other added token is a tag.
_PROMPT_TOKEN = re.compile(rf"<\|.*\|>|<row_\d+_col_\d+>|<image>|<global-img>|<end_of_utterance>|{_FENCE}")
_ONES = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven"),
    *("twelve", "thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")

Steps = tuple[Resize | Crop, ...]


class Idefics3(VisionLanguageFamily, LlamaStyleFamily):
    name = "idefics3"
    text_config_can_tie = False
    decoder_prefixes = ("model.text_model.",)
    image_marker = "<image>"
    tower_axes: ClassVar = {"pixels": {0: "batch"}}

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        config, processor = checkpoint.config, self.preprocessing
        self.tile_size: int = processor.get("max_image_size", {}).get("longest_edge", 364)
        self.pixel_mean = processor.get("image_mean", (0.5, 0.5, 0.5))
        self.pixel_std = processor.get("image_std", (0.5, 0.5, 0.5))
        self._image_token_id: int = config.get("image_token_id", 128257)
        self._longest_edge: int = processor.get("size", {}).get("longest_edge", 4 * 364)
        self._rescales: bool = processor.get("do_resize", True)
        self._splits: bool = processor.get("do_image_splitting", True)
        self._resample: int = processor.get("resample", Resampling.LANCZOS)
        patches = self.tile_size // config["vision_config"].get("patch_size", 32)
        self._rows_per_tile: int = (patches // config.get("scale_factor", 2)) ** 2
        if _writes_doctags(checkpoint.folder):
            # It learnt from pages enlarged to the reference size, and misreads digits at any other.
            self.default_detail, self.page_prompt = DETAIL_HIGH, "Convert this page to docling."
            self.reads_only_pages = True
            added = json.loads((checkpoint.folder / "tokenizer.json").read_bytes())["added_tokens"]
            self.text_tags = frozenset(
                t["content"] for t in added if not _PROMPT_TOKEN.fullmatch(t["content"])
            )

    def plan_image(self, width: int, height: int, detail: Detail.ValueType, max_pixels: int) -> ImagePlan:
        tile = self.tile_size
        scaled = self._reference_size(width, height)
        reference_grid = self._reference_grid(*scaled)
        rows, columns = (1, 1) if detail == DETAIL_LOW else reference_grid
        max_tiles = rows * columns
        if detail == DETAIL_AUTO:
            rows = min(rows, max(1, (height + tile // 2) // tile))
            columns = min(columns, max(1, (width + tile // 2) // tile))
            max_tiles = math.ceil(width * height / tile**2)
        if max_pixels:
            max_tiles = min(max_tiles, max_pixels // tile**2 - 1)  # less the overview
        while rows * columns > max(1, max_tiles):
            # Give up resolution on the axis that has more of it.
            if columns == 1 or (rows > 1 and rows * width > columns * height):
                rows -= 1
            else:
                columns -= 1

        to_grid: Steps = (Resize(columns * tile, rows * tile, self._resample),)
        to_overview: Steps = (Resize(tile, tile, self._resample),)
        if detail == DETAIL_HIGH and (rows, columns) == reference_grid:
            to_grid = (Resize(*scaled, self._resample), *to_grid)
            to_overview = to_grid if rows * columns == 1 else (*to_grid, *to_overview)
        return self._lay_out(rows, columns, to_grid, to_overview)

    def tower_inputs(self, pixels: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
        return {"pixels": pixels[None]}

    def sample_piece_sizes(self) -> list[tuple[int, int]]:
        return [(self.tile_size, self.tile_size)]

    def _reference_size(self, width: int, height: int) -> tuple[int, int]:
        """The reference processor's first resize, with its floating-point rounding."""
        if not self._rescales:
            return width, height
        width, height = _with_longest_edge(width, height, self._longest_edge, even=True)
        if max(width, height) > _REFERENCE_MAX_EDGE:
            return _with_longest_edge(width, height, _REFERENCE_MAX_EDGE, even=False)
        return width, height

    def _reference_grid(self, width: int, height: int) -> tuple[int, int]:
        if not self._splits:
            return 1, 1
        tile = self.tile_size
        width, height = _with_longest_edge(width, height, math.ceil(max(width, height) / tile) * tile, False)
        return math.ceil(height / tile), math.ceil(width / tile)

    def _lay_out(self, rows: int, columns: int, to_grid: Steps, to_overview: Steps) -> ImagePlan:
        tile, folder = self.tile_size, self.checkpoint.folder
        token_ids: list[int] = []
        pieces: list[PiecePlan] = []

        def add_piece(heading: str, steps: Steps) -> None:
            # The tags are single tokens in SmolVLM's vocabulary and ordinary text in some others.
            token_ids.extend(encode_text(folder, heading))
            pieces.append(PiecePlan(len(token_ids), self._rows_per_tile, steps))
            token_ids.extend([self._image_token_id] * self._rows_per_tile)

        is_split = rows * columns > 1
        for row, column in np.ndindex(rows, columns) if is_split else ():
            line_break = "\n" if row and not column else ""
            crop = Crop(column * tile, row * tile, (column + 1) * tile, (row + 1) * tile)
            add_piece(f"{line_break}{_FENCE}<row_{row + 1}_col_{column + 1}>", (*to_grid, crop))
        add_piece(("\n\n" if is_split else "") + f"{_FENCE}<global-img>", to_overview)
        return ImagePlan((*token_ids, *encode_text(folder, _FENCE)), tuple(pieces), (rows, columns))


class SmolVLM2(Idefics3):
    """Adds video: a sentence that introduces it, then each frame as one tile, after its time."""

    frames_have_one_size = True
    video_marker = "<video>"
    video_edges = ("You are provided the following series of", "\n\n")

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._sampling = {"fps": 1, "max_frames": 64} | self.preprocessing.get("video_sampling", {})
        self.video_fps = self._sampling["fps"]

    @property
    def usual_most_frames(self) -> int:
        return int(self._sampling["max_frames"])

    def choose_frames(self, clip: Clip, count: int, fps: float, most: int) -> list[int]:
        first, last = 0, clip.num_frames - 1
        if clip.seconds - 2 > most * fps:  # the reference then leaves out a second at each end
            inner = int(clip.frame_rate), min(last, int(clip.num_frames - clip.frame_rate))
            first, last = inner if inner[1] - inner[0] >= max(1, count - 1) else (first, last)
        return sorted({*np.linspace(first, last, count, dtype=int).tolist()})

    def plan_video(
        self, clip: Clip, frames: Sequence[int], detail: Detail.ValueType, max_pixels: int, min_pixels: int
    ) -> list[Moment]:
        folder, rows = self.checkpoint.folder, self._rows_per_tile
        steps: Steps = (Resize(self.tile_size, self.tile_size, self._resample),)
        if detail == DETAIL_HIGH:
            steps = (Resize(*self._reference_size(clip.width, clip.height), self._resample), *steps)
        length = timedelta(seconds=int(clip.seconds))
        text = f" {_in_words(len(frames))} frames from a {length} [H:MM:SS] video.\n"
        moments = []
        for frame in frames:
            minutes, seconds = divmod(int(frame / clip.frame_rate), 60)
            heading = encode_text(
                folder, f"{text}\nFrame from {minutes:02}:{seconds:02}:{_FENCE}<global-img>"
            )
            token_ids = (*heading, *[self._image_token_id] * rows, *encode_text(folder, _FENCE))
            plan, text = ImagePlan(token_ids, (PiecePlan(len(heading), rows, steps),), (1, 1)), ""
            moments.append(Moment((frame,), plan))
        return moments


def _writes_doctags(folder: Path) -> bool:
    """Whether its vocabulary has the tag that opens a page. Parsing the file would slow every start."""
    path = folder / "tokenizer.json"
    return path.is_file() and b'"<doctag>"' in path.read_bytes()


def _with_longest_edge(width: int, height: int, edge: int, even: bool) -> tuple[int, int]:
    aspect = width / height
    short = int(edge / aspect) if width >= height else int(edge * aspect)
    short = max(1, short + (short % 2 if even else 0))
    return (edge, short) if width >= height else (short, edge)


def _in_words(number: int) -> str:
    """Below 1,000."""
    if number >= 100:
        return f"{_ONES[number // 100]} hundred" + (f" and {_in_words(number % 100)}" if number % 100 else "")
    if number >= 20:
        return _TENS[number // 10 - 2] + (f"-{_ONES[number % 10]}" if number % 10 else "")
    return _ONES[number]
