"""Walking a JSON Schema, and finding before an answer starts whether it is too large for the parser."""

import json
from collections.abc import Iterator
from itertools import groupby
from typing import Any

Node = dict[str, Any]

# A width counts the ways in which an answer may go on from one place.
MAX_OPTIONAL_FIELDS = 500
MAX_WIDTH = 2500
# Each mask tokenizes all the text that the schema dictates next, while every stream waits.
MAX_FORCED_BYTES = 4096

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
_ITEMS = ("items", "prefixItems", "additionalItems", "additionalProperties")
_COMBINED = ("anyOf", "oneOf", "allOf")


def subschemas(node: Any, path: str = "") -> Iterator[tuple[str, Node]]:
    """The schema and each one within it. A field that is named like a keyword is not taken for one."""
    if isinstance(node, dict):
        yield path, node
        for step, child in _children(node, (*_BY_NAME, *_ITEMS, *_COMBINED)):
            yield from subschemas(child, f"{path}{step}.")


def resolve(node: Any, root: Node) -> Any:
    """What a `$ref` within the schema points to, or else the node itself."""
    reference = node.get("$ref") if isinstance(node, dict) else None
    if not (isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))):
        return node
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target if isinstance(target, dict) else node


def check_fixed_text(root: Node) -> None:
    """Raises ValueError."""
    for _, node in subschemas(root):
        for value in (node.get("const"), *node.get("enum", ()), *node.get("properties", ())):
            if len(json.dumps(value, ensure_ascii=False).encode()) > MAX_FORCED_BYTES:
                raise ValueError(f"it has a fixed value or a name of more than {MAX_FORCED_BYTES} bytes")


def check_width(root: Node) -> None:
    """Raises ValueError. Alternatives may begin alike, so their widths add up."""
    widths: dict[int, int] = {}

    def width(node: Any) -> int:
        if isinstance(node, dict) and id(node) not in widths:
            widths[id(node)] = 1  # for a schema that holds itself
            inner = [
                width(child) for _, child in _children(node, ("properties", "patternProperties", *_ITEMS))
            ]
            combined = sum(width(child) for _, child in _children(node, _COMBINED))
            widths[id(node)] = max(_optional_width(node), *inner, combined, width(resolve(node, root)))
        return widths.get(id(node), 1)

    if (found := width(root)) > MAX_WIDTH:
        raise ValueError(
            f"it is too large: at one place it leaves {found} alternatives and optional fields open, "
            f"and the limit is {MAX_WIDTH}"
        )


def _optional_width(node: Node) -> int:
    """Of the longest run of optional fields. After a required field, a run is half as wide."""
    listed = node.get("required")
    required, widest = set(listed) if isinstance(listed, list) else set(), 0
    for index, (is_required, run) in enumerate(groupby(node.get("properties") or (), required.__contains__)):
        count, share = 0 if is_required else len(list(run)), 2 if index else 1
        if count > MAX_OPTIONAL_FIELDS * share:
            raise ValueError(
                f"it is too large: an object has {count} optional fields in a row, and the limit is "
                f"{MAX_OPTIONAL_FIELDS * share}; make some required, or group them in nested objects"
            )
        widest = max(widest, count // share)
    return widest


def _children(node: Node, keywords: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    for keyword in keywords:
        value = node.get(keyword)
        if isinstance(value, list):
            yield from ((f"{keyword}[{index}]", child) for index, child in enumerate(value))
        elif isinstance(value, dict) and keyword in _BY_NAME:
            yield from ((f"{keyword}.{name}", child) for name, child in value.items())
        elif isinstance(value, dict):
            yield keyword, value
