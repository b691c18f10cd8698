"""Arguments written as <parameter=KEY> elements: a string stands as it is, and any other value as JSON."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from intarsia.schemas.lark import Rules
from intarsia.schemas.nodes import Node
from intarsia.schemas.splitting import fixed_values, plain_branches
from intarsia.schemas.strings import is_string, text_rules

PARAMETER, AFTER_KEY, END_PARAMETER = "<parameter=", ">\n", "\n</parameter>\n"
KEY = r'[^<>\n"\\]+'

# Templates write Python's words, so the model has learnt them.
_WORDS = {"True": True, "False": False, "None": None, "true": True, "false": False, "null": None}
_VALUES_OF_TYPE: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


@dataclass(frozen=True)
class Parameter:
    branches: list[Node]  # the `plain_branches` of its schema
    root: Node
    is_required: bool = False

    @cached_property
    def strings(self) -> list[Node]:
        return [*filter(is_string, self.branches)]

    @property
    def is_text(self) -> bool:
        return len(self.strings) == len(self.branches)

    @cached_property
    def is_free(self) -> bool:
        """Whether any text is a value."""
        return {} in self.branches or not all(map(text_rules, self.strings))

    @cached_property
    def words(self) -> dict[str, Any]:
        """The bare words that stand for a value."""
        words: dict[str, Any] = {}
        for branch in self.branches:
            values = _values(branch) if branch else [True, False, None]
            words |= {word: value for word, value in _WORDS.items() if any(v is value for v in values)}
            words |= {value: value for value in values if isinstance(value, str)}
        return words

    @cached_property
    def others(self) -> list[Node]:
        """The branches, or the rest of them, that are written as JSON."""
        others = []
        for branch in self.branches:
            if not (values := _values(branch)):
                others += [] if is_string(branch) else [branch]
            elif rest := [value for value in values if not isinstance(value, str | bool | None)]:
                others.append({"enum": rest})
        return others

    def as_json(self, written: str) -> str:
        if written in self.words:
            return json.dumps(self.words[written], ensure_ascii=False)
        if not (self.strings or self.is_free) or self._is_other_json(written):
            return written.strip()  # as it is, so that a number keeps its digits
        return json.dumps(written, ensure_ascii=False)

    def _is_other_json(self, written: str) -> bool:
        """Where text would do, JSON that fits another alternative is taken for that one."""
        try:
            value = json.loads(written)
            # An escape can spell half of a character, and a number can overflow.
            spelt = json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
        except (ValueError, RecursionError):
            return False
        if {} in self.branches:
            return True
        if isinstance(value, str) or not self.others or self._matcher.is_error():
            return False
        matcher = self._matcher.deep_copy()
        return matcher.consume_tokens(list(spelt)) and matcher.is_accepting()

    @cached_property
    def _matcher(self) -> LLMatcher:
        rules = Rules(self.root, "other", options={"lenient": True})
        try:
            source = f"start: {' | '.join(map(rules.branch, self.others))}\n{rules.text}"
        except (ValueError, TypeError, AttributeError, OverflowError, RecursionError):
            source = ""  # the grammar had no need of these branches, so nothing has checked them
        return LLMatcher(LLTokenizer("byte"), source, log_level=0)


ANY_PARAMETER = Parameter([{}], {})


def _values(branch: Node) -> list[Any]:
    """Empty unless it has only a few."""
    if (values := fixed_values(branch)) is not None:
        return values
    if branch.get("type") == "string" and "enum" in branch:  # with a length or a format, which they have
        return [value for value in branch["enum"] if isinstance(value, str)]
    if branch.keys() == {"type"}:
        return _VALUES_OF_TYPE.get(branch["type"], [])
    return []


def parameters_of(root: Node) -> dict[str, Parameter] | None:
    """None where the schema leaves the keys open. Raises ValueError if elements cannot follow it."""
    schema, *others = plain_branches(root, root) or [{"not": {}}]
    beyond = schema.keys() & {"$ref", "allOf", "not", "patternProperties"} or (others and {"anyOf"})
    if beyond:
        raise ValueError(f"this model's format cannot follow `{min(beyond)}` at the top of the schema")
    if "properties" not in schema:
        return None
    if odd := [key for key in schema["properties"] if not re.fullmatch(KEY, key)]:
        raise ValueError(f"this model's format cannot write the key {odd[0][:40]!r}")
    required = set(schema.get("required", ()))
    parameters = {
        key: Parameter(plain_branches(part, root), root, key in required)
        for key, part in schema["properties"].items()
        if part is not False
    }
    if empty := [key for key, parameter in parameters.items() if not parameter.branches]:
        raise ValueError(f"it allows no value for {empty[0][:40]!r}")
    return parameters
