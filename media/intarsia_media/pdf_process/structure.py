"""A tagged PDF's structure tree, as far as it lies on one page."""

import ctypes
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from intarsia_media.pdf_process.calls import outputs, string
from intarsia_media.words import Element

_MAX_DEPTH, _MAX_SPAN = 32, 1000


def read_structure(page: pdfium.PdfPage) -> list[Element]:
    if not (tree := raw.FPDF_StructTree_GetForPage(page)):
        return []
    roots = (
        raw.FPDF_StructTree_GetChildAtIndex(tree, at) for at in range(raw.FPDF_StructTree_CountChildren(tree))
    )
    elements = [_element(root, 0) for root in roots if root]
    raw.FPDF_StructTree_Close(tree)
    return elements


def _element(node: Any, depth: int) -> Element:
    marks, children = [], []
    for index in range(raw.FPDF_StructElement_CountChildren(node) if depth < _MAX_DEPTH else 0):
        if child := raw.FPDF_StructElement_GetChildAtIndex(node, index):
            children.append(_element(child, depth + 1))
        elif (mark := raw.FPDF_StructElement_GetChildMarkedContentID(node, index)) >= 0:
            marks.append(mark)
    role = string(raw.FPDF_StructElement_GetType, node)
    spans = [_span(node, name) for name in (b"RowSpan", b"ColSpan") if role in ("TD", "TH")]
    return Element(
        role, tuple(marks), tuple(children), string(raw.FPDF_StructElement_GetAltText, node), *spans
    )


def _span(cell: Any, name: bytes) -> int:
    for index in range(raw.FPDF_StructElement_GetAttributeCount(cell)):
        attributes = raw.FPDF_StructElement_GetAttributeAtIndex(cell, index)
        if attributes and (value := raw.FPDF_StructElement_Attr_GetValue(attributes, name)):
            [number] = outputs(raw.FPDF_StructElement_Attr_GetNumberValue, ctypes.c_float, 1, value)
            return int(number) if 1 <= number <= _MAX_SPAN else 1
    return 1
