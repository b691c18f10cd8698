"""Checks tables against the text layer. A small model may drop a cell, or shift a column by a row."""

from collections import defaultdict

from intarsia_pipelines.documents.model import doctags
from intarsia_pipelines.documents.model.checks import count_words, numbers_lacking
from intarsia_pipelines.documents.model.doctags import CELL, ROW_END, Element, Word

MIN_ROWS = 2  # one alone is more often a heading, or a cell that spans rows
_MARGIN = 0.01


def dropped_numbers(answer: str, layer: list[Word]) -> list[str]:
    """Those that stand in a table on the page, and nowhere in the answer."""
    boxes = [table.box for table in _tables(answer)]
    tabled = "".join(word.text for word in layer if any(box.holds(word) for box in boxes))
    return numbers_lacking(tabled, doctags.plain(answer))


def num_misplaced_rows(answer: str, layer: list[Word]) -> int:
    """Rows whose cells stand at different heights on the page, in tables that have several such."""
    return sum(count for table in _tables(answer) if (count := _num_misplaced(table, layer)) >= MIN_ROWS)


def _tables(answer: str) -> list[Element]:
    return [element for element in doctags.elements(answer) if element.tag == "otsl"]


def _num_misplaced(table: Element, layer: list[Word]) -> int:
    places: dict[str, list[Word]] = defaultdict(list)
    for word in filter(table.box.grown(_MARGIN).holds, layer):
        places[_key(word.text)].append(word)
    rows = table.text.split(ROW_END)[:-1]
    count = 0
    for row, below in zip(rows, [*rows[1:], ""], strict=False):
        spanning = {index for index, tag in enumerate(CELL.findall(below)) if tag in ("<ucel>", "<xcel>")}
        texts = [
            doctags.plain(text) for index, text in enumerate(CELL.split(row)[1:]) if index not in spanning
        ]
        cells = [[word for key in map(_key, text.split()) if key for word in places[key]] for text in texts]
        # A number that the table has only once tells where the row is.
        anchors = [cell[0] for cell in cells if len(cell) == 1 and any(map(str.isdigit, cell[0].text))]
        count += bool(anchors) and not any(
            all(any(_is_level(word, anchor) for word in cell) for cell in cells if cell) for anchor in anchors
        )
    return count


def _key(word: str) -> str:
    return " ".join(count_words(word).elements())


def _is_level(word: Word, other: Word) -> bool:
    """Generously, since a cell of one line may be centred beside one of two."""
    return abs(word.top + word.bottom - other.top - other.bottom) / 2 < 0.75 * (other.bottom - other.top)
