"""Tells a loop from a page that really repeats itself: a loop is more copies than the page can hold.

The evidence is the text layer, the ink in an element's box, and how much fits in that box.
"""

from intarsia_pipelines.documents.model import doctags
from intarsia_pipelines.documents.model.checks import count_words
from intarsia_pipelines.documents.model.doctags import CELL, GRID, ROW_END, Element
from intarsia_pipelines.documents.model.pages import Page

CHECK_EVERY = 64  # characters; at fixed places, so that how the stream is cut changes nothing
MIN_COPIES = 4
MAX_UNIT_ELEMENTS = 4
MAX_UNIT_CHARACTERS = 1000
MIN_RUN_CHARACTERS = 200

# Where the text layer says nothing, these are the most that a page is taken to hold.
MAX_LINES = 100
MAX_LINE_CHARACTERS = 1000
MAX_RULES, MAX_RULE_CHARACTERS = 8, 400  # a rule has no letter or digit, as a dotted line has none
# The least room that things take, in coordinates: 2.5 is 4 points down a letter page.
ROW_HEIGHT, EMPTY_ROW_HEIGHT, CELL_WIDTH, CHARACTER_AREA = 2.5, 5, 4, 2


class LoopWatch:
    def __init__(self, page: Page) -> None:
        self.end: int | None = None  # of what is worth keeping, once a loop is found
        self._page = page
        self._layer = "".join(page.text.split())
        self._layer_words = count_words(page.text)
        self._checked = 0

    def sees_loop(self, answer: str) -> bool:
        """Call it as the answer grows."""
        while self.end is None and self._checked + CHECK_EVERY <= len(answer):
            self._checked += CHECK_EVERY
            self.end = self._find(answer[: self._checked])
        return self.end is not None

    def _find(self, answer: str) -> int | None:
        found = doctags.elements(answer)
        if found and not (last := found[-1]).is_closed and (end := self._inside(last)) is not None:
            return last.start + end
        if (end := self._among([element for element in found if element.is_closed])) is not None:
            return end
        untagged = found[-1].start + len(found[-1].text) if found else 0
        end = self._in_text(answer[untagged:])
        return None if end is None else untagged + end

    def _among(self, found: list[Element]) -> int | None:
        """Whole elements that come again: in the same place, or with coordinates that advance."""
        texts = [doctags.LOCATION.sub("", element.text) for element in found]

        def is_echo(index: int) -> bool:
            earlier = (
                other for other, text in zip(found[:index], texts, strict=False) if text == texts[index]
            )
            return any(other.box.holds(found[index].box) for other in earlier)

        last = range(len(found) - MIN_COPIES, len(found))
        if last.start > 0 and all(map(is_echo, last)):
            return found[next(i for i in range(last.start, 0, -1) if not is_echo(i - 1))].start
        for size in range(1, MAX_UNIT_ELEMENTS + 1):
            start = _start_of_run(texts, size)
            if (copies := (len(found) - start) // size) >= MIN_COPIES:
                text = doctags.plain("".join(texts[-size:]))
                most = self._copies_in_layer(text) or (MAX_RULES if _is_rule(text) else MAX_LINES)
                is_drawn = any(self._page.has_ink(element.box) for element in found[-2 * size :])
                if copies > most or not is_drawn:
                    return found[start + size].start
        return None

    def _inside(self, element: Element) -> int | None:
        left, top, right, bottom = (GRID * share for share in element.box)
        if (first_cell := CELL.search(element.text)) is None:
            room = MAX_LINE_CHARACTERS + (right - left) * (bottom - top) / CHARACTER_AREA
            end = self._in_text(element.text)
            return int(room) if end is None and len(element.text) > room else end
        *rows, open_row = element.text[first_cell.start() :].split(ROW_END)
        # Rows have equal numbers of cells, though the model may miscount.
        most_cells = 2 * len(CELL.findall(rows[0])) if rows else (right - left) / CELL_WIDTH
        last_cell = CELL.split(open_row)[-1]
        if len(CELL.findall(open_row)) > most_cells + MIN_COPIES or self._in_text(last_cell) is not None:
            return len(element.text) - len(open_row)
        num_kept = self._rows_to_keep(rows, bottom - top)
        return (
            None if num_kept is None else first_cell.start() + sum(len(r + ROW_END) for r in rows[:num_kept])
        )

    def _rows_to_keep(self, rows: list[str], height: float) -> int | None:
        for size in range(1, MAX_UNIT_ELEMENTS + 1):
            start, text = _start_of_run(rows, size), doctags.plain("".join(rows[-size:]))
            if (copies := (len(rows) - start) // size) >= MIN_COPIES:
                fit = height / (ROW_HEIGHT if text.strip() else EMPTY_ROW_HEIGHT) / size
                if copies > (self._copies_in_layer(text) or fit):
                    return start + size
        return len(rows) if len(rows) > height / ROW_HEIGHT + MAX_LINES / 10 else None

    def _in_text(self, text: str) -> int | None:
        for size in range(1, min(MAX_UNIT_CHARACTERS, len(text) // MIN_COPIES) + 1):
            span = max(MIN_RUN_CHARACTERS, (MIN_COPIES - 1) * size)
            if text[-1] == text[-1 - size] and text[-span:] == text[-span - size : -size]:
                start, unit = _start_of_run(text, size), text[-size:]
                longest = MAX_RULE_CHARACTERS if _is_rule(unit) else MAX_LINE_CHARACTERS
                fit = MAX_LINES if "\n" in unit else max(MIN_COPIES, longest / size)
                most = 0
                if count_words(unit):
                    whole_words = text[start:].split(maxsplit=1)[-1][:size]
                    most = self._copies_in_layer(whole_words)
                return start + size if (len(text) - start) // size > (most or fit) else None
        return None

    def _copies_in_layer(self, text: str) -> int:
        """The most that the text layer could back, generously; 0 if it does not have the text at all."""
        if words := count_words(text):
            copies = min(self._layer_words[word] // count for word, count in words.items())
        else:
            copies = self._layer.count(letters) if (letters := "".join(text.split())) else 0
        return copies and copies + copies // 4 + 2


def _start_of_run(items: str | list[str], size: int) -> int:
    """Where the ending begins in which each item equals the one `size` before it."""
    index = len(items)
    while index > size and items[index - 1] == items[index - 1 - size]:
        index -= 1
    return max(0, index - size)


def _is_rule(text: str) -> bool:
    return bool(text.strip()) and not count_words(text)
