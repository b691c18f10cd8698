"""Telling schemas whose cost follows their length from those whose cost cannot be foreseen."""

import json
from collections.abc import Sequence

from intarsia.schemas.nodes import Node, resolve
from intarsia.schemas.splitting import KEYWORDS

MAX_PLAIN_LENGTH = 2**16
MAX_PLAIN_REACH = 2**20  # references times length, since each may lead to all of its schema

# Each makes llguidance intersect rules or search a regular expression.
_INTRICATE = {"allOf", "oneOf", "pattern", "patternProperties", "propertyNames", "multipleOf", "x-guidance"}
_FORKS = {"$ref", "anyOf"}


def are_plain(schemas: Sequence[str]) -> bool:
    if sum(map(len, schemas)) > MAX_PLAIN_LENGTH:
        return False
    if sum(len(schema) * schema.count("$ref") for schema in schemas) > MAX_PLAIN_REACH:
        return False
    return all(map(_is_plain, schemas))


def _is_plain(schema: str) -> bool:
    """It looks at every object, since a reference may point anywhere."""
    nodes: list[Node] = []

    def noted(node: Node) -> Node:
        nodes.append(node)
        return node

    try:
        root = json.loads(schema, object_hook=noted)
    except (ValueError, RecursionError):
        return True  # it is refused at once
    if sum("$ref" in node for node in nodes) > schema.count("$ref"):  # spelt with escapes
        return False
    return not any(_is_intricate(node, root) for node in nodes)


def _is_intricate(node: Node, root: Node) -> bool:
    if node.keys() & _INTRICATE or (node.keys() & _FORKS and len(node.keys() & KEYWORDS) > 1):
        return True
    return "$ref" in node and bool(resolve(node, root).keys() & _FORKS)  # unions of unions multiply
