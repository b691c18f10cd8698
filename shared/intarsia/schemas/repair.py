"""JSON Schemas as Pydantic, Zod and OpenAPI write them, put in the terms that llguidance enforces.

A repair keeps the schema's meaning where it can. Where it allows more than the schema does, the keyword is
listed as unenforced. What no repair covers is left as it is, for llguidance to refuse.
"""

import copy
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from intarsia.errors import InvalidRequest
from intarsia.schemas.lark import fault_in, json_rules, members_of
from intarsia.schemas.nodes import Node, resolve, rules_of, subschemas
from intarsia.schemas.numbers import for_llguidance
from intarsia.schemas.patterns import enforceable_patterns
from intarsia.schemas.shape import check_fixed_text, check_size, check_width
from intarsia.schemas.strings import FORMATS

# Any string will do for these.
_FREE_FORMATS = {"password", "binary", "path", "string", "text"}
_UUID_VERSION = re.compile(r"uuid([1-8])")

# Of the unenforced keywords that a job's log keeps.
_MAX_NAMED = 64
_MAX_PATH_LENGTH = 200


@dataclass(frozen=True)
class Repaired:
    schema: Node
    unenforced: list[str]  # paths of keywords, as `properties.tags.uniqueItems`


def enforceable_schema(text: str) -> tuple[str, list[str]]:
    """A request's schema as `repair` leaves it, and its unenforced keywords. Raises InvalidRequest."""
    try:
        if not isinstance(schema := json.loads(text), dict):
            raise ValueError("it is not a JSON object")
        repaired = repair(schema)
        text = json.dumps(repaired.schema, ensure_ascii=False)
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"the JSON schema cannot be enforced: {error}", "response_format") from None
    return text, [path[-_MAX_PATH_LENGTH:] for path in repaired.unenforced[:_MAX_NAMED]]


def repair(schema: Node) -> Repaired:
    """Raises ValueError for a schema that is malformed or too large."""
    try:
        repaired = _repair(schema)
        check_width(repaired.schema)
        check_fixed_text(repaired.schema)
    except (TypeError, AttributeError, OverflowError):
        raise ValueError("one of its keywords has a value of the wrong type") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return repaired


def _repair(schema: Node) -> Repaired:
    root = copy.deepcopy(schema)
    unenforced: list[str] = []
    sets: dict[str, Node] = {}
    nodes = list(subschemas(root))
    for path, node in nodes:
        node.pop("$schema", None)
        _repair_tagged_union(node, root)
        loosened = [*_repair_format(node), *_repair_pattern(node), *_repair_keys(node, root)]
        if node.pop("uniqueItems", False) and node.get("maxItems") not in (0, 1):
            sets[path + "uniqueItems"] = node
        unenforced += (path + keyword for keyword in loosened)
    check_size(root)
    if any("oneOf" in node for _, node in nodes) and _may_overlap(root):
        # llguidance takes `oneOf` only where it can show that no value fits two alternatives.
        for path, node in nodes:
            if "oneOf" in node:
                _require(node, {"anyOf": node.pop("oneOf")})
                unenforced.append(path + "oneOf")
    counted = [path for path, node in sets.items() if _has_few_members(node, root)]
    for path in counted:
        sets[path]["uniqueItems"] = True
    for _, node in nodes:
        _repair_never(node)
        _repair_nullable(node)
    if counted and fault_of(json.dumps(root)):  # one lies in a part that only llguidance can compile
        counted = []
        for _, node in subschemas(root):
            node.pop("uniqueItems", None)
    return Repaired(root, [*unenforced, *sorted(sets.keys() - set(counted))])


def _has_few_members(array: Node, root: Node) -> bool:
    try:
        return bool(members_of(array, root))
    except ValueError:  # a fault that is reported, or passed over, when the schema is compiled
        return False


