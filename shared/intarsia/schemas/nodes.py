"""Walking a JSON Schema, and following its references."""

import json
from collections.abc import Iterator
from typing import Any

Node = dict[str, Any]

_BY_NAME = ("properties", "patternProperties", "$defs", "definitions")
ITEMS = ("items", "prefixItems", "additionalItems", "additionalProperties")
COMBINED = ("anyOf", "oneOf", "allOf")
OPENERS = {
    *COMBINED,
    "$ref",
    "patternProperties",
    "additionalProperties",
}  # may allow keys that are not listed

_NOTES = {"title", "description", "default", "examples", "deprecated", "$comment"}
_NOTES |= {"example", "readOnly", "writeOnly", "nullable"}  # OpenAPI's; the repair spells out `nullable`


def looks_like_schema(value: Node) -> bool:
    return bool(value.keys() & {"type", "properties", "items", "enum", "const", "$ref", *COMBINED})


def types_of(node: Node) -> list[Any]:
    kind = node.get("type", [])
    return kind if isinstance(kind, list) else [kind]


def rules_of(schema: Any) -> Node:
    """Its keywords, without those that only describe it."""
    if not isinstance(schema, dict):
        return {} if schema else {"not": {}}
    return {name: value for name, value in schema.items() if name not in _NOTES and not name.startswith("x-")}


def subschemas(node: Any, path: str = "") -> Iterator[tuple[str, Node]]:
    """The schema and each one within it. A field that is named like a keyword is not taken for one."""
    if isinstance(node, dict):
        yield path, node
        for step, child in children(node, (*_BY_NAME, *ITEMS, *COMBINED)):
            yield from subschemas(child, f"{path}{step}.")


def children(node: Node, keywords: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    for keyword in keywords:
        value = node.get(keyword)
        if isinstance(value, list):
            yield from ((f"{keyword}[{index}]", child) for index, child in enumerate(value))
        elif isinstance(value, dict) and keyword in _BY_NAME:
            yield from ((f"{keyword}.{name}", child) for name, child in value.items())
        elif isinstance(value, dict):
            yield keyword, value


def resolve(node: Any, root: Node) -> Any:
    """What a `$ref` within the schema points to, or else the node itself. Nothing is ever fetched."""
    if not (isinstance(node, dict) and _is_pointer(node.get("$ref"))):
        return node
    from referencing import Registry, Resource, exceptions  # it would add to every process's start

    try:
        target = Resource.opaque(root).pointer(node["$ref"][1:], Registry[Node]().resolver()).contents
    except (exceptions.Unresolvable, TypeError, ValueError):  # the last two: a step into a number or a list
        return node
    return target if isinstance(target, dict) else node


def standing_alone(part: Node, root: Node) -> Node:
    """A schema made of parts of `root`. If it has references, it gets a copy of `root` to point into."""
    if '"$ref"' not in json.dumps(part):
        return part

    def moved(node: Node) -> Node:
        return node | {"$ref": "#/$defs/whole" + node["$ref"][1:]} if _is_pointer(node.get("$ref")) else node

    whole = {keyword: value for keyword, value in root.items() if keyword != "$id"}
    return dict(json.loads(json.dumps(part | {"$defs": {"whole": whole}}), object_hook=moved))


def _is_pointer(reference: Any) -> bool:
    return isinstance(reference, str) and (reference == "#" or reference.startswith("#/"))
