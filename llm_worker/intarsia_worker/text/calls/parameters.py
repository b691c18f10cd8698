"""Arguments written as <parameter=KEY> elements: a string stands as it is, and any other value as JSON."""

import json
import re
from dataclasses import dataclass
from typing import Any

from llguidance import LLMatcher, LLTokenizer

from intarsia.schemas.functions import parameter_schema
from intarsia.schemas.nodes import rules_of

PARAMETER, AFTER_KEY, END_PARAMETER = "<parameter=", ">\n", "\n</parameter>\n"
KEY = r'[^<>\n"\\]+'


@dataclass(frozen=True)
class Parameter:
    schema: dict[str, Any]  # stands alone: its references are resolved within it
    is_required: bool = False

    @property
    def is_text(self) -> bool:
        return self._branches == [{"type": "string"}]

    @property
    def is_free(self) -> bool:
        """Whether any text is a value. A string with a pattern or a length is not: it is quoted."""
        return {"type": "string"} in self._branches or {} in self._branches

    @property
    def words(self) -> dict[str, Any]:
        """The bare words that stand for a value. Templates write Python's, so the model has learnt them."""
        words: dict[str, Any] = {}
        for branch in self._branches:
            if values := [branch["const"]] if "const" in branch else branch.get("enum"):
                words |= {value: value for value in values if isinstance(value, str)}
            elif branch.get("type") == "boolean" or not branch:
                words |= {"True": True, "False": False, "true": True, "false": False}
            if branch.get("type") == "null" or not branch:
                words |= {"None": None, "null": None}
        return words

    @property
    def has_only_words(self) -> bool:
        def is_word(branch: dict[str, Any]) -> bool:
            values = [branch["const"]] if "const" in branch else branch.get("enum")
            if values:
                return all(isinstance(value, str) for value in values)
            return branch.get("type") in ("boolean", "null")

        return all(map(is_word, self._branches))

    def as_json(self, written: str) -> str:
        if written in (words := self.words):
            return json.dumps(words[written], ensure_ascii=False)
        if not self.is_free:
            return written
        try:
            value = json.loads(written) if self._may_be_json(written) else written
            text = json.dumps(value, ensure_ascii=False, allow_nan=False)
            text.encode()  # an escape can spell half of a character
        except (ValueError, RecursionError):
            return json.dumps(written, ensure_ascii=False)
        return text

    def _may_be_json(self, written: str) -> bool:
        """Where any text would do, JSON that fits another alternative is taken for that one."""
        if {} in self._branches:
            return True
        others = [branch for branch in self._branches if branch.get("type") != "string"]
        if not others or isinstance(json.loads(written), str):
            return False
        grammar = LLMatcher.grammar_from_json_schema({"anyOf": others})
        matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0)
        return matcher.consume_tokens(list(written.strip().encode())) and matcher.is_accepting()

    @property
    def _branches(self) -> list[dict[str, Any]]:
        """The schema's alternatives, without what only describes them."""
        rules = rules_of(self.schema)
        if rules.keys() == {"anyOf"}:
            return [rules_of(branch) for branch in rules["anyOf"]]
        if rules.keys() == {"type"} and isinstance(rules["type"], list):
            return [{"type": kind} for kind in rules["type"]]
        return [rules]


ANY_PARAMETER = Parameter({})


def parameters_of(schema: dict[str, Any]) -> dict[str, Parameter] | None:
    """None where the schema leaves the keys open. Raises ValueError if elements cannot follow it."""
    if beyond := schema.keys() & {"$ref", "allOf", "anyOf", "oneOf", "patternProperties"}:
        raise ValueError(f"this model's format cannot follow `{min(beyond)}` at the top of the schema")
    if "properties" not in schema:
        return None
    if odd := [key for key in schema["properties"] if not re.fullmatch(KEY, key)]:
        raise ValueError(f"this model's format cannot write the key {odd[0][:40]!r}")
    return {
        key: Parameter(parameter_schema(part, schema), key in schema.get("required", ()))
        for key, part in schema["properties"].items()
        if part is not False
    }
