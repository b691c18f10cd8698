"""A page's blocks, as a plain function of its words."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from statistics import mode

from intarsia_media.words import Box, PageWords
from intarsia_pipelines.documents.blocks import Block, Span
from intarsia_pipelines.documents.layout import columns, grids, tables
from intarsia_pipelines.documents.layout.chunks import chunks_in, chunks_of
from intarsia_pipelines.documents.layout.formulas import formula_block, tall_formulas
from intarsia_pipelines.documents.layout.headers import with_headers
from intarsia_pipelines.documents.layout.lines import (
    Item,
    Run,
    Settled,
    Token,
    around,
    is_scanned,
    is_within,
    lines_of,
    overlap,
    pieces_of,
    share,
    tokens_of,
    usual_size,
)
from intarsia_pipelines.documents.layout.margins import take_margins
from intarsia_pipelines.documents.layout.marks import Marks
from intarsia_pipelines.documents.layout.paragraphs import SENTENCE_END, Column, Style, code_block, is_listing
from intarsia_pipelines.documents.layout.signs import add_signs
from intarsia_pipelines.documents.layout.spans import Speller, merged
from intarsia_pipelines.documents.layout.tags import Tags

LEAST_PICTURE, LEAST_DRAWING = 20, 40  # points a side
MAX_FIGURES = 50
MAX_DEPTH = 60  # of parts within parts


def lay_out(page: PageWords) -> list[Block]:
    """In reading order. A table's block has `cells` and `rows()`."""
    return Layout(page).blocks()


