"""Cuts lines into the parts that could be a table's cells."""

import re
from collections.abc import Container, Sequence
from itertools import pairwise

from intarsia_media.words import Box
from intarsia_pipelines.documents.layout.lines import CURRENCY, Run, Token, gap_between, is_marker, is_number

SECTION_NUMBER = re.compile(r"(?:\d{1,2}|[A-Z])(?:\.\d{1,2})*\.?")
_NARROW = 0.55  # ems: the least gap between columns, which is about two spaces
_FLUSH = 0.5  # points
_REACH = 12  # lines


def chunks_in(lines: Sequence[Run], rules: Sequence[Box]) -> list[list[Run]]:
    """Of each line. A narrow gap parts cells too, if two lines nearby have it in the same place."""
    gaps = [
        [pair for pair in pairwise(line.tokens) if gap_between(*pair) > _NARROW * line.size] for line in lines
    ]

    def num_alike(at: int, before: Token, after: Token) -> int:
        """Up and down, as far as the white runs."""
        x, count = (before.right + after.left) / 2, 0
        for others in (range(at - 1, -1, -1), range(at + 1, len(lines))):
            for other in others[:_REACH]:
                if any(token.left < x < token.right for token in lines[other].tokens):
                    break
                count += any(
                    min(abs(a.right - before.right), abs(b.left - after.left)) < _FLUSH
                    for a, b in gaps[other]
                )
        return count

    starts = {
        after
        for at, pairs in enumerate(gaps)
        for before, after in pairs
        if not (before is lines[at].tokens[0] and SECTION_NUMBER.fullmatch(before.text))
        and num_alike(at, before, after) > 1
    }
    return [chunks_of(line, rules, starts=starts) for line in lines]


def chunks_of(line: Run, rules: Sequence[Box], ems: float = 0.9, starts: Container[Token] = ()) -> list[Run]:
    """Of one line, by its gaps that are `ems` wide. `starts` are known to follow one."""
    tokens, y = line.tokens, (line.top + line.bottom) / 2
    gaps = [gap_between(before, token) / line.size for before, token in pairwise(tokens)]
    if not gaps or max(gaps) < 0.4:
        return [line]
    spaces = sorted(gap for gap in gaps if gap > 0.15)
    if (
        len(spaces) > 1
        and spaces[len(spaces) // 4] < 2
        and sum(t.text.islower() for t in tokens) > len(tokens) / 2
    ):
        ems = max(ems, 1.6 * spaces[len(spaces) // 4])  # justified prose has wide spaces, but even ones
    walls = [rule.left for rule in rules if rule.height > rule.width and rule.top < y < rule.bottom]
    groups = [[tokens[0]]]
    for (before, token), gap in zip(pairwise(tokens), gaps, strict=True):
        is_one_line = before.word.source == "ocr" and before.word.line == token.word.line
        is_apart = (
            token in starts
            or gap > ems + 0.6 * is_one_line
            or (gap > 0.45 and is_number(before.text) and is_number(token.text))
        )
        is_prefix = len(groups[-1]) == 1 and (
            (bool(CURRENCY.fullmatch(before.text)) and (is_number(token.text) or token.text in "—–-"))
            or (len(groups) == 1 and is_marker(before.text) and gap < 3 and not is_number(token.text))
        )
        is_sign = bool(CURRENCY.fullmatch(token.text)) and token is not tokens[-1] and gap > 0.45
        is_walled = any(before.right - 1 < x < token.left + 1 for x in walls) and gap > 0.2
        if is_walled or token.word.angle or ((is_apart or is_sign) and not is_prefix):
            groups.append([])
        groups[-1].append(token)
    return list(map(Run, groups))
