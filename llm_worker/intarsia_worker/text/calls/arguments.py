"""The grammar of one function's arguments, from as much of its schema as can be enforced."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from llguidance import LLMatcher

from intarsia.errors import InvalidRequest
from intarsia.schemas.functions import closed, most_that_fits
from intarsia.schemas.repair import repair
from intarsia.v1.jobs_pb2 import Tool
from intarsia_worker.text.calls.parameters import (
    AFTER_KEY,
    END_PARAMETER,
    KEY,
    PARAMETER,
    Parameter,
    parameters_of,
)
from intarsia_worker.text.grammar import json_schema_in_lark
from intarsia_worker.text.tags import literal

# Rules that every function's expression may use.
SHARED_RULES = f"free_value[lazy]: /(?s:.*)/ {literal(END_PARAMETER)}"


@dataclass(frozen=True)
class Arguments:
    expression: str  # in llguidance's Lark syntax
    is_loosened: bool = False
    parameters: dict[str, Parameter] = field(default_factory=dict)  # where they are written as elements


def arguments_of(tool: Tool, has_parameter_tags: bool, param: str) -> Arguments:
    def attempt(schema: dict[str, Any], is_loosened: bool = True) -> Arguments:
        """Raises ValueError if llguidance cannot follow the schema."""
        options = {"lenient": is_loosened, "coerce_one_of": is_loosened}
        try:
            schema = closed(schema)
            parameters = parameters_of(schema) if has_parameter_tags else None
            expression = (
                _elements(parameters, options) if has_parameter_tags else json_schema_in_lark(schema, options)
            )
        except (TypeError, AttributeError, RecursionError):
            raise ValueError("it is not a valid schema") from None
        if fault := LLMatcher.validate_grammar(f"start: {expression}\n{SHARED_RULES}"):
            raise ValueError(fault.strip().partition("\n")[0])
        return Arguments(expression, is_loosened, parameters or {})

    def fits(schema: dict[str, Any]) -> bool:
        try:
            return bool(attempt(schema))
        except ValueError:
            return False

    schema = json.loads(tool.parameters.strip() or '{"properties": {}}')
    try:
        repaired = repair(schema)
        if repaired.unenforced and tool.is_strict:
            raise ValueError(f"it has `{repaired.unenforced[0][-200:]}`")
        schema = repaired.schema
        return replace(attempt(schema, is_loosened=False), is_loosened=bool(repaired.unenforced))
    except ValueError as error:
        if tool.is_strict:
            raise InvalidRequest(f"`{param}` is strict, and cannot be enforced: {error}", param) from None
    return attempt(most_that_fits(schema, fits))


def _elements(parameters: dict[str, Parameter] | None, options: dict[str, Any]) -> str:
    if parameters is None:
        return f"({literal(PARAMETER)} /{KEY}/ {literal(AFTER_KEY)} free_value)*"
    elements = (
        f"({literal(PARAMETER + key + AFTER_KEY)} ({_value(parameter, options)}))"
        + ("" if parameter.is_required else "?")
        for key, parameter in parameters.items()
    )
    return " ".join(elements) or '""'


def _value(parameter: Parameter, options: dict[str, Any]) -> str:
    if parameter.is_free:
        return "free_value"
    if parameter.has_only_words:
        return " | ".join(literal(word + END_PARAMETER) for word in parameter.words)
    return f"{json_schema_in_lark(parameter.schema, options)} {literal(END_PARAMETER)}"
