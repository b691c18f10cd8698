"""PDFium's functions that are called for each letter or object, with plain addresses for handles.

pypdfium2's own bindings check and wrap each pointer, which takes longer than the call.
"""

import ctypes
from collections.abc import Callable
from ctypes import c_int, c_uint, c_void_p
from typing import Any

from pypdfium2 import raw

from intarsia_media.boxes import Matrix


def address(pointer: Any) -> int:
    return ctypes.cast(pointer, c_void_p).value or 0


def _bind(function: Any, result: Any, *arguments: Any) -> Callable[..., int]:
    return ctypes.PYFUNCTYPE(result, *arguments)(address(function))


letter_code = _bind(raw.FPDFText_GetUnicode, c_uint, c_void_p, c_int)
letter_object = _bind(raw.FPDFText_GetTextObject, c_void_p, c_void_p, c_int)
letter_is_unmapped = _bind(raw.FPDFText_HasUnicodeMapError, c_int, c_void_p, c_int)
letter_is_generated = _bind(raw.FPDFText_IsGenerated, c_int, c_void_p, c_int)
letter_box = _bind(raw.FPDFText_GetLooseCharBox, c_int, c_void_p, c_int, c_void_p)
object_font = _bind(raw.FPDFTextObj_GetFont, c_void_p, c_void_p)
set_active = _bind(raw.FPDFPageObj_SetIsActive, c_int, c_void_p, c_int)
path_segment = _bind(raw.FPDFPath_GetPathSegment, c_void_p, c_void_p, c_int)
segment_type = _bind(raw.FPDFPathSegment_GetType, c_int, c_void_p)
segment_point = _bind(raw.FPDFPathSegment_GetPoint, c_int, c_void_p, c_void_p, c_void_p)


def outputs(function: Any, kind: Any, count: int, *arguments: Any) -> list[Any]:
    """Of a function whose last arguments point to its results. They are 0 if it fails."""
    results = [kind() for _ in range(count)]
    function(*arguments, *results)
    return [each.value for each in results]


def matrix_of(function: Any, *arguments: Any) -> Matrix:
    found = raw.FS_MATRIX(1, 0, 0, 1, 0, 0)
    function(*arguments, found)
    return Matrix(found.a, found.b, found.c, found.d, found.e, found.f)


def string(function: Any, *arguments: Any, encoding: str = "utf-16-le") -> str:
    """Of a function whose last arguments are a buffer and its length, and which returns the length needed."""
    buffer = ctypes.create_string_buffer(function(*arguments, None, 0))
    function(*arguments, ctypes.cast(buffer, function.argtypes[-2]), len(buffer))
    return buffer.raw.decode(encoding, "replace").rstrip("\0")


def fill_colour(drawn: Any) -> int:
    red, green, blue, _ = outputs(raw.FPDFPageObj_GetFillColor, c_uint, 4, drawn)
    return int(red << 16 | green << 8 | blue)
