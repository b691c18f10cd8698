"""Which of a schema's parts a value may follow."""

import re
from collections.abc import Iterator
from typing import Any

from intarsia.schemas.nodes import Node, resolve

MAX_ALTERNATIVES = 4096


def alternatives(node: Any, root: Node) -> list[Node]:
    """What a value may be, each with its `$ref`s and `allOf`s merged into it."""
    found: list[Node] = []
    pending: list[Any] = [node]
    for _ in range(MAX_ALTERNATIVES):  # references can form a circle
        if not pending:
            break
        own = dict(node) if isinstance(node := pending.pop(), dict) else {}
        if own.pop("nullable", False) is True:
            pending += [{"type": "null"}, own]
        elif (target := resolve(own, root)) is not own:
            del own["$ref"]
            pending.append(_merged(target, own))
        elif parts := own.pop("allOf", None):
            pending.append(_merged(parts[0], own | {"allOf": parts[1:]}))
        elif branches := own.pop("anyOf", None) or own.pop("oneOf", None):
            pending += (_merged(branch, own) for branch in reversed(branches))
        else:
            found.append(own)
    return found


def _merged(first: Any, second: Node) -> Node:
    first = first if isinstance(first, dict) else {}
    merged: Node = first | second
    if "properties" in first and "properties" in second:
        merged["properties"] = first["properties"] | second["properties"]
    if "allOf" in first and "allOf" in second:
        merged["allOf"] = first["allOf"] + second["allOf"]
    return merged


def has_tags_of(value: dict[str, Any], option: Node) -> bool:
    """Tells the objects of a union apart by their fixed values."""
    fixed = ((name, node) for name, node in option.get("properties", {}).items() if isinstance(node, dict))
    return all(value.get(name, node["const"]) == node["const"] for name, node in fixed if "const" in node)


def property_schemas(options: list[Node], name: str) -> Iterator[Any]:
    for option in options:
        if name in option.get("properties", ()):
            yield option["properties"][name]
        else:
            yield from (
                node for key, node in option.get("patternProperties", {}).items() if re.search(key, name)
            )
            yield from filter(None, [option.get("additionalProperties")])


def item_schemas(options: list[Node], index: int) -> Iterator[Any]:
    for option in options:
        items = option.get("items")
        first, rest = (items, option.get("additionalItems")) if isinstance(items, list) else ([], items)
        yield from filter(None, (option.get("prefixItems", first)[index : index + 1] or [rest]))
