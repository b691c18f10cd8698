"""What the fields and comments of a page draw."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from intarsia_media.pdf_process.calls import string

UNSEEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
PASSWORD = 1 << 13


def appearances(page: pdfium.PdfPage, held: ExitStack) -> Iterator[tuple[list[Any], str]]:
    """For each that is shown: its objects, which last while `held`, and its value if it is a text field."""
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        if not (annotation := raw.FPDFPage_GetAnnot(page, index)):
            continue
        held.callback(raw.FPDFPage_CloseAnnot, annotation)
        if not raw.FPDFAnnot_GetFlags(annotation) & UNSEEN:
            count = raw.FPDFAnnot_GetObjectCount(annotation)
            objects = [
                each for at in range(count) for each in _leaves(raw.FPDFAnnot_GetObject(annotation, at))
            ]
            yield objects, _value(page.formenv, annotation)


def _leaves(drawn: Any) -> Iterator[Any]:
    if raw.FPDFPageObj_GetType(drawn) != raw.FPDF_PAGEOBJ_FORM:
        yield drawn
        return
    for index in range(raw.FPDFFormObj_CountObjects(drawn)):
        yield from _leaves(raw.FPDFFormObj_GetObject(drawn, index))


def _value(form: Any, widget: Any) -> str:
    if not form or raw.FPDFAnnot_GetFormFieldType(form, widget) != raw.FPDF_FORMFIELD_TEXTFIELD:
        return ""
    is_secret = raw.FPDFAnnot_GetFormFieldFlags(form, widget) & PASSWORD
    return "" if is_secret else string(raw.FPDFAnnot_GetFormFieldValue, form, widget)
