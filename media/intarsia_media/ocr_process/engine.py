"""RapidOCR's two networks: one finds lines of print, and one spells a line.

They are run directly, since RapidOCR's own pipeline downloads a model that it misses, pads every line to its
batch's longest, and keeps no letter's place.
"""

import math
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files
from typing import Any, NamedTuple

import cv2
import numpy as np
import onnxruntime
from numpy.typing import NDArray
from rapidocr.ch_ppocr_det.utils import DBPostProcess

Pixels = NDArray[Any]  # (height, width, RGB), in bytes
Quad = NDArray[np.float32]  # (4, 2): clockwise from where its line starts, at the top

LINE_HEIGHT = 48  # pixels, as the second network takes a line
_LONGEST_LINE = 4800
_MAX_LINES = 3000
_SEARCH_PIXELS, _MOST_SEARCH_PIXELS = 1.3e6, 5e6  # the second is for small print
_LOWEST_LINE = 13  # pixels, as the first network sees it


class Sign(NamedTuple):
    text: str
    place: float  # as a share of its line's length
    confidence: float


class Engine:
    def __init__(self, threads: int) -> None:
        cv2.setNumThreads(1)
        self._finder, self._speller = _session("det", threads), _session("rec", 1)
        self._threads = ThreadPoolExecutor(threads)  # a line each
        self._alphabet = [
            "",
            *self._speller.get_modelmeta().custom_metadata_map["character"].splitlines(),
            " ",
        ]
        self._quads = DBPostProcess(0.3, 0.5, _MAX_LINES, unclip_ratio=1.6, use_dilation=True)

    def find_lines(self, image: Pixels) -> list[Quad]:
        num_pixels = image.shape[0] * image.shape[1]
        scale = min(math.sqrt(_SEARCH_PIXELS / num_pixels), 1)
        quads = self._find(image, scale)
        height = float(np.percentile([min(sides(quad)) for quad in quads], 25)) if quads else math.inf
        closer = min(1.3 * _LOWEST_LINE / height, math.sqrt(_MOST_SEARCH_PIXELS / num_pixels), 2)
        return self._find(image, closer) if height * scale < _LOWEST_LINE and closer > scale else quads

    def spell(self, strips: Iterable[Pixels]) -> list[list[Sign]]:
        return list(self._threads.map(self._spell, strips))

    def _find(self, image: Pixels, scale: float) -> list[Quad]:
        height, width = (max(round(side * scale / 32), 1) * 32 for side in image.shape[:2])
        small = cv2.resize(
            image, (width, height), interpolation=cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
        )
        quads, _ = self._quads(_run(self._finder, small), image.shape[:2])
        return [quad.astype(np.float32) for quad in quads]

    def _spell(self, strip: Pixels) -> list[Sign]:
        chances = _run(self._speller, strip)[0]  # (columns, letters)
        best = chances.argmax(axis=1)
        starts = np.flatnonzero(np.diff(best, prepend=-1, append=-1))  # a letter may fill several columns
        return [
            Sign(self._alphabet[best[at]], (at + end) / 2 / len(best), float(chances[at:end, best[at]].max()))
            for at, end in zip(starts[:-1].tolist(), starts[1:].tolist(), strict=True)
            if best[at]
        ]


def sides(quad: Quad) -> tuple[float, float]:
    """Along its line, and across."""
    return max(math.dist(quad[0], quad[1]), 1), max(math.dist(quad[0], quad[3]), 1)


def strip_of(image: Pixels, quad: Quad) -> Pixels:
    """The line, level and LINE_HEIGHT high."""
    length, height = sides(quad)
    size = (min(max(round(length / height * LINE_HEIGHT / 8), 2) * 8, _LONGEST_LINE), LINE_HEIGHT)
    width, tall = (round(length), round(height)) if height > 1.5 * LINE_HEIGHT else size  # a warp would alias
    corners = np.array([[0, 0], [width, 0], [width, tall], [0, tall]], np.float32)
    matrix = cv2.getPerspectiveTransform(quad, corners)
    level = cv2.warpPerspective(
        image, matrix, (width, tall), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REPLICATE
    )
    return cv2.resize(level, size, interpolation=cv2.INTER_AREA)


def _session(kind: str, threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    options.enable_mem_pattern = False  # no two inputs have one shape
    path = files("rapidocr") / "models" / f"PP-OCRv6_{kind}_small.onnx"
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def _run(session: Any, image: Pixels) -> NDArray[np.float32]:
    planes = image.transpose(2, 0, 1)[np.newaxis, ::-1].astype(
        np.float32, order="C"
    )  # they were trained on BGR
    result: NDArray[np.float32] = session.run(None, {"x": planes / 127.5 - 1})[0]
    return result
