"""Makes a page's tokens, with what is drawn on and beside its words: links, strokes, boxes and bullets."""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from itertools import groupby, pairwise

from intarsia_media.words import Box, PageWords, Word
from intarsia_pipelines.documents.blocks import TICKED, UNTICKED
from intarsia_pipelines.documents.layout.formulas import fraction
from intarsia_pipelines.documents.layout.lines import (
    BOXES,
    BULLETS,
    Run,
    Token,
    are_level,
    around,
    is_scanned,
    is_within,
    overlap,
)

# Where Symbol and Wingdings keep their bullets and boxes, which have no Unicode of their own.
_SYMBOLS = {
    **dict.fromkeys("\uf0b7\uf0a7\uf0d8\uf076\uf06c\uf06e\uf075", "•"),
    **dict.fromkeys("\uf0a8\uf06f\uf071\uf0a3□", UNTICKED),
    **dict.fromkeys("\uf0fe\uf0fd\uf078\uf052\uf054", TICKED),
    "\uf0fc": "✓",
    "\uf0fb": "✗",
}
UNKNOWN = "\ufffd"
_TICKS = frozenset("xX✓✔✗✘×")
_LEADER = re.compile(r"(?:[.·…] ?){5,}")
_BOX_SIDES = 5, 18  # points


