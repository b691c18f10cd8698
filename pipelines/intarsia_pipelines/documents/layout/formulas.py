"""Formulas that are set apart from the text. Exponents and fractions are copied; a model reads the rest."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby, zip_longest

from intarsia_media.words import Box
from intarsia_pipelines.documents.blocks import Block, Span
from intarsia_pipelines.documents.layout.lines import (
    Run,
    Token,
    are_level,
    are_spaced,
    around,
    is_marker,
    lines_of,
    overlap,
    pieces_of,
    tokens_of,
)
from intarsia_pipelines.documents.layout.spans import line_spans, shift_of

_RELATION = re.compile("[=≠≈≡≤≥<>∝∼→⇒⇔∈⊂⊆∫∑∏]")
_TALL = re.compile(
    "[∫∬∮∑∏√⋃⋂\u239b-\u23b3\u0305\u0306\u0309-\u036fˆ˜¯˙\ufffd\ue000-\uf8ff]"
)  # or not to be read from the layer
_OPERATORS = ("∫", "∑", "∏")
_LARGE = re.compile("[∫∬∮∑∏⋃⋂\u239b-\u23b3]")
_FUNCTIONS = "mod|sin|cos|tan|cot|sinh|cosh|tanh|log|ln|exp|lim|max|min|arg|det|sup|inf"
_PLAIN_WORD = re.compile(rf"(?!(?:{_FUNCTIONS})\b)[^\W\d_]{{3,}}")
_NUMBER = re.compile(r"\((?:[A-Z]\.?)?\d+(?:\.\d+)*[a-z]?\)")
_GREEK = re.compile(r"GREEK (SMALL|CAPITAL) LETTER (\w+)")
_ACCENTS = dict(
    zip("\u0302\u0303\u0304\u0307\u0308\u20d7", ("hat", "tilde", "bar", "dot", "ddot", "vec"), strict=True)
)
_ACCENTED = re.compile(rf"(\\[a-zA-Z]+ |\w)([{''.join(_ACCENTS)}])")
_LATIN_LOOKING = frozenset("ΑΒΕΖΗΙΚΜΝΟΡΤΧο")
_COMMANDS = {
    **{character: f"\\{character}" for character in "{}%&#$_"},
    "\\": r"\backslash ",
    "−": "-",
    "×": r"\times ",
    "·": r"\cdot ",
    "⋅": r"\cdot ",
    "±": r"\pm ",
    "≤": r"\leq ",
    "≥": r"\geq ",
    "≠": r"\neq ",
    "≈": r"\approx ",
    "≡": r"\equiv ",
    "∈": r"\in ",
    "∂": r"\partial ",
    "∇": r"\nabla ",
    "∞": r"\infty ",
    "→": r"\to ",
    "′": "'",
    "∼": r"\sim ",
    "∫": r"\int ",
    "∑": r"\sum ",
    "∏": r"\prod ",
}


def fraction(above: Run, below: Run, bar: Box, beside: Token) -> Token:
    """One token, on the line of the token beside it."""

    def spelt(run: Run) -> str:
        text = "".join(re.sub("[^_^]", "", span.style) + span.text for span in line_spans(run))
        return text if text.isalnum() else f"({text})"

    text, box = f"{spelt(above)}/{spelt(below)}", around([*above.tokens, *below.tokens])
    word = beside.word._replace(text=text, box=box, line=-1, bold=False, italic=False)
    token = Token.of(word, min(each.order for each in above.tokens))
    token.left, token.right = bar.left, bar.right
    token.latex = rf"\frac{{{latex_of(above)}}}{{{latex_of(below)}}}"
    return token


def latex_of(line: Run) -> str:
    parts = []
    for shift, group in groupby(line.tokens, key=lambda token: shift_of(token, line)):
        tokens = list(group)
        text = "".join(
            " " * bool(before and are_spaced(before, token)) + (token.latex or _spelt(token))
            for before, token in zip([None, *tokens], tokens, strict=False)
        )
        parts.append(f"{shift}{{{text.strip()}}} " if shift else text)
    return " ".join("".join(parts).split())


def formula_at(lines: Sequence[Run], start: int, left: float, right: float) -> int:
    """Where the formula ends that starts at that line, in a column with those edges; `start` if none does."""
    end = start
    while end < len(lines) and _has_no_prose(lines[end]):
        if end > start:
            gap = (lines[end].top - lines[end - 1].bottom) / max(lines[end].size, lines[end - 1].size)
            if gap > 0.6 or (gap > 0 and _has_relation(lines[start:end]) and _has_relation([lines[end]])):
                break
        end += 1
    group = lines[start:end]
    if not group or not _has_relation(group) or is_marker(group[0].tokens[0].text):
        return start
    tokens, box = tokens_of(group), around(group)
    is_set_as_math = any(token.word.math or token.word.italic or token.latex for token in tokens) or (
        tokens[0].word.source == "ocr" and len(tokens) > 2
    )
    is_apart = box.left - left > 1.5 * group[0].size or box.width >= right - left - 1
    return end if is_set_as_math and is_apart and max(len(line.split(2)) for line in group) <= 3 else start


def tall_formulas(tokens: Sequence[Token]) -> Iterator[list[Run]]:
    """Each set of pieces around a sum, a matrix or the like, with no prose on its lines."""
    pieces = pieces_of(tokens) if _LARGE.search("".join(token.text for token in tokens)) else []
    seeds = [piece for piece in pieces if any(_LARGE.search(token.text) for token in piece.tokens)]
    if not seeds or len(seeds) * len(pieces) > 1e5:
        return
    free = {piece for piece in pieces if _has_no_prose(piece)}
    prose = [piece for piece in pieces if piece not in free]
    for seed in seeds:
        if seed not in free:
            continue
        group, em = [seed], max(token.size for token in seed.tokens)
        free.remove(seed)
        for piece in group:
            near = [other for other in pieces if other in free and _are_near(piece, other, em)]
            free.difference_update(near)
            group += near
        box = around(group)
        if len(group) < 2 or any(are_level(a, b) and overlap(a, b) > -em for a in group for b in prose):
            continue
        beside = [each for each in pieces if each.left >= box.right and are_level(each, around(group))]
        number = min(beside, key=lambda each: each.left, default=None)
        yield [*group, number] if number and number in free and _NUMBER.fullmatch(number.text) else group


def _are_near(one: Run, other: Run, em: float) -> bool:
    gap = max(one.top - other.bottom, other.top - one.bottom)
    return (
        overlap(one, other) > -2.1 * em
        if gap < 0
        else gap < (1.1 if other.size < 0.9 * em else 0.75) * em and overlap(one, other) > 0
    )


def formula_block(lines: Sequence[Run]) -> Block:
    tokens = tokens_of(lines)
    number = max(tokens, key=lambda token: token.right)
    is_numbered = _NUMBER.fullmatch(number.text) and any(
        line.split(1)[-1].tokens == [number] for line in lines
    )
    if is_numbered:
        lines = [Run(rest) for line in lines if (rest := [t for t in line.tokens if t is not number])]
        tokens = tokens_of(lines)
    box, em = around(list(map(_extent, tokens))), max(line.size for line in lines)
    lines = _with_limits(lines, em)
    is_hard = len(lines) > 1 or any(
        token.word.source == "ocr"
        or _is_astray(token, lines[0])
        or (_TALL.search(token.text) and not token.latex)
        for token in tokens_of(lines)
    )
    latex = " ".join(map(latex_of, lines))
    return Block(
        "formula", box, [Span(latex)], marker=number.text if is_numbered else "", size=em, hard=is_hard
    )


def _extent(token: Token) -> Box:
    if token.latex:
        return token.word.box
    more = 0.7 * token.size * bool(_LARGE.search(token.text))
    return Box(token.left, token.top - more, token.right, token.bottom + more)


def _with_limits(lines: Sequence[Run], em: float) -> list[Run]:
    """The small type above and below a sum or an integral becomes part of it."""
    tokens = tokens_of(lines)
    signs = [token for token in tokens if token.text in _OPERATORS and not token.latex]
    main = max(lines, key=lambda line: sum(token.size > 0.9 * em for token in line.tokens))
    if not signs or any(abs(sign.baseline - main.baseline) > em for sign in signs):
        return list(lines)
    limits: dict[Token, list[Token]] = {sign: [] for sign in signs}
    for line in lines:
        for part in line.split(0.5) if line is not main else ():
            if all(token.size < 0.9 * main.size for token in part.tokens):
                sign = max(signs, key=lambda each: overlap(each, part))
                limits[sign] += part.tokens if overlap(sign, part) > -0.5 * em else []
    taken, rest = {token for held in limits.values() for token in held}, []
    for token in tokens:
        if token in limits:
            latex = _COMMANDS[token.text].strip()
            for shift, way in (("_", 1), ("^", -1)):
                if held := [each for each in limits[token] if way * (each.baseline - main.baseline) > 0]:
                    latex += f"{shift}{{{latex_of(Run(held))}}}"
            place = {name: getattr(main, name) for name in ("top", "bottom", "baseline", "size")}
            if "^" in latex and "_" not in latex:  # the lower limit was not found
                return list(lines)
            rest.append(replace(token, latex=latex + " ", **place))
        elif token not in taken:
            rest.append(token)
    return lines_of(pieces_of(sorted(rest, key=lambda token: token.order)))


def _is_astray(token: Token, line: Run) -> bool:
    return not shift_of(token, line) and abs(token.baseline - line.baseline) > 0.25 * line.size


def _has_no_prose(line: Run) -> bool:
    num_math = sum(token.word.math for token in line.tokens)
    plain = [
        token
        for token, after in zip_longest(line.tokens, line.tokens[1:])
        if not (
            after
            and num_math
            and not are_spaced(token, after)
            and (after.text[0] == "(" or shift_of(after, line) == "_")
        )
        and not (token.word.math or token.latex or shift_of(token, line))
        and _PLAIN_WORD.search(token.text)
        and not (token.word.italic and len(token.text) < 5)
        and not (num_math and token.text.isupper() and len(token.text) < 5)  # a function's name
    ]
    return len(plain) <= num_math // 6 and not any(token.word.monospace for token in line.tokens)


def _has_relation(lines: Sequence[Run]) -> bool:
    return any(_RELATION.search(token.text) for token in tokens_of(lines))


def _spelt(token: Token) -> str:
    text = "".join(map(_command, re.sub(r"[^\W\d]", _decomposed, token.text)))
    text = _ACCENTED.sub(lambda found: f"\\{_ACCENTS[found[2]]}{{{found[1].strip()}}}", text)
    if re.fullmatch(_FUNCTIONS, text):
        return r"\bmod " if text == "mod" else f"\\{text} "
    if token.word.bold and token.text.isalpha():
        return rf"\mathbf{{{text}}}"
    is_word = not (token.word.math or token.word.italic) and token.text.isalpha() and len(token.text) > 1
    return rf"\text{{{text}}}" if is_word and token.text.isascii() else text


def _decomposed(letter: re.Match[str]) -> str:
    """Without its style, and with its accent apart."""
    return unicodedata.normalize("NFKD", letter[0]) if letter[0].isalpha() else letter[0]


def _command(character: str) -> str:
    greek = _GREEK.fullmatch(unicodedata.name(character, ""))
    if not greek or character in _LATIN_LOOKING:
        return _COMMANDS.get(character, character)
    name = greek[2].lower().replace("lamda", "lambda")
    return f"\\{name if greek[1] == 'SMALL' else name.title()} "
