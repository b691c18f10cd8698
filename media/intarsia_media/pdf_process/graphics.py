"""All that a page draws besides text: rules, filled boxes, pictures and drawings."""

import ctypes
import math
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from intarsia_media.boxes import Matrix, area, around, clusters, common, grown
from intarsia_media.pdf_process import calls
from intarsia_media.words import Box, Field, Fill

# Lengths are in points.
_THICKEST_RULE, _SHORTEST_RULE, _LEVEL = 3, 2, 0.6
_CORNER = 12  # the radius of a box's rounded corner, at most
_DRAWING_GAP = 3
_MAX_SEGMENTS = 100_000  # of a page; paths past these are taken for drawings
_BUTTON, _MAX_BUTTONS = 18, 600
_LETTER_SEGMENTS, _TALLEST_LETTER = 12, 72

_Point = tuple[float, float]


class Graphics:
    def __init__(self, page: pdfium.PdfPage, shown: Matrix) -> None:
        self.texts: list[int] = []
        self.rules: list[Box] = []
        self.fills: list[Fill] = []
        self._pictures: list[Box] = []
        self._strokes: list[Box] = []
        self._outlines: list[Box] = []
        self._rings: list[Box] = []
        self._dots: list[Box] = []
        self._segments_left = _MAX_SEGMENTS
        objects = (raw.FPDFPage_GetObject(page, at) for at in range(raw.FPDFPage_CountObjects(page)))
        self._walk(objects, shown, Box(0, 0, *page.get_size()))

    def pictures(self) -> list[Box]:
        """Some programs cut a picture into strips."""
        return clusters(self._pictures, 0.5)

    def drawings(self) -> list[Box]:
        return clusters(self._strokes, _DRAWING_GAP)

    def radio_buttons(self) -> list[Field]:
        """Those of a printed form: rings of one size, of which some have a dot in the middle."""
        if len(self._rings) + len(self._dots) > _MAX_BUTTONS:
            return []
        dotted = {
            ring
            for ring in self._rings
            for dot in self._dots
            if 0.3 < dot.width / ring.width < 0.8 and math.dist(_middle(ring), _middle(dot)) < _LEVEL
        }
        rings = [ring for ring in self._rings if any(abs(ring.width - each.width) < 1 for each in dotted)]
        alone = [ring for ring in rings if not any(_sticks_out(each, ring) for each in self._strokes)]
        return [Field(ring, "radio", "", "", "", ring in dotted) for ring in alone if len(alone) > 1]

    def lettering(self) -> list[Box]:
        """Rows of filled shapes that may be text drawn as curves."""
        rows = clusters((grown(box, box.height / 2) for box in self._outlines), 0)
        return [row for row in rows if sum(map(row.holds_middle_of, self._outlines)) >= 3]

    def _walk(self, objects: Iterable[Any], outer: Matrix, window: Box) -> None:
        for drawn in objects:
            kind = raw.FPDFPageObj_GetType(drawn)
            if kind == raw.FPDF_PAGEOBJ_TEXT:
                self.texts.append(calls.address(drawn))
                continue
            matrix = calls.matrix_of(raw.FPDFPageObj_GetMatrix, drawn).then(outer)
            bounds = outer.box(*calls.outputs(raw.FPDFPageObj_GetBounds, ctypes.c_float, 4, drawn))
            if kind == raw.FPDF_PAGEOBJ_FORM:
                count = raw.FPDFFormObj_CountObjects(drawn)
                inner = (raw.FPDFFormObj_GetObject(drawn, at) for at in range(count))
                self._walk(inner, matrix, _clipped(window, drawn, outer))
            elif not math.isfinite(sum(bounds)):
                continue
            elif kind == raw.FPDF_PAGEOBJ_PATH:
                self._add_path(drawn, matrix, bounds, window)
            elif kind == raw.FPDF_PAGEOBJ_IMAGE and area(
                box := common(bounds, _clipped(window, drawn, outer))
            ):
                is_rule = min(box.width, box.height) < _LEVEL * 2 and max(box.width, box.height) > _CORNER
                is_strip = self._pictures and abs(self._pictures[-1].bottom - box.top) < _LEVEL
                (self.rules if is_rule and not is_strip else self._pictures).append(box)

    def _add_path(self, path: Any, matrix: Matrix, bounds: Box, window: Box) -> None:
        is_filled, is_stroked = calls.outputs(raw.FPDFPath_GetDrawMode, ctypes.c_int, 2, path)
        bounds = common(bounds, window)
        if min(bounds.width, bounds.height) < 0 or not (is_filled or is_stroked):
            return
        count = raw.FPDFPath_CountSegments(path)
        self._segments_left -= count
        if self._segments_left < 0:
            self._strokes.append(bounds)
            return
        for points, is_curved in _figures(path, count, matrix):
            xs, ys = zip(*points, strict=True)
            box = common(Box(min(xs), min(ys), max(xs), max(ys)), window)
            if min(box.width, box.height) < 0:
                continue
            sides = [
                Box(min(a[0], b[0]), min(a[1], b[1]), max(a[0], b[0]), max(a[1], b[1]))
                for a, b in pairwise(points)
            ]
            straight = [
                s
                for s, bent in zip(sides, is_curved, strict=True)
                if not bent and min(s.width, s.height) < _LEVEL
            ]
            if (
                min(box.width, box.height) <= _THICKEST_RULE
                and max(box.width, box.height) > 3 * _THICKEST_RULE
            ):
                self.rules.append(box)
            elif len(straight) == len(sides) or _is_rounded_box(box, sides, straight):
                if is_stroked:
                    self.rules += [
                        common(s, window) for s in straight if max(s.width, s.height) >= _SHORTEST_RULE
                    ]
                if is_filled and min(box.width, box.height) > _THICKEST_RULE:
                    self.fills.append(Fill(box, calls.fill_colour(path)))
                elif is_filled and max(box.width, box.height) >= 2 * min(box.width, box.height):
                    self.rules.append(box)
                elif is_filled and min(box.width, box.height) > _SHORTEST_RULE:  # such as a square bullet
                    self.fills.append(Fill(box, calls.fill_colour(path)))
            else:
                self._strokes.append(box)
                if sum(is_curved) > 7 and abs(box.width - box.height) < _LEVEL and 2 < box.width < _BUTTON:
                    self._rings += [box] * bool(is_stroked)
                    self._dots += [box] * bool(is_filled)
                if is_filled and len(sides) > _LETTER_SEGMENTS + 1 and box.height < _TALLEST_LETTER:
                    self._outlines.append(box)