class Marks:
    def __init__(self, page: PageWords) -> None:
        self._page = page
        self.tokens = [Token.of(word, order) for order, word in enumerate(page.words) if word.text.strip()]
        for token in self.tokens:
            token.text = _SYMBOLS.get(token.text, token.text)
        self._by_height = sorted(self.tokens, key=lambda token: token.baseline)
        self._baselines = [token.baseline for token in self._by_height]
        self._gone: set[Token] = set()
        self._added: list[Token] = []
        for link in page.links:
            if not link.url.startswith("#"):
                for token in self._under(link.box):
                    self._link(token, link.box, link.url)
        for annotation in page.annotations:
            if annotation.kind == "strikeout":
                for token in self._under(annotation.box):
                    token.struck = True
        boxes = self._add_boxes()
        rules = (rule for rule in page.rules if not any(is_within(rule, box, 1) for box in boxes))
        # Those that are left may be a table's.
        self.rules = [rule for rule in rules if not (rule.width > rule.height and self._explain(rule))]
        self._add_bullets(boxes)
        small = [box for box in (*page.drawings, *page.pictures) if 3 < max(box.width, box.height) < 20]
        self.signs = [
            box for box in small if not any(is_within(box, each) for each in boxes)
        ]  # of no known sense
        self.has_unknown_markers = self._guess_markers()
        self._drop_leaders()
        self._lower_initials()
        self.tokens = sorted(
            (token for token in self.tokens + self._added if token not in self._gone), key=lambda t: t.order
        )

    def _between(self, top: float, bottom: float) -> list[Token]:
        return self._by_height[bisect_left(self._baselines, top) : bisect_right(self._baselines, bottom)]

    def _under(self, box: Box) -> list[Token]:
        near = self._between(box.top, box.bottom + box.height)
        return [
            token
            for token in near
            if box.top <= (token.top + token.bottom) / 2 <= box.bottom
            and overlap(token, box) > 0.4 * min(token.right - token.left, box.width)
        ]

    def _link(self, token: Token, box: Box, url: str) -> None:
        """The stop after a link is no part of it."""
        token.link, text = url, token.text.rstrip(".,;:")
        if text and text != token.text and token.right - box.right > 0.1 * token.size:
            stop = Token.of(token.word._replace(text=token.text[len(text) :], glued=True), token.order + 0.25)
            token.text, token.right, stop.left = text, box.right, box.right
            self._added.append(stop)

    def _join_at_underscore(self, rule: Box, level: list[Token]) -> bool:
        """TeX draws one as a rule."""
        on_line = [t for t in level if -0.1 < (rule.bottom - t.baseline) / t.size < 0.2 and not t.word.angle]
        if not on_line or is_scanned(on_line):
            return False
        if rule.width > 0.6 * on_line[0].size or any(overlap(t, rule) > 1 for t in on_line):
            return False
        before = next((t for t in on_line if -1 < rule.left - t.right < 0.15 * t.size), None)
        after = next((t for t in on_line if -1 < t.left - rule.right < 0.15 * t.size), None)
        if before and after:
            before.text, before.right = f"{before.text}_{after.text}", after.right
            self._gone.add(after)
        elif before:
            before.text, before.right = f"{before.text}_", rule.right
        elif after:
            after.text, after.left = f"_{after.text}", rule.left
        return bool(before or after)

    def _guess_markers(self) -> bool:
        """An unknown symbol before a line's text is taken for a bullet. Returns whether there is one."""
        found = [
            token
            for before, token, after in zip([None, *self.tokens], self.tokens, self.tokens[1:], strict=False)
            if token.text == UNKNOWN and not token.word.math and token.word.font != after.word.font
            if are_level(token, after) and not (before and before.word.line == token.word.line)
        ]
        for token in found:
            token.text, token.word = "•", token.word._replace(confidence=1)
        return bool(found)

    def _explain(self, rule: Box) -> bool:
        """Whether a level rule is an underscore, strikes words out, or is a fraction's bar."""
        y = (rule.top + rule.bottom) / 2
        level = [token for token in self._between(y - 30, y + 30) if token not in self._gone]
        if rule.width < 15 and self._join_at_underscore(rule, level):
            return True
        near = [token for token in level if overlap(token, rule) > 0.6 * (token.right - token.left)]
        struck = [t for t in near if 0.15 < (t.baseline - y) / t.size < 0.5 and not t.word.angle]
        if struck and rule.height < 0.2 * struck[0].size and _fits(rule, struck, 1.5):
            for token in struck:
                token.struck = True
            return True
        above = [token for token in near if 0 < (y - token.baseline) / token.size < 0.75]
        below = [token for token in near if 0.5 < (token.baseline - y) / token.size < 1.25]
        if not (above and below and _fits(rule, above + below, 0.5)):
            return False
        on_axis = (token for token in level if 0.1 < (token.baseline - y) / token.size < 0.45)
        beside = next((token for token in on_axis if -1.2 * token.size < overlap(token, rule) < 1), None)
        if not beside or beside.word.source != "layer":
            return False
        # With their exponents.
        above = [t for t in near if min(a.top for a in above) - 1 < t.baseline < y]
        below = [t for t in near if y < t.baseline and t.top < max(b.baseline for b in below) - 0.2 * t.size]
        self._gone.update(above + below)
        self._added.append(fraction(Run(above), Run(below), rule, beside))
        return True

    def _add_boxes(self) -> list[Box]:
        page, boxes = self._page, []
        for field in page.fields:
            if field.kind in ("checkbox", "radio"):
                self._gone.update(token for token in self._under(field.box) if len(token.text) == 1)
                self._add(TICKED if field.ticked else UNTICKED, field.box, self._label(field.box, 30))
                boxes.append(field.box)
        for square in _squares(page):
            inside = self._under(square)
            is_new = not any(is_within(square, box) for box in boxes)
            if is_new and all(t.text in _TICKS for t in inside) and (label := self._label(square, 2)):
                marks = (*page.drawings, *(fill.box for fill in page.fills if fill.colour < 0x808080))
                is_ticked = inside or any(
                    mark != square and is_within(mark, square) and 2 < mark.width < 2 * square.width
                    for mark in marks
                )
                self._gone.update(inside)
                self._add(TICKED if is_ticked else UNTICKED, square, label)
                boxes.append(square)
        return boxes

    def _add_bullets(self, boxes: list[Box]) -> None:
        """Browsers draw theirs."""
        for dot in (*self._page.drawings, *(fill.box for fill in self._page.fills)):
            is_round = 1.5 < dot.width < 8 and abs(dot.width - dot.height) < 1
            if is_round and not any(is_within(dot, box) for box in boxes):
                label = self._label(dot, 1.5)
                if label and dot.width < 0.55 * label.size and label.text not in BULLETS + BOXES:
                    self._add("•", dot, label)
                    boxes.append(dot)

    def _label(self, box: Box, ems: float) -> Token | None:
        """The word that follows a box on its line."""
        y = (box.top + box.bottom) / 2
        level = [token for token in self._between(y - 5, y + 20) if token.top < y < token.bottom]
        after = [
            token
            for token in level
            if -1 < (box.left - token.right if token.word.rtl else token.left - box.right) < ems * token.size
        ]
        return max(after, key=lambda token: overlap(token, box), default=None)

    def _add(self, text: str, box: Box, label: Token | None) -> None:
        baseline, size = (
            (label.baseline, label.size) if label else (box.bottom - 0.2 * box.height, box.height)
        )
        before = self._between(box.top, box.bottom + size)
        order = label.order if label else max((token.order + 1 for token in before), default=0)
        word = Word(text, box, baseline, size, line=-1, mark=label.word.mark if label else -1)
        token = Token.of(word, order - 0.5)
        token.right -= min(0.2 * size, box.width / 2)  # so that a space follows it
        self._added.append(token)

    def _drop_leaders(self) -> None:
        """The dots that lead to a page's number or a price are a gap."""
        for is_dots, group in groupby(self.tokens, key=lambda token: not token.text.strip(".·…")):
            dots = list(group)
            if is_dots and _LEADER.fullmatch("".join(token.text for token in dots)):
                self._gone.update(dots)
        for token in self.tokens:
            if token not in self._gone and (found := _LEADER.search(token.text)):
                before, after = token.text[: found.start()], token.text[found.end() :]
                if after:
                    end = Token.of(token.word._replace(text=after), token.order + 0.25)
                    end.left, end.link = token.right - 0.5 * token.size * len(after), token.link
                    self._added.append(end)
                token.text, token.right = (
                    before,
                    min(token.right, token.left + 0.5 * token.size * len(before)),
                )
                self._gone.update([] if before else [token])

    def _lower_initials(self) -> None:
        """A drop cap belongs to the first of the lines beside it."""
        for token, following in pairwise(self.tokens):
            if len(token.text) == 1 and token.text.isupper() and token.size > 1.9 * following.size:
                beside = [
                    other
                    for other in self._between(token.top, token.baseline + following.size / 2)
                    if -2 < other.left - token.right < other.size and other.size < token.size / 1.9
                ]
                if len(beside) > 1:
                    first = min(beside, key=lambda other: (round(other.baseline), other.left))
                    first.text, first.left = token.text + first.text, token.left
                    for other in beside:
                        other.left = token.left
                    self._gone.add(token)


