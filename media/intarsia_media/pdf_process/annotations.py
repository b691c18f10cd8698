"""What lies on top of a page: links, the fields of a form, and comments."""

from collections.abc import Iterator
from typing import Any, Literal

import pypdfium2 as pdfium
from pypdfium2 import raw

from intarsia_media.boxes import Matrix
from intarsia_media.pdf_process.appearances import PASSWORD, UNSEEN
from intarsia_media.pdf_process.calls import string
from intarsia_media.words import Annotation, Box, Field, Link, PageWords

_FIELDS: dict[int, Literal["text", "choice", "checkbox", "radio", "signature"]] = {
    raw.FPDF_FORMFIELD_TEXTFIELD: "text",
    raw.FPDF_FORMFIELD_COMBOBOX: "choice",
    raw.FPDF_FORMFIELD_LISTBOX: "choice",
    raw.FPDF_FORMFIELD_CHECKBOX: "checkbox",
    raw.FPDF_FORMFIELD_RADIOBUTTON: "radio",
    raw.FPDF_FORMFIELD_SIGNATURE: "signature",
}
_COMMENTS: dict[int, Literal["text", "stamp", "note", "highlight", "underline", "strikeout"]] = {
    raw.FPDF_ANNOT_FREETEXT: "text",
    raw.FPDF_ANNOT_STAMP: "stamp",
    raw.FPDF_ANNOT_TEXT: "note",
    raw.FPDF_ANNOT_HIGHLIGHT: "highlight",
    raw.FPDF_ANNOT_UNDERLINE: "underline",
    raw.FPDF_ANNOT_STRIKEOUT: "strikeout",
}
# These may show words, or cover some.
_PAINTED = (
    raw.FPDF_ANNOT_FREETEXT,
    raw.FPDF_ANNOT_STAMP,
    raw.FPDF_ANNOT_WATERMARK,
    raw.FPDF_ANNOT_SQUARE,
    raw.FPDF_ANNOT_CIRCLE,
    raw.FPDF_ANNOT_POLYGON,
    raw.FPDF_ANNOT_INK,
    raw.FPDF_ANNOT_REDACT,
)


def add_annotations(found: PageWords, page: pdfium.PdfPage, shown: Matrix) -> None:
    for _, annotation in _each(page):
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        if raw.FPDFAnnot_GetFlags(annotation) & UNSEEN:
            continue
        boxes = _boxes(annotation, shown)
        if kind == raw.FPDF_ANNOT_LINK and (url := _url(page, raw.FPDFAnnot_GetLink(annotation))):
            found.links += [Link(box, url) for box in boxes]
        elif kind in _COMMENTS:
            text = string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
            found.annotations += [
                Annotation(box, _COMMENTS[kind], "" if at else text) for at, box in enumerate(boxes)
            ]
        elif kind == raw.FPDF_ANNOT_WIDGET and (field := _field(page, annotation, boxes[0])):
            found.fields.append(field)


def has_painted(page: pdfium.PdfPage) -> bool:
    return any([_is_painted(page, annotation) for _, annotation in _each(page)])  # noqa: C419 (closes each)


def flatten(page: pdfium.PdfPage) -> None:
    """Makes what annotations show a part of the page, as it will be when it is next loaded."""
    for index in [at for at, annotation in _each(page) if not _is_painted(page, annotation)][::-1]:
        raw.FPDFPage_RemoveAnnot(page, index)
    box = page.get_bbox()  # flattening overlooks a box that the page inherits
    page.set_mediabox(*box)
    page.set_cropbox(*box)
    raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY)


def _each(page: pdfium.PdfPage) -> Iterator[tuple[int, Any]]:
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        if annotation := raw.FPDFPage_GetAnnot(page, index):
            yield index, annotation
            raw.FPDFPage_CloseAnnot(annotation)


def _is_painted(page: pdfium.PdfPage, annotation: Any) -> bool:
    kind = raw.FPDFAnnot_GetSubtype(annotation)
    if raw.FPDFAnnot_GetFlags(annotation) & UNSEEN:
        return False
    if kind == raw.FPDF_ANNOT_WIDGET:  # a tick is a letter of some font, and a button is no content
        return not page.formenv or _field_kind(page, annotation) in ("text", "choice", "signature")
    return kind in _PAINTED


def _boxes(annotation: Any, shown: Matrix) -> list[Box]:
    """One for each line that it marks."""
    boxes, quad, whole = [], raw.FS_QUADPOINTSF(), raw.FS_RECTF()
    for index in range(raw.FPDFAnnot_CountAttachmentPoints(annotation)):
        if raw.FPDFAnnot_GetAttachmentPoints(annotation, index, quad):
            xs, ys = (quad.x1, quad.x2, quad.x3, quad.x4), (quad.y1, quad.y2, quad.y3, quad.y4)
            boxes.append(shown.box(min(xs), min(ys), max(xs), max(ys)))
    raw.FPDFAnnot_GetRect(annotation, whole)
    return boxes or [shown.box(whole.left, whole.top, whole.right, whole.bottom)]


def _url(page: pdfium.PdfPage, link: Any) -> str:
    action = raw.FPDFLink_GetAction(link)
    if action and raw.FPDFAction_GetType(action) == raw.PDFACTION_URI:
        return string(raw.FPDFAction_GetURIPath, page.pdf, action, encoding="utf-8")
    if action and raw.FPDFAction_GetType(action) != raw.PDFACTION_GOTO:
        return ""
    index = raw.FPDFDest_GetDestPageIndex(page.pdf, raw.FPDFLink_GetDest(page.pdf, link))
    return f"#page={index + 1}" if index >= 0 else ""


def _field_kind(
    page: pdfium.PdfPage, widget: Any
) -> Literal["text", "choice", "checkbox", "radio", "signature"] | None:
    return _FIELDS.get(raw.FPDFAnnot_GetFormFieldType(page.formenv, widget)) if page.formenv else None


def _field(page: pdfium.PdfPage, widget: Any, box: Box) -> Field | None:
    if not (kind := _field_kind(page, widget)):
        return None
    form = page.formenv
    is_secret = kind == "text" and raw.FPDFAnnot_GetFormFieldFlags(form, widget) & PASSWORD
    return Field(
        box,
        kind,
        name=string(raw.FPDFAnnot_GetFormFieldName, form, widget),
        label=string(raw.FPDFAnnot_GetFormFieldAlternateName, form, widget),
        value="" if is_secret else string(raw.FPDFAnnot_GetFormFieldValue, form, widget),
        ticked=bool(raw.FPDFAnnot_IsChecked(form, widget)),
    )