class Layout:
    def __init__(self, page: PageWords) -> None:
        self._page = page
        marks = Marks(page)
        self.tokens, self.has_unknown_markers = marks.tokens, marks.has_unknown_markers
        self.signs = marks.signs
        self._tags = Tags(page.structure, self.tokens)
        self.style = Style(
            usual_size(self.tokens),
            Speller((token.text for token in self.tokens), bool(page.structure)),
            share(self.tokens, "bold") > 0.7,
            share(self.tokens, "monospace") > 0.85,
            mode([token.word.font for token in self.tokens] or [""]),
        )
        self._rules = grids.joined_rules(marks.rules)
        self._dividers = self._rules + grids.edges_of(page.fills)
        self.is_in_doubt = False  # lines stand side by side that are neither columns nor a table

    def blocks(self, regions: Sequence[Box] = ()) -> list[Block]:
        """`regions` are the page's parts in reading order, if those are known."""
        upright, turned = self._upright()
        settled: list[Item] = []
        for table, held in self._tags.tables(self.style):
            settled.append(Settled(*table.box, [table]))
            upright = _without(upright, held)
        for lattice in grids.lattices(self._rules):
            box = around(lattice)
            held = [token for token in upright if is_within(token, box)]
            taken = sum(
                (s.right - s.left) * (s.bottom - s.top) for s in settled if is_within(s, box)
            )  # a cell may hold a small table, which then follows its own
            if taken > 0.25 * box.width * box.height or self._is_chart(box):
                continue
            if found := grids.ruled_table(lattice, held, self._dividers, self.style):
                settled.append(Settled(*box, [found]))
                upright = _without(upright, held)
        for box in self._figures(upright, settled):
            held = [token for token in upright if is_within(token, box)]
            settled.append(Settled(*box, [Block("picture", box), *self._labels(held)]))
            upright = _without(upright, held)
        for pieces in tall_formulas(upright):
            settled.append(Settled(*around(pieces), [formula_block(lines_of(pieces))]))
            upright = _without(upright, tokens_of(pieces))
        for box in list(self._panels(upright, settled)):
            held = tokens_of(piece for piece in pieces_of(upright) if is_within(piece, box))
            inner = [each for each in settled if is_within(each, box)]
            if held:
                blocks = self.arrange([*pieces_of(held), *inner])
                settled = [each for each in settled if each not in inner] + [Settled(*box, blocks)]
                upright = _without(upright, held)
        top, body, bottom = take_margins(pieces_of(upright), self._page, self.style, settled)
        parts: dict[int, list[Item]] = defaultdict(list)
        for item in [*body, *settled]:
            parts[min(range(len(regions)), key=lambda at: _distance(item, regions[at]), default=0)].append(
                item
            )
        blocks = self._mended([block for at in sorted(parts) for block in self.arrange(parts[at])])
        blocks = with_headers(blocks, self.tokens, self.style)
        for table in (block for block in blocks if block.kind == "table"):
            add_signs(table, self.signs)
        return [*top, *self._in_tagged_order(blocks), *self._asides(turned), *bottom]

    def lines(self) -> list[Run]:
        """Across the whole page, from the top down."""
        return lines_of(pieces_of(self.tokens))

    def arrange(self, items: Sequence[Item], depth: int = 0) -> list[Block]:
        """The blocks of a part of the page."""
        if not items:
            return []
        if depth < MAX_DEPTH and (parts := columns.prose_columns(items, self.style.em)):
            return [block for part in parts for block in self.arrange(part, depth + 1)]
        runs, box = [item for item in items if isinstance(item, Run)], around(items)
        edges = (around(runs).left, around(runs).right) if runs else (box.left, box.right)
        blocks: list[Block] = []
        ordered = sorted(items, key=lambda item: (round(item.top), item.left))
        for is_text, group in groupby(ordered, key=lambda item: isinstance(item, Run)):
            members = list(group)
            if is_text:
                blocks += self._flow([each for each in members if isinstance(each, Run)], edges, depth)
            else:
                blocks += [block for each in members if isinstance(each, Settled) for block in each.blocks]
        return blocks

    def _flow(self, pieces: list[Run], edges: tuple[float, float], depth: int) -> Iterator[Block]:
        """Text with no columns of prose."""
        lines = lines_of(pieces)
        done = start = 0
        for section in columns.sections_of(lines, 1.5):
            if apart := self._apart(section, pieces, depth):
                yield from self._tables_and_text(lines[done:start], edges, depth)
                yield from apart
                done = start + len(section)
            start += len(section)
        yield from self._tables_and_text(lines[done:], edges, depth)

    def _apart(self, section: list[Run], pieces: list[Run], depth: int) -> list[Block]:
        """Of lines that could pass for a table: a listing, or blocks that only happen to stand abreast."""
        if is_listing(section):
            end = max(at for at, line in enumerate(section) if line.text[-1] in ";{}") + 1
            start = next(at for at, line in enumerate(section) if line.text[-1] in ";{})")
            if share(tokens_of(section), "monospace") < 0.2:
                before, after = (self.arrange(part, depth + 1) for part in (section[:start], section[end:]))
                return [*before, code_block(section[start:end]), *after]
        own = set(tokens_of(section))
        held = [piece for piece in pieces if piece.tokens[0] in own]
        is_open = depth < MAX_DEPTH and len(held) > len(section)
        if not is_open:
            return []
        em = self.style.em
        parts = columns.tight_columns(held, em) or columns.cut(held, em, columns.are_unrelated)
        return [block for part in parts for block in self.arrange(part, depth + 1)]

    def _tables_and_text(self, lines: list[Run], edges: tuple[float, float], depth: int) -> Iterator[Block]:
        chunks = chunks_in(lines, self._rules)
        done = at = 0
        while at < len(lines):
            end = tables.table_at(lines, chunks, at)
            start = at - (end > at > done and _heads_columns(lines[at - 1], chunks[at]))
            table = self._table(lines[start:end]) if end > at else None
            if table and tables.is_convincing(table, tokens_of(lines[start:end])):
                yield from self._between_tables(lines[done:start], edges, depth)
                yield table
                done = end
            at = max(end, at + 1) if done == end or end - at > 30 else at + 1
        yield from self._between_tables(lines[done:], edges, depth)

    def _table(self, lines: list[Run]) -> Block | None:
        tokens = tokens_of(lines)
        is_code = share(tokens, "monospace") > 0.9 and not self.style.is_typed
        if is_code or (share(tokens, "math") > 0.3 and any("=" in token.text for token in tokens)):
            return None
        return tables.unruled_table(lines, self._dividers, self.style)

    def _between_tables(self, lines: list[Run], edges: tuple[float, float], depth: int) -> Iterator[Block]:
        plain: list[Run] = []
        for section in columns.sections_of(lines, 1.5) if lines else ():
            pieces = [piece for line in section for piece in self._pieces(line)]
            is_split = any(len(chunks_of(line, (), 1.5)) > 1 for line in section)
            is_text = share(tokens_of(section), "monospace") < 0.9 or self.style.is_typed
            parts = (
                columns.cut(pieces, self.style.em, columns.stand_apart)
                if is_text and depth < MAX_DEPTH
                else []
            )
            table = None
            if is_split and not parts:
                chunks = chunks_in(section, self._rules)
                table = self._table(section) if tables.table_at(section, chunks, 0) == len(section) else None
            if parts or table:
                yield from Column(plain, self.style, edges).blocks()
                yield from [table] if table else (b for part in parts for b in self.arrange(part, depth + 1))
                plain = []
            else:
                plain += section
                self.is_in_doubt |= sum(map(_has_two_texts, section)) > 4
        yield from Column(plain, self.style, edges).blocks()

    def _pieces(self, line: Run) -> list[Run]:
        """A line of code is one, however its parts are lined up."""
        if not self.style.is_typed and share(line.tokens, "monospace") == 1:
            return [line]
        return pieces_of(sorted(line.tokens, key=lambda token: token.order))

    def _upright(self) -> tuple[list[Token], list[Run]]:
        """The tokens that take part in the layout, and the turned lines that stand aside from it."""
        upright, turned = [token for token in self.tokens if not token.word.angle], []
        lines: dict[tuple[int, int], list[Token]] = defaultdict(list)
        for token in self.tokens:
            if token.word.angle:
                lines[token.word.line, token.word.angle].append(token)
        for (_, angle), tokens in lines.items():
            first, box = replace(tokens[0]), around(tokens)
            first.text = "".join(" " * (not token.word.glued) + token.text for token in tokens).strip()
            first.left, first.top, first.right, first.bottom = box
            abreast = sum(
                abs(other[0].word.box.bottom - first.word.box.bottom) < first.size for other in lines.values()
            )
            if (
                abreast > 1 and angle > 180 and len(tokens) < 8
            ):  # a table's headings, which rise from their columns
                first.right, first.top = first.left + 1.5 * first.size, first.bottom - first.size
                upright.append(first)
            else:
                turned.append(Run([first]))
        return sorted(upright, key=lambda token: token.order), turned

    def _asides(self, turned: list[Run]) -> Iterator[Block]:
        for line in turned:
            yield Block(
                "text", around([line]), self.style.speller.spans([line]), size=line.size, marginal=True
            )

    def comments(self) -> Iterator[Block]:
        """Those that a reader attached, and that the page does not show."""
        for annotation in self._page.annotations:
            if annotation.text.strip() and annotation.kind not in ("text", "stamp"):
                yield Block("footnote", annotation.box, [Span(f"Comment: {annotation.text.strip()}")])

    def _is_chart(self, box: Box) -> bool:
        return any(
            is_within(each, box)
            and 0.3 * box.width < each.width < box.width - 4
            and each.height > 0.3 * box.height
            for each in self._page.drawings
        )

    def _figures(self, tokens: list[Token], settled: list[Item]) -> list[Box]:
        """Pictures and drawings, but not those that text is set on."""
        page, boxes = self._page, list[Box]()
        found = [box for box in page.pictures if min(box.width, box.height) >= LEAST_PICTURE]
        found += [box for box in page.drawings if min(box.width, box.height) >= LEAST_DRAWING]
        for box in sorted(found, key=lambda box: -box.width * box.height)[:MAX_FIGURES]:
            box = Box(
                max(box.left, 0), max(box.top, 0), min(box.right, page.width), min(box.bottom, page.height)
            )
            held = [token for token in tokens if token.word.source != "ocr" and is_within(token, box)]
            covered = sum((token.right - token.left) * token.size for token in held)
            is_backdrop = covered > 0.1 * box.width * box.height or any(
                piece.num_words > 7 for piece in pieces_of(held)
            )
            is_taken = any(is_within(box, other) for other in boxes) or any(
                is_within(box, other) or is_within(other, box) for other in settled
            )
            if min(box.width, box.height) > 1 and not is_backdrop and not is_taken:
                boxes.append(box)
        return [around([box]) for box in boxes]

    def _panels(self, tokens: list[Token], settled: list[Item]) -> Iterator[Box]:
        """Shaded boxes of prose, such as cards and sidebars. A table's shaded cells touch each other."""
        em, boxes = self.style.em, list(dict.fromkeys(fill.box for fill in self._page.fills))
        large = [box for box in boxes if 8 * em < box.width < 0.6 * self._page.width and box.height > 5 * em]
        for box in large[:MAX_FIGURES]:
            level = (other for other in boxes if other != box and abs(other.top - box.top) < 1)
            if any(-1 < overlap(box, other) < 1 for other in level) or any(
                is_within(box, s) and s.right - s.left > box.width for s in settled
            ):
                continue
            pieces = pieces_of(token for token in tokens if is_within(token, box))
            if sum(piece.num_words > 4 for piece in pieces) > 1:
                yield box

    def _labels(self, tokens: list[Token]) -> list[Block]:
        """The words in a figure."""
        if not tokens or is_scanned(tokens):
            blocks = self.arrange(pieces_of(tokens))
            for block in blocks:
                block.hard = False
                block.kind = "text" if block.kind == "heading" else block.kind
            return blocks
        pieces = pieces_of(tokens)
        return [Block("text", around(tokens), self.style.speller.spans(pieces), size=pieces[0].size)]

    def _mended(self, blocks: list[Block]) -> list[Block]:
        """With each paragraph whole that runs on into the next column."""
        mended = blocks[:1]
        for above, block in pairwise(blocks):
            last = mended[-1]
            is_next_column = block.box.top < above.box.bottom and overlap(block.box, above.box) < 0
            if is_next_column and last.kind in ("text", "item") and block.kind == "text" and block.spans:
                is_alike = abs(last.size - block.size) < 0.1 * last.size and len(last.text) > 40
                if is_alike and block.text[0].islower() and not SENTENCE_END.search(last.text):
                    last.spans = merged(self.style.speller.joined(last.spans, block.spans))
                    last.hard |= block.hard
                    continue
            mended.append(block)
        return mended

    def _in_tagged_order(self, blocks: list[Block]) -> list[Block]:
        """The tree's order, where it covers the page. What it lacks stays after the block before it."""
        tagged = [token for token in self.tokens if token.element >= 0]
        if len(tagged) < 0.8 * len(self.tokens) or len(blocks) * len(tagged) > 1e6:
            return blocks
        ranks = [-1]
        for block in blocks:
            own = (token.element for token in tagged if is_within(token, block.box))
            ranks.append(min(own, default=ranks[-1]))
        return [block for _, block in sorted(zip(ranks[1:], blocks, strict=True), key=lambda pair: pair[0])]


def _distance(item: Item, box: Box) -> float:
    x, y = (item.left + item.right) / 2, (item.top + item.bottom) / 2
    return max(box.left - x, x - box.right, 0) + max(box.top - y, y - box.bottom, 0)


def _without(tokens: list[Token], held: list[Token]) -> list[Token]:
    gone = set(held)
    return [token for token in tokens if token not in gone]


def _heads_columns(line: Run, below: list[Run]) -> bool:
    """Whether it is a heading over some of the columns, as "Year ended" is."""
    is_near = below[0].top - line.bottom < line.size
    is_inset = line.left > below[0].right or (len(below) > 2 and line.left > below[0].left + 3 * line.size)
    is_bold = line.is_bold and all(part.is_bold for part in below)
    return is_near and line.num_words < 7 and is_inset and is_bold and line.size < 1.1 * below[0].size


def _has_two_texts(line: Run) -> bool:
    """They stand far apart, or were written at different times."""
    written = groupby(line.tokens, key=lambda token: token.word.line if token.word.source == "layer" else 0)
    ways = chunks_of(line, (), 2), [Run(tokens) for _, tokens in written]
    return any(sum(part.num_words > 3 for part in parts) > 1 for parts in ways)