def _repair_format(node: Node) -> Iterator[str]:
    name = node.get("format")
    if not isinstance(name, str) or name in FORMATS:
        return
    del node["format"]
    if version := _UUID_VERSION.fullmatch(name):
        digit = "[0-9a-f]"
        pattern = f"^{digit}{{8}}-{digit}{{4}}-{version[1]}{digit}{{3}}-[89ab]{digit}{{3}}-{digit}{{12}}$"
        _require(node, {"pattern": pattern})
    # Zod spells its own formats out as patterns, and a number's format, such as int32, is only a hint.
    elif not (name in _FREE_FORMATS or "pattern" in node or node.get("type") in ("integer", "number")):
        yield "format"


def _repair_pattern(node: Node) -> Iterator[str]:
    if isinstance(node.get("pattern"), str):
        patterns, is_exact = enforceable_patterns(node.pop("pattern"))
        for pattern in filter(None, patterns):
            _require(node, {"pattern": pattern})
        if not is_exact:
            yield "pattern"


def _repair_keys(node: Node, root: Node) -> Iterator[str]:
    """`propertyNames` is how a dictionary with typed keys is written."""
    rules = rules_of(resolve(node.pop("propertyNames", True), root))
    if rules.get("type") == "string":
        del rules["type"]
    if not rules:
        return
    values = node.get("additionalProperties", True)
    if node.keys() & {"properties", "patternProperties"}:
        yield "propertyNames"
    elif rules.keys() == {"enum"} or rules.keys() == {"const"}:
        keys = rules.get("enum", [rules.get("const")])
        spelt = (key if isinstance(key, str) else json.dumps(key) for key in keys)
        node |= {"properties": dict.fromkeys(spelt, values), "additionalProperties": False}
    elif isinstance(pattern := rules.get("pattern"), str) and enforceable_patterns(pattern)[0] == [pattern]:
        node |= {"patternProperties": {pattern: values}, "additionalProperties": False}
        if rules.keys() - {"pattern", "format"}:
            yield "propertyNames"
    else:
        yield "propertyNames"


def _repair_tagged_union(node: Node, root: Node) -> None:
    """Its tag tells the alternatives apart, so `anyOf` means the same once each must give the tag."""
    tag = node["discriminator"].get("propertyName") if isinstance(node.get("discriminator"), dict) else None
    if isinstance(tag, str) and isinstance(node.get("oneOf"), list):
        for branch in node["oneOf"]:
            if isinstance(target := resolve(branch, root), dict) and tag in target.get("properties", ()):
                target["required"] = list(dict.fromkeys([*target.get("required", ()), tag]))
        _require(node, {"anyOf": node.pop("oneOf")})


def _repair_never(node: Node) -> None:
    """Zod writes "no value" as `not: {}`."""
    if node.get("not") == {}:
        del node["not"]
        _require(node, {"allOf": [False]})


def _repair_nullable(node: Node) -> None:
    if node.get("nullable") is not True:
        return
    if isinstance(node.get("type"), str) and not node.keys() & {"enum", "const", "$ref", "allOf", "anyOf"}:
        node["type"] = list(dict.fromkeys([node["type"], "null"]))  # moves nothing that a `$ref` may name
    else:
        kept = {"nullable", "$defs", "definitions", "$id"}
        rules = {keyword: node.pop(keyword) for keyword in list(node) if keyword not in kept}
        node["anyOf"] = [rules, {"type": "null"}]


def _require(node: Node, rule: Node) -> None:
    """Adds a rule, whatever keywords the node has already."""
    if node.keys() & rule.keys():
        node["allOf"] = [*node.get("allOf", ()), rule]
    else:
        node |= rule


def _may_overlap(root: Node) -> bool:
    return "oneOf" in fault_in(f"start: %json {json.dumps(for_llguidance(root, False))}").partition("\n")[0]


def fault_of(schema: str) -> str:
    """Why a repaired schema cannot be enforced; empty if it can."""
    try:
        json_rules(json.loads(schema), "json", keeps_order=True)
    except ValueError as error:
        return str(error)
    return ""
