"""Shows the model a page's hard parts. An answer is taken only as far as the page's words bear it out."""

import asyncio
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Awaitable, Callable
from dataclasses import replace
from difflib import SequenceMatcher
from typing import NamedTuple

from PIL import Image, ImageOps, ImageStat

from intarsia_media.words import Box, PageWords
from intarsia_pipelines.documents.blocks import Block, Span, marked
from intarsia_pipelines.documents.copying import LAYOUT_DOUBT
from intarsia_pipelines.documents.layout.lines import is_within
from intarsia_pipelines.documents.layout.page import Layout
from intarsia_pipelines.documents.layout.signs import add_signs
from intarsia_pipelines.documents.model import checks, doctags, placing
from intarsia_pipelines.documents.model.pages import Page
from intarsia_pipelines.documents.model.recovery import Attempt
from intarsia_pipelines.documents.reading import Reading

TILE = 512  # pixels a side, of what a small model's tower takes at once
EM_PIXELS = 22  # type of this size is read well
MAX_TILES = 4  # a side
LEAST_LIKENESS, MAX_COMPARED = 0.65, 3000
UNCHECKED_TABLE = "this table's rows and columns are the model's, and the page does not settle them"
_COMMAND = re.compile(
    r"\\(?:begin|end)\s*\{[^}]*\}(?:\s*\{[lcr |]*\})?|\\(?!(?:sin|cos|tan|log|ln|exp|lim|max|min)\b)[a-zA-Z]+"
)


class Question(NamedTuple):
    prompt: str
    max_pixels: int = 0
    max_tokens: int = 0


Draw = Callable[[float, Box | None], Awaitable[Image.Image]]
Ask = Callable[[Question, Page], Awaitable[Attempt]]


class HardParts:
    def __init__(self, page: PageWords, draw: Draw, ask: Ask, page_prompt: str) -> None:
        self._page, self._draw, self._ask, self._page_prompt = page, draw, ask, page_prompt
        self._has_failed = False

    async def read(self, reading: Reading) -> Reading:
        """If a job failed, the page still waits for a model."""
        layout = await asyncio.to_thread(Layout, self._page)
        if reading.doubt == LAYOUT_DOUBT and (ordered := await self._in_order(layout)):
            reading.blocks, reading.doubt = ordered, ""
        blocks = []
        for block in reading.blocks:  # one at a time, so that a page holds one place in the window
            blocks += await self._reread(block, layout) if block.hard else [block]
        return replace(reading, blocks=blocks, words=reading.words if self._has_failed else None)

    async def _reread(self, block: Block, layout: Layout) -> list[Block]:
        if block.kind == "formula":
            return [await self._formula(block)]
        if block.kind != "table":
            return await self._text(block)
        is_tagged = "docling" in self._page_prompt
        answer = await self._about(
            block, "Convert table to OTSL." if is_tagged else "Convert this table to Markdown."
        )
        tokens = [token for token in layout.tokens if is_within(token, block.box)]
        table = await asyncio.to_thread(placing.placed_table, answer, tokens, layout.style)
        if table:
            add_signs(table, layout.signs)
            # The words bear out many a wrong shape, so only two that agree are trusted.
            table.doubt = table.doubt or UNCHECKED_TABLE * (table.rows() != block.rows())
        return [table or replace(block, hard=False)]

    async def _in_order(self, layout: Layout) -> list[Block]:
        page = Page.of(await self._draw(144, None), self._page)
        answer = self._text_of(await self._ask(Question(self._page_prompt), page))
        return await asyncio.to_thread(placing.placed_page, answer, self._page, layout)

    async def _formula(self, block: Block) -> Block:
        answer = doctags.plain(await self._about(block, "Convert formula to LaTeX."))
        latex = re.sub(r"^(?:```\w*|\$+|\\\[)|(?:```|\$+|\\\])$", "", answer.strip()).strip()
        latex = re.sub(r"(?<=[\d.]) (?=[\d.])", "", latex)  # the model spaces a number's digits
        if block.marker:
            latex = re.sub(rf"(?:\\q?quad|\s|&)*\(\s*{re.escape(block.marker[1:-1])}\s*\)$", "", latex)
        if "\\\\" in latex and "\\begin" not in latex:
            latex = rf"\begin{{aligned}} {latex} \end{{aligned}}"
        written, wanted = _signs(latex), _signs(block.text)
        odd = (written - wanted) + (wanted - written)
        if not latex or odd.total() > max(2, wanted.total() / 2):
            return replace(block, hard=False)
        doubt = f"the model's formula and the page differ in: {' '.join(sorted(odd))}" if odd else ""
        return replace(block, spans=[Span(latex)], hard=False, doubt=doubt)

    async def _text(self, block: Block) -> list[Block]:
        answer = await self._about(block, self._page_prompt)
        parts = [each.text for each in doctags.elements(answer)] or re.split(r"\n\s*\n", answer)
        texts = [text for part in parts if (text := " ".join(doctags.plain(part).split()))]
        text = "\n".join(texts)
        # An answer that is unlike what OCR saw has skipped or invented much.
        if await asyncio.to_thread(_likeness, text, block.text) < LEAST_LIKENESS:
            return [replace(block, hard=False)]
        spans = marked([Span(text)], checks.numbers_lacking(text, block.text))
        doubt = "OCR was unsure of this text, so the model read it, and nothing could check that"
        return [replace(block, kind="text", spans=spans, hard=False, doubt=doubt)]

    async def _about(self, block: Block, prompt: str) -> str:
        """The answer about a crop, which is as few tiles as its type allows."""
        em, page = block.size or 10, self._page
        box = Box(
            max(0, block.box.left - em / 2),
            max(0, block.box.top - em / 4),
            min(page.width, block.box.right + em / 2),
            min(page.height, block.box.bottom + em / 4),
        )
        if min(box.width, box.height) <= 0:
            return ""
        across, down = (
            min(MAX_TILES, math.ceil(side * EM_PIXELS / em / TILE - 0.2) or 1)
            for side in (box.width, box.height)
        )
        # The model learnt from crops with a margin, stretched to fill their tiles.
        crop = await self._draw(
            72 * min(3 * EM_PIXELS / em, TILE * max(across / box.width, down / box.height)), box
        )
        image = await asyncio.to_thread(_with_margin, crop)
        inside = replace(page, words=[word for word in page.words if box.holds_middle_of(word.box)])
        # Each letter of a formula or a table may take a few tokens of markup.
        question = Question(prompt, (across * down + 1) * TILE**2, 100 + 4 * len(inside.text))
        return self._text_of(await self._ask(question, Page.of(image, inside)))

    def _text_of(self, attempt: Attempt) -> str:
        self._has_failed |= bool(attempt.error)
        return "" if attempt.flaw else attempt.text


def _likeness(one: str, other: str) -> float:
    """From 0 to 1, letter by letter."""
    one, other = ("".join(text.casefold().split())[:MAX_COMPARED] for text in (one, other))
    return SequenceMatcher(None, one, other, autojunk=False).ratio()


def _with_margin(crop: Image.Image) -> Image.Image:
    paper = tuple(map(int, ImageStat.Stat(crop).median))
    return ImageOps.expand(crop, (min(crop.width // 12, 40), min(crop.height // 6, 40)), paper)


def _signs(latex: str) -> Counter[str]:
    """Its digits, Latin letters and plainest operators."""
    text = unicodedata.normalize("NFKC", _COMMAND.sub("", latex))
    return Counter(re.findall(r"[0-9A-Za-z=+\-]", text))
