"""JSON Schemas as rules in llguidance's Lark syntax.

Its own compiler, `%json`, rounds big numbers and holds keys to the schema's order, so a model that writes a
later key first loses the earlier ones. These rules spell out such parts, and leave the others to it.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from llguidance import LLMatcher

from intarsia.schemas.nodes import Node, standing_alone, subschemas
from intarsia.schemas.numbers import (
    BOUNDS,
    for_llguidance,
    has_big_bound,
    integers_pattern,
    is_big,
    whole_bounds,
)
from intarsia.schemas.splitting import KEYWORDS, fixed_values, plain_branches

# Free whitespace would let a model pad for ever; these are the separators that models see most.
JSON_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
MAX_FREE_KEYS = 64  # of one object, since a rule's parameter has a bit for each
MAX_GRAMMAR_LENGTH = 2**22

_STRING = r'/"([^"\\\x00-\x1f\x7f]|\\["\\bfnrt]|\\u00[01][0-9a-fA-F])*"/'
_JSON_TOKEN = re.compile(r'"(?:[^"\\]|\\.)*"|[,:] |[^\s,:\[\]{}"]+|.')


def literal(text: str) -> str:
    """As plain letters."""
    return _dumps(text).replace("\x7f", "\\u007f")


def fault_in(source: str) -> str:
    """Why llguidance refuses a grammar; empty if it does not."""
    return re.sub(
        r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", LLMatcher.validate_grammar(source)
    )


class Rules:
    """Collects the rules for parts of one schema. Methods raise ValueError for what cannot be followed."""

    gap = '", "'  # between two items or members

    def __init__(
        self, root: Node, prefix: str, keeps_order: bool = False, options: Mapping[str, Any] | None = None
    ) -> None:
        """Rules' names start with `prefix`. `keeps_order` holds required keys to the schema's order.

        `options` are llguidance's.
        """
        self.root = root
        self._prefix, self._keeps_order, self._options = (
            prefix,
            keeps_order,
            JSON_LAYOUT | {**(options or {})},
        )
        self._lines: list[str] = []
        self._num_names = self._length = 0
        self._name_of_text: dict[str, str] = {}
        self._name_of_node: dict[int, tuple[str, Any]] = {}  # the node is held, so that its id stays its own
        self._name_of_branch: dict[tuple[Any, ...], tuple[str, Node]] = {}

    @property
    def text(self) -> str:
        return "\n".join(self._lines)

    def add(self, expression: str, is_terminal: bool = False) -> str:
        """The name of a rule for it."""
        if expression not in self._name_of_text:
            self._name_of_text[expression] = name = self._name().upper() if is_terminal else self._name()
            self._define(name, expression)
        return self._name_of_text[expression]

    def whole(self, node: Any) -> str:
        """JSON as llguidance's compiler has it."""
        schema = self.root if node is self.root else standing_alone({"allOf": [node]}, self.root)
        schema = for_llguidance(schema) | {"x-guidance": self._options}
        return self.add(f"%json {_dumps(schema)}")

    def value(self, node: Any) -> str:
        """JSON that follows the node."""
        if id(node) not in self._name_of_node:
            self._name_of_node[id(node)] = (name := self._name()), node  # first, since it may hold itself
            if self._is_plain(node):
                self._define(name, self.whole(node))
            elif branches := plain_branches(node, self.root):
                self._define(name, " | ".join(map(self.branch, branches)))
            else:
                raise ValueError("it has a part that allows no value")
        return self._name_of_node[id(node)][0]

    def branch(self, node: Node) -> str:
        """For one of `plain_branches`. References to one part give branches that share its values."""
        key = tuple((name, value if isinstance(value, str) else id(value)) for name, value in node.items())
        if key not in self._name_of_branch:
            self._name_of_branch[key] = (name := self._name()), node
            self._define(name, self._branch(node))
        return self._name_of_branch[key][0]

    def _branch(self, node: Node) -> str:
        kind, names = node.get("type"), node.keys() - {"type"}
        if is_big(values := fixed_values(node)):
            return " | ".join(map(_fixed, values or ()))
        if kind == "integer" and has_big_bound(node) and names <= BOUNDS:
            return self.add(f"/{integers_pattern(*whole_bounds(node))}/", is_terminal=True)
        if kind == "array" and "uniqueItems" in names:
            return self._set(node)
        if self.is_plain_array(node):
            return self._array(node)
        if self.is_plain_object(node):
            return f'"{{" {self._members(node)} "}}"'
        return self.whole(node)

    @staticmethod
    def is_plain_array(node: Node) -> bool:
        return node.get("type") == "array" and node.keys() <= {
            "type",
            "prefixItems",
            "items",
            "minItems",
            "maxItems",
        }

    @staticmethod
    def is_plain_object(node: Node) -> bool:
        return node.get("type") == "object" and node.keys() <= {
            "type",
            "properties",
            "required",
            "additionalProperties",
        }

    def in_any_order(
        self, required: Sequence[str], optional: Sequence[str], gap: str, other: str = ""
    ) -> str:
        """Each expression at most once, with `gap` between two. `other` may recur after the required ones."""
        count = len(members := [*required, *optional])
        if count > MAX_FREE_KEYS:
            return self._in_order(required, optional, gap, other)
        if not (count or other):
            return '""'
        some, rest = self._name(), self._name()
        if_done = f"%if is_ones([0:{len(required)}])" if required else ""
        choices = [f"{other} {rest}::_ {if_done}"] if other else []
        for bit, member in enumerate(members):
            condition = f"bit_clear({bit})"
            if self._keeps_order and 0 < bit < len(required):
                condition = f"and({condition}, bit_set({bit - 1}))"
            choices.append(f"{member} {rest}::set_bit({bit}) %if {condition}")
        if_more = "" if other else f"%if not(is_ones([0:{count}]))"
        self._define(f"{some}::_", " | ".join(choices))
        self._define(f"{rest}::_", f'"" {if_done} | {gap} {some}::_ {if_more}')
        return self.add(f"{some}::0x0" + ("" if required else ' | ""'))

    def _in_order(self, required: Sequence[str], optional: Sequence[str], gap: str, other: str) -> str:
        """Too many to keep count of: the required ones in their order, and the others around them."""
        if not (loose := " | ".join(filter(None, [*optional, other]))):
            return self.add(f" {gap} ".join(required))
        more = self.add(f"({gap} {self.add(loose)})*")
        if not required:
            return self.add(f"({self.add(loose)} {more})?")
        return self.add(f"({self.add(loose)} {gap})* " + f" {more} {gap} ".join(required) + f" {more}")

    def _key(self, key: str) -> str:
        return literal(_dumps(key))

    def _member(self, key: str, value: str) -> str:
        return f'{key} ": " {value}'

    @property
    def _any_key(self) -> str:
        return _STRING

    def _members(self, node: Node) -> str:
        others, required = node.get("additionalProperties", True), dict.fromkeys(node.get("required", ()))
        listed = node.get("properties", {})
        listed = listed | {key: others for key in required if key not in listed}
        keys = {key: self._key(key) for key in listed}
        members = {
            key: self._member(keys[key], self.value(part))
            for key, part in listed.items()
            if key in required or plain_branches(part, self.root)
        }
        other = ""
        if plain_branches(others, self.root):
            unlisted = self._any_key + (f" & ~({' | '.join(keys.values())})" if keys else "")
            other = self._member(self.add(unlisted, is_terminal=True), self.value(others))
        optional = [member for key, member in members.items() if key not in required]
        return self.in_any_order(
            [members[key] for key in listed if key in required], optional, self.gap, other
        )

    def _array(self, node: Node) -> str:
        least, most = node.get("minItems", 0), node.get("maxItems")
        items = [*map(self.value, node.get("prefixItems", ())[:most])]
        has_rest = (most is None or most > len(items)) and plain_branches(node.get("items", True), self.root)
        if least > len(items) and not has_rest:
            raise ValueError("it has an array that cannot be as long as it must")
        tail = ""
        if has_rest:
            item = self.value(node.get("items", True))
            items = items or [item]
            counts = f"{max(0, least - len(items))},{'' if most is None else most - len(items)}"
            tail = "" if most == len(items) else f"({self.gap} {item}){{{counts}}}"
        for index, item in reversed(list(enumerate(items))):
            gap = self.gap if index else ""
            tail = self.add(f"({gap} {item} {tail})" + "?" * (index >= least))
        return f'"[" {tail} "]"'

    def _set(self, node: Node) -> str:
        members, least = [*map(_fixed, members_of(node, self.root))], node.get("minItems", 0)
        if not 0 < (most := min(node.get("maxItems", MAX_FREE_KEYS), len(members))) >= least:
            raise ValueError("its `uniqueItems` cannot be followed")
        some, rest = self._name(), self._name()
        choices = (f"{each} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, each in enumerate(members))
        self._define(f"{some}::_", " | ".join(choices))
        self._define(
            f"{rest}::_", f'"" %if bit_count_ge(_, {least}) | ", " {some}::_ %if bit_count_lt(_, {most})'
        )
        return f'"[" {some}::0x0 "]"' + ("" if least else ' | "[" "]"')

    def _is_plain(self, node: Any) -> bool:
        """Whether `%json` is right for all of it. Only the root is searched, to keep the work linear."""
        if node is not self.root:
            return not isinstance(node, dict)
        return not any(self._needs(part) for _, part in subschemas(node))

    def _needs(self, node: Node) -> bool:
        if "$ref" in node and not str(node["$ref"]).startswith(("#/$defs/", "#/definitions/")):
            return True  # its target was not searched
        if "uniqueItems" in node:
            return True
        listed, required = node.get("properties", {}).keys(), set(node.get("required", ()))
        is_open = node.get("additionalProperties") is not False
        can_move = listed - required if self._keeps_order else listed
        is_fixed = not can_move or (len(listed) == 1 and not is_open)
        return not is_fixed or has_big_bound(node) or is_big([node.get("const"), node.get("enum")])

    def _name(self) -> str:
        self._num_names += 1
        return f"{self._prefix}_{self._num_names}"

    def _define(self, name: str, expression: str) -> None:
        self._length += len(expression)
        if self._length > MAX_GRAMMAR_LENGTH:
            raise ValueError(f"it is too large: its grammar has more than {MAX_GRAMMAR_LENGTH} characters")
        self._lines.append(f"{name}: {expression}")


def members_of(array: Node, root: Node) -> list[Any]:
    """The values that its items may have, if they are few enough to keep count of. Otherwise empty."""
    if array.keys() & KEYWORDS - {"type", "items", "minItems", "maxItems", "uniqueItems"}:
        return []
    members: dict[str, Any] = {}
    for branch in plain_branches(array.get("items", True), root):
        if (values := fixed_values(branch)) is None:
            return []
        members |= {_dumps(value): value for value in values}
    return [*members.values()] if len(members) <= MAX_FREE_KEYS else []


def json_rules(
    schema: Node, prefix: str, keeps_order: bool, options: Mapping[str, Any] | None = None
) -> tuple[str, str]:
    """An expression for a repaired schema's JSON, and the rules that it uses. Raises ValueError."""

    def attempts() -> Iterator[tuple[str, str]]:
        rules = Rules(schema, prefix, keeps_order, options)
        try:
            if "x-guidance" not in schema:  # which may ask for another layout
                yield rules.value(schema), rules.text
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            pass  # llguidance knows more ways to combine rules, and has better words for a fault
        own = schema.get("x-guidance")
        rules = Rules(
            schema, prefix, keeps_order, own if options is None and isinstance(own, dict) else options
        )
        yield rules.whole(schema), rules.text

    for expression, text in attempts():
        if not (fault := fault_in(f"start: {expression}\n{text}")):
            return expression, text
    raise ValueError(fault.strip().partition("\n")[0])


def _fixed(value: Any) -> str:
    return " ".join(map(literal, _JSON_TOKEN.findall(_dumps(value))))


def _dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
