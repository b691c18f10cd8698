"""Reads a page from its words alone, and says what that leaves in doubt."""

import logging
from collections import Counter
from functools import cache

from pydantic import TypeAdapter

from intarsia_media.words import SURE, Box, PageWords
from intarsia_pipelines.documents.blocks import Block, Span
from intarsia_pipelines.documents.layout.lines import Token, around
from intarsia_pipelines.documents.layout.page import Layout
from intarsia_pipelines.documents.reading import Reading

log = logging.getLogger(__name__)

NO_LAYOUT = "this page's layout could not be worked out, so its lines are given as they were written"
LAYOUT_DOUBT = "the order of this page's text is in doubt"
_DOUBTS = {
    "table": "this table's columns are in doubt",
    "formula": "this formula's signs are given in a row, without their layout",
}
_UNSURE = "OCR was unsure of this text"
_UNSURE_SHARE = 0.4  # of a page's letters: more is handwriting, or a script that OCR does not know


def copy_page(page: PageWords) -> Reading:
    """If it has hard parts, it keeps the words for the model, and stands as it is until one has looked."""
    try:
        reading = _laid_out(page)
    except (
        ArithmeticError,
        LookupError,
        ValueError,
    ):  # no page, however odd, may lose its words or end a run
        log.debug("cannot lay out page %d", page.number, exc_info=True)
        reading = Reading(
            [Block("text", Box(0, 0, page.width, page.height), [Span(page.text)])], doubt=NO_LAYOUT
        )
    noting_doubts(reading.blocks)
    if reading.doubt == LAYOUT_DOUBT or any(block.hard for block in reading.blocks):
        reading.words = _adapter().dump_python(page, mode="json")
    return reading.note_page(page)


def _laid_out(page: PageWords) -> Reading:
    layout = Layout(page)
    unsure = sum(len(word.text) for word in page.words if word.source == "ocr" and word.confidence < SURE)
    if unsure > _UNSURE_SHARE * sum(len(word.text) for word in page.words) and len(page.words) > 3:
        spans = layout.style.speller.spans(layout.lines(), [True] * len(page.words))
        return Reading([Block("text", around(layout.tokens), spans, size=layout.style.em, hard=True)])
    reading = Reading(layout.blocks())
    reading.joined = sorted(layout.style.speller.guesses)
    if not has_the_words(reading.blocks, layout.tokens):
        raise ValueError("the layout lost or repeated words")
    if layout.is_in_doubt:
        reading.doubt = LAYOUT_DOUBT
    elif not reading.blocks and page.verdict not in ("sound", "blank"):
        reading.blocks = [Block("picture", Box(0, 0, page.width, page.height))]
        reading.doubt = "no words were found on this page"
    elif layout.has_unknown_markers:
        reading.doubt = "some lines begin with a symbol that the PDF does not name, given here as a bullet"
    reading.blocks += layout.comments()
    return reading


def has_the_words(blocks: list[Block], tokens: list[Token]) -> bool:
    """Whether they have each letter and digit once. A formula spells its own in LaTeX."""
    formulas = [block.box for block in blocks if block.kind == "formula"]
    copied = (block for block in blocks if block.kind != "formula")
    written = Counter("".join(b.marker + "".join(span.text for span in b.all_spans()) for b in copied))
    wanted = Counter("".join(token.text for token in tokens))
    lost = wanted - written
    for box in formulas:  # whose number stands beside it
        lost -= Counter(
            "".join(token.text for token in tokens if token.top < box.bottom and token.bottom > box.top)
        )
    return not any(map(str.isalnum, lost + (written - wanted)))


def noting_doubts(blocks: list[Block]) -> list[Block]:
    for block in blocks:
        block.doubt = _DOUBTS.get(block.kind, _UNSURE) if block.hard else block.doubt
    return blocks


def words_of(reading: Reading) -> PageWords:
    return _adapter().validate_python(reading.words)


@cache
def _adapter() -> TypeAdapter[PageWords]:
    return TypeAdapter(PageWords)
