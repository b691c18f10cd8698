"""The lines at a page's top and bottom that are, or may be, running heads."""

import re
from collections.abc import Sequence
from itertools import pairwise
from math import inf

from intarsia_media.words import PageWords
from intarsia_pipelines.documents.blocks import BOLD, CODE, ITALIC, Block, Kind
from intarsia_pipelines.documents.layout.lines import Item, Run, around, is_scanned, lines_of, overlap, share
from intarsia_pipelines.documents.layout.paragraphs import Style

MARGIN = 0.16  # of the page's height
MAX_LINES = 3
PAGE_NUMBER = re.compile(
    r"(?i)[-–—\[( ]*(?:(?:page|pagina|página|seite|sida|side|p\.|стр\.?):? ?)?"
    r"(?:\d{1,4}|(?-i:[ivx]{1,6}))(?: ?(?:of|/|von|van|de|sur|di) ?\d{1,4})?[-–—\]) ]*"
)
_PROSE_LINES, _ARTICLE_LINES = 8, 30
_IMPRINT = re.compile(
    r"(?i)^(?:www\.[\w.-]+$|downloaded (?:from|by|on) )|\bvol(?:\.|ume) ?\d+\W+(?:no|issue)\b|\bissn\b"
)


def take_margins(
    pieces: list[Run], page: PageWords, style: Style, settled: Sequence[Item]
) -> tuple[list[Block], list[Run], list[Block]]:
    """The blocks above the body, the body's pieces, and the blocks below it."""
    lines = lines_of(pieces)
    if len(lines) == 1 and not settled:  # it is all that the page says
        return [], pieces, []
    is_prose = sum(line.num_words >= 7 for line in lines) >= _PROSE_LINES
    top = _outer(lines, page, style, is_prose, "head")
    bottom = _outer(lines[len(top) :][::-1], page, style, is_prose, "foot")
    # What is not sure to be one must not be moved past a table or a figure.
    top = [(line, b) for line, b in top if not (b.marginal and any(s.bottom < line.top for s in settled))]
    bottom = [
        (line, b) for line, b in bottom if not (b.marginal and any(s.top > line.bottom for s in settled))
    ]
    taken = {token for line, _ in top + bottom for token in line.tokens}
    body = [piece for piece in pieces if piece.tokens[0] not in taken]
    return [block for _, block in top], body, [block for _, block in bottom[::-1]]


def _outer(
    lines: Sequence[Run], page: PageWords, style: Style, is_prose: bool, kind: Kind
) -> list[tuple[Run, Block]]:
    """`lines` run from the page's edge inwards."""
    count = num_sure = 0
    for index, (line, inner) in enumerate(pairwise([*lines, *lines[-1:]][: MAX_LINES + 1])):
        depth = line.bottom if kind == "head" else page.height - line.top
        gap = max(inner.top - line.bottom, line.top - inner.bottom) / min(line.size, style.em)
        gap = inf if inner is line or overlap(line, inner) < -5 * line.size else gap
        parts = [part.text for part in line.split(1.5)]
        is_number = len(parts) == 1 and bool(PAGE_NUMBER.fullmatch(parts[0]))
        is_in_margin = depth < MARGIN * page.height
        if line.size > (1.4 if is_scanned(line.tokens) else 1.15) * style.em and not is_number:
            break
        if not is_in_margin:
            # A page that was printed from the web may end, with its number, half-way down.
            is_centred = abs(line.left + line.right - page.width) < 0.1 * page.width
            if is_number and is_centred and is_prose and kind == "foot" and not index and gap > 1:
                count = num_sure = 1
            break
        # A formula's number is in brackets.
        has_number = len(parts) <= 3 and any(
            PAGE_NUMBER.fullmatch(x) and "(" not in x for x in (parts[0], parts[-1])
        )
        is_row = len(inner.split(1.5)) == len(parts) > 1 and gap < 1.5 and inner.num_words < 8
        is_row |= min(len(parts), len(inner.split(1))) > 3 and gap < 2  # a table's header, or its last row
        is_labelled = any(re.search(r"(?i)(?:[:#]|\bn[or°]\.?|total)$", part) for part in parts)
        is_numbered = is_number or (has_number and is_prose and not is_row and not is_labelled)
        if is_numbered and gap > (0.8 if is_number else 0.3) and (kind == "head" or is_number or gap > 1):
            count = num_sure = index + 1
            num_sure *= all(each.num_words < 16 for each in lines[:index]) and (is_prose or not index)
        elif gap > 1 and not is_row and (index == count or len(parts) == 1):
            count = index + 1
    if count and not num_sure and any(len(line.split(1.5)) > 1 for line in lines[:count]) and count > 1:
        count = (
            1 if lines[0].bottom + style.em < lines[1].top or lines[1].bottom + style.em < lines[0].top else 0
        )
    found = []
    for index, line in enumerate(lines[:count]):
        is_sure = index < num_sure or (
            share(line.tokens, "artifact") > 0.9 and bool(page.structure) and is_prose
        )
        is_sure |= is_prose and len(lines) > _ARTICLE_LINES and _is_imprint(line, style)
        if not is_sure and (line.tokens[-1].role or _is_prose(line, style)):
            break
        parts_spans = style.speller.spans(line.split(1.5), [True] * len(line.tokens), BOLD + ITALIC + CODE)
        block = Block(kind if is_sure else "text", around([line]), parts_spans, size=round(line.size, 1))
        if not is_sure and line.is_bold and not style.is_bold and kind == "head" and line.num_words:
            block.kind = "heading"
        block.marginal = not is_sure
        found.append((line, block))
    return found


def _is_imprint(line: Run, style: Style) -> bool:
    """Such as journals put on every page."""
    return line.size < style.em and bool(_IMPRINT.search(line.text))


def _is_prose(line: Run, style: Style) -> bool:
    return line.size > 0.95 * style.em and line.num_words > 9 and len(line.split(1.5)) == 1
