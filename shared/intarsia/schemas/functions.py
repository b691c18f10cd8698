"""The schema of a function's parameters, which callers write less carefully than an answer's."""

from collections.abc import Callable, Iterator
from typing import Any

from intarsia.schemas.nodes import COMBINED, OPENERS, Node

MAX_LOOSENED_PROPERTIES = 64  # each is compiled on its own, to find those at fault

_PYTHON_TYPES = {
    "str": "string",
    "int": "integer",
    "float": "number",
    "bool": "boolean",
    "list": "array",
    "dict": "object",
}


def from_ollama(schema: Any) -> Any:
    """Go's client writes unset keywords as null or "". Python's writes a union as "integer, string"."""
    if not isinstance(schema, dict):
        return schema
    repaired = {name: value for name, value in schema.items() if value is not None or name == "const"}
    if isinstance(kind := repaired.get("type"), str):
        if "," in kind:
            repaired["type"] = [name.strip() for name in kind.split(",")]
        elif not kind:
            del repaired["type"]
    if isinstance(properties := repaired.get("properties"), dict):
        repaired["properties"] = {name: from_ollama(value) for name, value in properties.items()}
    if "items" in repaired:
        repaired["items"] = from_ollama(repaired["items"])
    if isinstance(definitions := repaired.get("$defs"), dict):
        repaired["$defs"] = {name: from_ollama(value) for name, value in definitions.items()}
    for keyword in COMBINED:
        if isinstance(parts := repaired.get(keyword), list):
            repaired[keyword] = [*map(from_ollama, parts)]
    return repaired


def closed(schema: Node) -> Node:
    """Of an object with no keys but those that it lists, since a function takes no others."""
    schema = schema | {"type": "object"}
    if "properties" not in schema:
        return schema
    unlisted: Node = {key: {} for key in schema.get("required", ()) if key not in schema["properties"]}
    closing = {} if schema.keys() & OPENERS else {"additionalProperties": False}
    return schema | {"properties": schema["properties"] | unlisted} | closing


def most_that_fits(schema: Node, fits: Callable[[Node], bool]) -> Node:
    """The schema, or else one in which the properties at fault are plainer."""
    if fits(schema):
        return schema
    properties, required = schema.get("properties"), schema.get("required")
    if not isinstance(properties, dict) or len(properties) > MAX_LOOSENED_PROPERTIES:
        return {}
    shared: Node = {name: schema[name] for name in ("$defs", "definitions") if name in schema}
    kept: Node = {
        key: next(
            (p for p in _plainer(part) if fits({**shared, "properties": {key: p}, "required": [key]})), {}
        )
        for key, part in properties.items()
    }
    required = [key for key in required if isinstance(key, str)] if isinstance(required, list) else []
    loosened = {**shared, "properties": kept, "required": required}
    return loosened if fits(loosened) else {}


def _plainer(part: Any) -> Iterator[Any]:
    """A property's schema, and then its type alone."""
    yield part
    kind = part.get("type") if isinstance(part, dict) else part
    if isinstance(kind, str):
        kind = _PYTHON_TYPES.get(kind.lower(), kind.lower())
        if isinstance(part, dict):
            yield {name: value for name, value in part.items() if name != "required"} | {"type": kind}
        yield {"type": kind}
