"""Finding before an answer starts whether its JSON Schema is too large for the parser."""

import json
from itertools import groupby
from typing import Any

from intarsia.schemas.nodes import COMBINED, ITEMS, Node, children, resolve, subschemas

# A width counts the ways in which an answer may go on from one place.
MAX_OPTIONAL_FIELDS = 500
MAX_WIDTH = 2500
# Each mask tokenizes all the text that the schema dictates next, while every stream waits.
MAX_FORCED_BYTES = 4096
# Of a repaired schema, in which one part may stand in many places. A request's is at most 1 MiB.
MAX_SIZE = 2**21


def check_size(root: Node) -> None:
    """Raises ValueError. It measures each part once, and counts it wherever it stands."""
    sizes: dict[int, int] = {}

    def size(value: Any) -> int:
        if not isinstance(value, dict | list):
            return len(value) + 2 if isinstance(value, str) else 2
        if id(value) not in sizes:
            parts = [*value, *value.values()] if isinstance(value, dict) else value
            sizes[id(value)] = 2 + sum(map(size, parts))
        return sizes[id(value)]

    if size(root) > MAX_SIZE:
        raise ValueError(f"it is too large: with its keys spelt out, it has over {MAX_SIZE} characters")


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
            inner = [width(child) for _, child in children(node, ("properties", "patternProperties", *ITEMS))]
            combined = sum(width(child) for _, child in children(node, COMBINED))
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
