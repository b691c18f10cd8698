"""What a tagged PDF's structure tree says: each word's paragraph and role, and its tables' cells."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import pairwise

from intarsia_media.words import Element
from intarsia_pipelines.documents.blocks import Block
from intarsia_pipelines.documents.layout.lines import Token, lines_of, pieces_of
from intarsia_pipelines.documents.layout.paragraphs import Style
from intarsia_pipelines.documents.layout.tables import Place, table_block

_PARAGRAPH = re.compile("P|H[1-6]?|Title|LI|Caption|Note|BlockQuote|TOCI|TD|TH|Formula")
_GROUPS = frozenset({"Document", "Part", "Art", "Sect", "Div", "L", "Table", "TR", "Figure"})
MAX_SPAN = 100


class Tags:
    def __init__(self, structure: Sequence[Element], tokens: Sequence[Token]) -> None:
        """Notes on each token what it can."""
        self._structure = structure
        self._marked: dict[int, list[Token]] = defaultdict(list)
        for token in tokens:
            self._marked[token.word.mark].append(token)
        self._marked.pop(-1, None)
        self._count = 0
        for element in structure:
            self._note(element, "", 0)

    def tables(self, style: Style) -> Iterator[tuple[Block, list[Token]]]:
        """Those that hold data. Others only arrange the page."""
        for table in (
            each for root in self._structure for each in _descendants(root) if each.role == "Table"
        ):
            inner = [each.role for child in table.children for each in _descendants(child)]
            if "Table" in inner or any(re.fullmatch("H[1-6]", role) for role in inner):
                continue
            places, held, num_header = [], [], 0
            taken: set[tuple[int, int]] = set()
            rows = [row for row in _descendants(table) if row.role == "TR" and self._tokens(row)]
            for number, row in enumerate(rows):
                cells, column = [cell for cell in row.children if cell.role in ("TD", "TH")], 0
                num_header += number == num_header and all(
                    c.role == "TH" or not self._tokens(c) for c in cells
                )
                for cell in cells:
                    while (number, column) in taken:
                        column += 1
                    height = max(1, min(cell.row_span, len(rows) - number))
                    width = max(1, min(cell.column_span, MAX_SPAN))
                    taken.update((number + y, column + x) for y in range(height) for x in range(width))
                    held += (tokens := self._tokens(cell))
                    places.append(Place(number, column, lines_of(pieces_of(tokens)), height, width))
            filled = [place for place in places if place.lines]
            if len(rows) > 1 and len({place.column for place in filled}) > 1 and _line_up(filled):
                is_bold = all(line.is_bold for place in filled if not place.row for line in place.lines)
                yield table_block(filled, num_header % len(rows) or int(is_bold), style), held

    def _tokens(self, element: Element) -> list[Token]:
        tokens = (
            t for each in _descendants(element) for mark in each.marks for t in self._marked.get(mark, ())
        )
        return sorted(set(tokens), key=lambda token: token.order)

    def _note(self, element: Element, role: str, number: int) -> None:
        is_within_item = role == "LI" and element.role == "P"
        if (_PARAGRAPH.fullmatch(element.role) and not is_within_item) or element.role in _GROUPS:
            role = "" if element.role in _GROUPS else element.role
            number = self._count = self._count + 1
        elif element.role == "Code" and not role:
            role, number = "Code", self._count + 1
            self._count = number
        for mark in element.marks:
            for token in self._marked.get(mark, ()):
                token.role, token.element = role, number if role else -1
        for child in element.children:
            self._note(child, role, number)


def _descendants(element: Element) -> Iterator[Element]:
    yield element
    for child in element.children:
        yield from _descendants(child)


def _line_up(places: list[Place]) -> bool:
    """Whether the columns stand side by side on the page. Some programs leave empty cells out of the tree."""
    spans: dict[int, list[float]] = defaultdict(list)
    for place in places:
        if place.width == 1:
            spans[place.column] += [edge for line in place.lines for edge in (line.left, line.right)]
    edges = sorted((min(each), max(each)) for each in spans.values())
    return all(before[1] <= after[0] + 2 for before, after in pairwise(edges))
