"""Reads a page: a first try, then for what that left out a second try, and then the text layer."""

import asyncio
import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from intarsia_pipelines.documents.model import checks, doctags, tables
from intarsia_pipelines.documents.model.doctags import Box
from intarsia_pipelines.documents.model.pages import WHOLE_PAGE, Page
from intarsia_pipelines.documents.reading import FIRST_TRY, SECOND_TRY, TEXT_LAYER, Reading

MARGIN = 0.004  # of the page: the model's boxes are about this much too tight
_FENCED = re.compile(r"\A```(?:markdown|md)\n(.*?)(?:\n```)?\Z", re.DOTALL)  # as chat models answer


@dataclass(frozen=True)
class Attempt:
    text: str  # up to where a loop began
    flaw: str = ""  # "looped", "cut" or "failed"
    error: str = ""  # why it failed


Ask = Callable[[Page], Awaitable[Attempt]]


async def read_page(page: Page, ask: Ask) -> Reading:
    first = await ask(page)
    if first.error:
        return Reading(error=first.error)
    reading = Reading(is_doctags=doctags.is_doctags(first.text), size=page.image.size, flaw=first.flaw)
    text = doctags.closed(first.text) if reading.is_doctags else _FENCED.sub(r"\1", first.text.strip())
    reading.parts = [(FIRST_TRY, text)]
    if not first.flaw and _is_unread(page, text):
        reading.flaw = "unreadable"
    reading.is_whole = not reading.flaw
    if first.flaw and reading.is_doctags:
        reading.parts, reading.is_whole = await _try_again(page, first.text, ask)
    answer = "\n".join(text for _, text in reading.parts)
    if reading.flaw and page.words:
        reading.is_whole = True
        if rest := checks.unread_text(answer, reading.is_doctags, page.words):
            reading.parts.append((TEXT_LAYER, rest))
    reading.odd_numbers, missing_share = checks.compare(answer, reading.is_doctags, page.words)
    reading.invented_share = checks.invented_share(answer, page.words) if page.words else 0
    if not reading.flaw:  # or else the text layer has filled it in
        reading.missing_share = missing_share
        reading.dropped_numbers = tables.dropped_numbers(answer, page.words)
    reading.misplaced_rows = tables.num_misplaced_rows(answer, page.words)
    return reading


def _is_unread(page: Page, answer: str) -> bool:
    """Whether the answer has at most a running head and foot, though the page has more."""
    heads = [each for each in doctags.elements(answer) if each.tag in ("page_header", "page_footer")]
    for head in heads:
        answer = answer.replace(head.text, "")
    if doctags.plain(answer).strip() or "<picture>" in answer or "<chart>" in answer:
        return False
    rest = page.without([head.box.grown(MARGIN) for head in heads])
    return bool(rest.words) or rest.has_ink(WHOLE_PAGE)


async def _try_again(page: Page, first: str, ask: Ask) -> tuple[list[tuple[str, str]], bool]:
    """The page's parts, and whether the second tries ended well.

    The model is shown the element that it broke off in, enlarged, and apart from that the rest of the page.
    """
    found = doctags.elements(first)
    broken = found[-1] if found and not found[-1].is_closed else None
    done = [box.grown(MARGIN) for element in found if element is not broken for box in element.boxes]
    area = broken.box.grown(MARGIN) if broken else None
    rest = await asyncio.to_thread(page.without, [*done, area] if area else done)
    inside, outside = await asyncio.gather(
        _ask_about(page, area, ask), _ask_about(rest, rest.inked_band() if found else None, ask)
    )
    kept, again = first, inside.text
    if broken and _covers(inside.text, broken.text):
        kept = first[: broken.start]
    elif broken:  # both stay, without what they share
        news = (element for element in doctags.elements(again) if not _covers(broken.text, element.text))
        again = "\n".join(element.text for element in news)
    seconds = "\n".join(filter(None, (again, outside.text)))
    parts = [(FIRST_TRY, doctags.closed(kept)), (SECOND_TRY, seconds)]
    is_whole = bool(found) and not (inside.flaw or outside.flaw or (broken and not inside.text))
    return [(source, text) for source, text in parts if text], is_whole


async def _ask_about(page: Page, area: Box | None, ask: Ask) -> Attempt:
    if area is None or not page.has_ink(area):
        return Attempt("")
    attempt = await ask(page.cropped(area))
    text = attempt.text
    if (found := doctags.elements(text)) and not found[-1].is_closed and _covers("", found[-1].text):
        text = text[: found[-1].start]
    return Attempt(doctags.moved(doctags.closed(text), area), attempt.flaw)


def _covers(text: str, other: str) -> bool:
    """Whether it has most of the other's words."""
    wanted = checks.count_words(doctags.plain(other))
    return (wanted - checks.count_words(doctags.plain(text))).total() <= wanted.total() / 5