def _fits(rule: Box, tokens: list[Token], ems: float) -> bool:
    box, slack = around(tokens), ems * tokens[0].size
    return abs(box.left - rule.left) < slack and abs(box.right - rule.right) < slack


def _squares(page: PageWords) -> Iterator[Box]:
    """Small ones that stand alone: four rules, whose corners may be round, or a filled one with a tick."""
    least, most = _BOX_SIDES
    short = [rule for rule in page.rules if least - 1 < max(rule.width, rule.height) < most]
    level = {(round(r.left + r.right), round(r.top)) for r in short if r.width > r.height}

    def has_rule(box: Box, y: float) -> bool:
        x = round(box.left + box.right)
        return any((x + dx, round(y) + dy) in level for dx in range(-2, 3) for dy in (-1, 0, 1))

    uprights = sorted((r for r in short if r.height > r.width), key=lambda r: (round(r.top), r.left))
    for index, (left, right) in enumerate(pairwise(uprights)):
        side, y = right.right - left.left, (left.top + left.bottom) / 2
        box = Box(left.left, y - side / 2, right.right, y + side / 2)
        is_alone = not any(is_within(other, box, most) for other in uprights[index + 2 : index + 3])
        is_square = abs(left.top - right.top) < 1 and side < most and -2.5 < side - left.height < side / 2
        if is_square and is_alone and has_rule(box, box.top) and has_rule(box, box.bottom - 0.5):
            yield box
    for box, _ in page.fills:
        is_square = least < box.width < most and abs(box.width - box.height) < 1
        if is_square and any(is_within(mark, box) and mark.width < box.width for mark in page.drawings):
            yield box
