"""The grammar of one function's arguments, from as much of its schema as can be enforced."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from intarsia.errors import InvalidRequest
from intarsia.schemas.functions import closed, most_that_fits
from intarsia.schemas.lark import Rules, fault_in, json_rules, literal
from intarsia.schemas.repair import repair
from intarsia.schemas.strings import text_rules
from intarsia.v1.jobs_pb2 import Tool
from intarsia_worker.text.calls.bare_keys import QUOTE, BareKeyRules
from intarsia_worker.text.calls.formats import Notation
from intarsia_worker.text.calls.parameters import (
    AFTER_KEY,
    END_PARAMETER,
    KEY,
    PARAMETER,
    Parameter,
    parameters_of,
)


def shared_rules(written: Callable[[str], str] = literal) -> str:
    """Those that every function's expression may use. `written` spells a tag."""
    return f"free_value[lazy]: /(?s:.*)/ {literal(END_PARAMETER)}\nquote: {written(QUOTE)}"


@dataclass(frozen=True)
class Arguments:
    expression: str  # in llguidance's Lark syntax
    rules: str  # those that it uses, besides the shared ones
    is_loosened: bool = False
    parameters: dict[str, Parameter] = field(default_factory=dict)  # where they are written as elements


def arguments_of(tool: Tool, notation: Notation, index: int) -> Arguments:
    """`index` is the tool's place in the request."""
    param, prefix = f"tools[{index}].function.parameters", f"tool{index}"

    def attempt(schema: dict[str, Any], is_loosened: bool = True) -> Arguments:
        """Raises ValueError if llguidance cannot follow the schema."""
        options = {"lenient": is_loosened, "coerce_one_of": is_loosened}
        try:
            schema = closed(schema)
            if notation is Notation.JSON:
                return Arguments(*json_rules(schema, prefix, False, options), is_loosened)
            if notation is Notation.BARE_KEYS:
                bare = BareKeyRules(schema, prefix, options=options)
                expression, text, parameters = bare.arguments(), bare.text, None
            else:
                rules, parameters = Rules(schema, prefix, options=options), parameters_of(schema)
                expression, text = _elements(parameters, rules), rules.text
        except (TypeError, AttributeError, OverflowError, RecursionError):
            raise ValueError("it is not a valid schema") from None
        if fault := fault_in(f"start: {expression}\n{text}\n{shared_rules()}"):
            raise ValueError(fault.strip().partition("\n")[0])
        return Arguments(expression, text, is_loosened, parameters or {})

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


def _elements(parameters: dict[str, Parameter] | None, rules: Rules) -> str:
    if parameters is None:
        return f"({literal(PARAMETER)} /{KEY}/ {literal(AFTER_KEY)} free_value)*"
    elements: dict[bool, list[str]] = {True: [], False: []}
    for key, parameter in parameters.items():
        element = f"{literal(PARAMETER + key + AFTER_KEY)} {_value(parameter, rules)}"
        elements[parameter.is_required].append(element)
    return rules.in_any_order(elements[True], elements[False], gap="")


def _value(parameter: Parameter, rules: Rules) -> str:
    if parameter.is_free:
        return "free_value"
    end = literal(END_PARAMETER)
    choices = [literal(word + END_PARAMETER) for word in parameter.words]
    for branch in parameter.strings:
        # One terminal, which stops where the reader does: at the first closing tag.
        text = f"(({' & '.join(text_rules(branch))}) {end}) & ~(/(?s:.*)/ {end} /(?s:.+)/)"
        choices.append(rules.add(text, is_terminal=True))
    choices += (f"({rules.branch(branch)}) {end}" for branch in parameter.others)
    return rules.add(" | ".join(choices))
