"""A schema as alternatives of one type each, with no change to what it allows."""

from typing import Any

from intarsia.schemas.nodes import Node, resolve, types_of
from intarsia.schemas.numbers import BOUNDS

MAX_STEPS = 20_000  # for one node: references can form a circle, and `allOf`s multiply

_KEYWORDS_OF_TYPE = {
    "object": {"properties", "required", "additionalProperties", "patternProperties", "propertyNames"}
    | {"minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies"}
    | {"unevaluatedProperties"},
    "array": {"items", "prefixItems", "additionalItems", "minItems", "maxItems", "uniqueItems"}
    | {"contains", "minContains", "maxContains", "unevaluatedItems"},
    "string": {"minLength", "maxLength", "pattern", "format"},
    "number": {*BOUNDS, "multipleOf"},
    "integer": {*BOUNDS, "multipleOf"},
    "boolean": set(),
    "null": set(),
}
_COMBINING = {"$ref", "allOf", "anyOf", "oneOf"}
_FOR_ANY_TYPE = {"const", "enum", "not", "if", "then", "else", "$dynamicRef", "$recursiveRef", *_COMBINING}
KEYWORDS = _FOR_ANY_TYPE.union({"type"}, *_KEYWORDS_OF_TYPE.values())

_TYPE_OF_VALUE = {dict: "object", list: "array", str: "string", bool: "boolean", type(None): "null"}
_CLOSING = {"additionalProperties", "patternProperties", "unevaluatedProperties", "prefixItems"}


def plain_branches(node: Any, root: Node) -> list[Node]:
    """Each holds only keywords that bind it, so `{}` is any value. Raises ValueError if there are too many.

    Rules that cannot be merged stay in an `allOf`. A repaired schema's `oneOf` means the same as `anyOf`.
    """
    found: list[Node] = []
    pending: list[tuple[Node, list[Any]]] = [({}, [node])]  # merged rules, and the parts still to add
    steps = 0
    while pending:
        merged, parts = pending.pop()
        if (steps := steps + 1 + len(parts) // 16) > MAX_STEPS:
            raise ValueError("it has too many alternatives, or refers only to itself")
        if not parts:
            found += _by_type(merged)
            continue
        part, *rest = parts
        if part is False:
            continue
        own = {} if part is True else {name: value for name, value in part.items() if name in KEYWORDS}
        if (target := resolve(own, root)) is not own:
            del own["$ref"]
            rest.insert(0, target)
        rest = [*own.pop("allOf", ()), *rest]
        if (choice := "anyOf" if "anyOf" in own else "oneOf") in own:
            pending += ((merged, [branch, own, *rest]) for branch in reversed(own.pop(choice)))
        elif (both := _merged(merged, own)) is not None:
            pending.append((both, rest))
    return found


def fixed_values(branch: Node) -> list[Any] | None:
    """Those of its `const` or `enum` that fit its type and bounds. None if it has none, or other rules."""
    if branch.keys() - {"type", "const", "enum", *BOUNDS} or not branch.keys() & {"const", "enum"}:
        return None

    def fits(value: Any) -> bool:
        kind = _TYPE_OF_VALUE.get(type(value)) or ("number" if value % 1 else "integer")
        if branch.get("type", kind) not in (kind, kind.replace("integer", "number")):
            return False
        return kind not in ("integer", "number") or (
            branch.get("minimum", value) <= value <= branch.get("maximum", value)
            and ("exclusiveMinimum" not in branch or value > branch["exclusiveMinimum"])
            and ("exclusiveMaximum" not in branch or value < branch["exclusiveMaximum"])
        )

    values = branch["enum"] if "enum" in branch else [branch["const"]]
    return [value for value in values if value == branch.get("const", value) and fits(value)]


def _merged(first: Node, second: Node) -> Node | None:
    """None if no value fits both."""
    merged = first | second
    if "type" in first and "type" in second:
        one, other = (
            {*kinds, *["integer"] * ("number" in kinds)} for kinds in map(types_of, (first, second))
        )
        merged["type"] = [kind for kind in _KEYWORDS_OF_TYPE if kind in one & other]
        if not merged["type"]:
            return None
    clashes = {name for name in first.keys() & second.keys() if first[name] != second[name]} - {"type"}
    if "required" in clashes:
        merged["required"] = [*first["required"], *second["required"]]
    if "properties" in clashes and not first["properties"].keys() & second["properties"].keys():
        merged["properties"] = first["properties"] | second["properties"]
        clashes.remove("properties")
    # What one says of keys or items that it does not list also binds those that the other lists.
    shapes = _CLOSING | {"properties", "items"}
    is_entangled = merged.keys() & _CLOSING and first.keys() & shapes and second.keys() & shapes
    if is_entangled or clashes - {"required"}:
        return {"allOf": [first, second]} | ({"type": merged["type"]} if "type" in merged else {})
    return merged


def _by_type(node: Node) -> list[Node]:
    if "type" not in node and not node.keys() - _FOR_ANY_TYPE:
        return [node]
    kinds = types_of(node) if "type" in node else list(_KEYWORDS_OF_TYPE)
    branches = []
    for kind in dict.fromkeys(kinds):
        if kind not in _KEYWORDS_OF_TYPE:
            raise ValueError(f"it has the unknown type {str(kind)[:40]!r}")
        if kind != "integer" or "number" not in kinds:
            kept = _FOR_ANY_TYPE | _KEYWORDS_OF_TYPE[kind]
            branches.append({"type": kind} | {name: node[name] for name in node if name in kept})
    return [branch for branch in branches if fixed_values(branch) != []]
