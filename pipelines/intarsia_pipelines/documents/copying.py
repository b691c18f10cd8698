"""Reads a page from its words alone, and says what that leaves in doubt."""

from functools import cache

from pydantic import TypeAdapter

from intarsia_media.words import SURE, Box, PageWords
from intarsia_pipelines.documents.blocks import Block
from intarsia_pipelines.documents.layout.lines import around
from intarsia_pipelines.documents.layout.page import Layout
from intarsia_pipelines.documents.reading import Reading

LAYOUT_DOUBT = "the order of this page's text is in doubt"
_DOUBTS = {
    "table": "this table's columns are in doubt",
    "formula": "this formula's signs are given in a row, without their layout",
}
_UNSURE = "OCR was unsure of this text"
_UNSURE_SHARE = 0.4  # of a page's letters: more is handwriting, or a script that OCR does not know


def copy_page(page: PageWords) -> Reading:
    """If it has hard parts, it keeps the words for the model, and stands as it is until one has looked."""
    layout = Layout(page)
    reading = Reading(layout.blocks()).note_page(page)
    unsure = sum(len(word.text) for word in page.words if word.source == "ocr" and word.confidence < SURE)
    if unsure > _UNSURE_SHARE * sum(len(word.text) for word in page.words) and len(page.words) > 3:
        spans = layout.style.speller.spans(layout.lines(), [True] * len(page.words))
        reading.blocks = [Block("text", around(layout.tokens), spans, size=layout.style.em, hard=True)]
    elif layout.is_in_doubt:
        reading.doubt = LAYOUT_DOUBT
    elif not reading.blocks and page.verdict not in ("sound", "blank"):
        reading.blocks = [Block("picture", Box(0, 0, page.width, page.height))]
        reading.doubt = "no words were found on this page"
    noting_doubts(reading.blocks)
    if reading.doubt == LAYOUT_DOUBT or any(block.hard for block in reading.blocks):
        reading.words = _adapter().dump_python(page, mode="json")
    return reading


def noting_doubts(blocks: list[Block]) -> list[Block]:
    for block in blocks:
        block.doubt = _DOUBTS.get(block.kind, _UNSURE) if block.hard else block.doubt
    return blocks


def words_of(reading: Reading) -> PageWords:
    return _adapter().validate_python(reading.words)


@cache
def _adapter() -> TypeAdapter[PageWords]:
    return TypeAdapter(PageWords)
