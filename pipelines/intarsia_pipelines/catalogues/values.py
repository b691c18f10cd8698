"""Lets the model write a value as it is printed, and makes it fit its schema afterwards.

A grammar that forces 2026-03-14 or 1234.5 takes the printed digits in their order and stops at the first mark
that it does not expect, which gives a wrong value that looks right.
"""

import copy
import json
import operator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from intarsia.schemas.nodes import Node, subschemas, types_of
from intarsia.schemas.options import alternatives, has_tags_of, item_schemas, property_schemas
from intarsia_pipelines.catalogues.printed import NUMBER_PATTERN, Conventions, Unclear

MAX_DATE_LENGTH = 48
# Room for the token that passes `maxLength`, which shows that the model had more to say.
LENGTH_SLACK = 24
CUT_MARK = "…"

_DATE_FORMATS = ("date", "time", "date-time")
# Up to these, as in a rating, a number is not copied from print, and the grammar holds it to its bounds.
_LARGEST_FORCED = {"integer": 999, "number": 10}
_BOUNDS = {
    "minimum": operator.ge,
    "maximum": operator.le,
    "exclusiveMinimum": operator.gt,
    "exclusiveMaximum": operator.lt,
}


def loosened(root: Node) -> Node:
    for _, node in list(subschemas(root := copy.deepcopy(root))):
        if _date_format(node):
            del node["format"]
            node["maxLength"] = MAX_DATE_LENGTH
        elif _is_printed_number(node):
            node["type"] = ["string", "null"] if "null" in types_of(node) else "string"
            node["pattern"] = NUMBER_PATTERN
            for keyword in (*_BOUNDS, "multipleOf", "format"):
                node.pop(keyword, None)
        elif _can_be_cut(node):
            node["maxLength"] += LENGTH_SLACK
    return root


def is_printed(node: Node) -> bool:
    """Whether it is a date, a time or a number that the model copies."""
    return bool(_date_format(node)) or _is_printed_number(node)


@dataclass
class Converter:
    """Turns answers to the loosened schema into values of the user's. What it cannot convert becomes null."""

    root: Node
    conventions: Conventions
    notes: list[str] = field(default_factory=list)

    def convert(self, value: Any, nodes: list[Any], path: str) -> Any:
        options = [option for node in nodes for option in alternatives(node, self.root)]
        if isinstance(value, dict):
            fitting = [option for option in options if has_tags_of(value, option)]
            return {
                name: self.convert(item, [*property_schemas(fitting, name)], f"{path}.{name}".lstrip("."))
                for name, item in value.items()
            }
        if isinstance(value, list):
            return [
                self.convert(item, [*item_schemas(options, index)], f"{path}[{index + 1}]")
                for index, item in enumerate(value)
            ]
        return self._text(value, options, path or "answer") if isinstance(value, str) else value

    def _text(self, text: str, options: list[Node], path: str) -> Any:
        if any(text in option.get("enum", [option.get("const")]) for option in options):
            return text
        problem = None
        for option in options:
            try:
                if name := _date_format(option):
                    return getattr(self.conventions, name.replace("-", "_"))(text)
                if _is_number(option):
                    return _within_bounds(
                        self.conventions.number(text, "number" not in types_of(option)), option
                    )
            except Unclear as error:
                problem = error
        texts = [each for each in options if "string" in types_of(each) and not _date_format(each)]
        if problem and not any(not each.keys() & {"pattern", "enum", "const"} for each in texts):
            self.notes.append(f"{path}: {json.dumps(text.strip(), ensure_ascii=False)} {problem}")
            return None
        limits = [each["maxLength"] if _can_be_cut(each) else len(text) for each in texts or options]
        if len(text := text.strip()) > (limit := max(limits, default=len(text))):
            self.notes.append(f"{path}: cut to {limit} characters (maxLength)")
            return _shortened(text, limit)
        return text


def _is_free(node: Node) -> bool:
    return not node.keys() & {"enum", "const", "pattern"}


def _date_format(node: Node) -> str:
    return node["format"] if node.get("format") in _DATE_FORMATS and _is_free(node) else ""


def _is_number(node: Node) -> bool:
    kinds = [kind for kind in types_of(node) if kind != "null"]
    return bool(kinds) and all(kind in ("integer", "number") for kind in kinds) and _is_free(node)


def _is_printed_number(node: Node) -> bool:
    largest = _LARGEST_FORCED["number" if "number" in types_of(node) else "integer"]
    bound = node.get("maximum", node.get("exclusiveMaximum"))
    return _is_number(node) and not (isinstance(bound, int | float) and bound <= largest)


def _can_be_cut(node: Node) -> bool:
    """Text that must have a pattern or one length would not survive it."""
    limit = node.get("maxLength")
    is_text = _is_free(node) and "format" not in node
    return is_text and isinstance(limit, int) and limit > node.get("minLength", 1)


def _within_bounds(number: float, node: Node) -> float:
    for keyword, holds in _BOUNDS.items():
        if isinstance(bound := node.get(keyword), int | float) and not holds(number, bound):
            raise Unclear(f"breaks the {keyword} of {bound}")
    if (step := node.get("multipleOf")) and Fraction(str(number)) % Fraction(str(step)):
        raise Unclear(f"is no multiple of {step}")
    return number


def _shortened(text: str, limit: int) -> str:
    """Whole words, where the first one fits."""
    start = text[: limit - len(CUT_MARK) + 1]
    return (start.rpartition(" ")[0].rstrip() or start[:-1]) + CUT_MARK