def _middle(box: Box) -> _Point:
    return (box.left + box.right) / 2, (box.top + box.bottom) / 2


def _sticks_out(stroke: Box, ring: Box) -> bool:
    """As a chart's line does from its markers."""
    return area(common(stroke, ring)) > 0 and common(stroke, grown(ring, 1)) != stroke


def _figures(path: Any, count: int, matrix: Matrix) -> list[tuple[list[_Point], list[bool]]]:
    """Each connected part's points, and whether the step to each after the first is part of a curve."""
    handle, point = calls.address(path), (ctypes.c_float * 2)()
    x_address = ctypes.addressof(point)
    figures: list[tuple[list[_Point], list[bool]]] = []
    for index in range(count):
        segment = calls.path_segment(handle, index)
        calls.segment_point(segment, x_address, x_address + 4)
        kind = calls.segment_type(segment)
        if kind == raw.FPDF_SEGMENT_MOVETO or not figures:
            figures.append(([], []))
        else:
            figures[-1][1].append(kind == raw.FPDF_SEGMENT_BEZIERTO)
        figures[-1][0].append(matrix.point(point[0], point[1]))
    return [figure for figure in figures if figure[1]]


def _is_rounded_box(box: Box, sides: list[Box], straight: list[Box]) -> bool:
    length = sum(side.width + side.height for side in straight)
    are_corners = all(max(side.width, side.height) < _CORNER for side in sides if side not in straight[:8])
    return len(sides) <= 80 and are_corners and length > 1.1 * (box.width + box.height)


def _clipped(window: Box, drawn: Any, outer: Matrix) -> Box:
    clip = raw.FPDFPageObj_GetClipPath(drawn)
    for path in range(raw.FPDFClipPath_CountPaths(clip) if clip else 0):
        count = raw.FPDFClipPath_CountPathSegments(clip, path)
        segments = (raw.FPDFClipPath_GetPathSegment(clip, path, at) for at in range(count))
        points = [calls.outputs(raw.FPDFPathSegment_GetPoint, ctypes.c_float, 2, each) for each in segments]
        if points:
            window = common(window, around(outer.box(x, y, x, y) for x, y in points))
    return window
