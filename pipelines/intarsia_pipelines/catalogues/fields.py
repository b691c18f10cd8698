"""A schema as questions, one for each field."""

import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from intarsia.errors import InvalidRequest
from intarsia.schemas.nodes import Node, standing_alone, types_of
from intarsia.schemas.options import alternatives
from intarsia_pipelines.catalogues.values import is_printed, loosened
from intarsia_pipelines.runs.rows import cell_text

log = logging.getLogger(__name__)

MAX_FIELDS = 128
MAX_DEPTH = 4  # a deeper object is one question
MAX_SCORED_VALUES = 64  # each takes a job for each row
MAX_SCORED_LENGTH = 200

_WORDS_FOR_NULL = ("None", "Unknown", "Null")


@dataclass(frozen=True)
class Field:
    path: tuple[str, ...]
    question: str
    choices: dict[str, Any]  # each value by the model's word for it; empty if the model writes the value
    schema: str  # otherwise: of an object that holds this field
    opening: str  # what the answer has after the field's name, before the model goes on
    is_printed: bool  # a date or a number, which a model makes up if the image has none
    is_nullable: bool

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def is_yes_or_no(self) -> bool:
        return _is_yes_or_no(self.choices)


def fields_of(root: Node) -> list[Field]:
    if not (properties := _properties(alternatives(root, root))):
        raise InvalidRequest("--per-field needs a schema of one object, with `properties`")
    fields: list[Field] = []
    for field in _fields(properties, (), root):
        if len(fields) == MAX_FIELDS:
            raise InvalidRequest(
                f"the schema has more than {MAX_FIELDS} fields, which is --per-field's limit"
            )
        fields.append(field)
    return fields


def _properties(options: list[Node]) -> dict[str, Any]:
    return (
        options[0].get("properties", {}) if len(options) == 1 and "null" not in types_of(options[0]) else {}
    )


def _fields(properties: dict[str, Any], parent: tuple[str, ...], root: Node) -> Iterator[Field]:
    for name, node in properties.items():
        path, options = (*parent, name), alternatives(node, root)
        if len(path) < MAX_DEPTH and (inner := _properties(options)):
            yield from _fields(inner, path, root)
        elif node is not False:
            choices = _choices(options, ".".join(path))
            descriptions = (each.get("description") for each in (node, *options) if isinstance(each, dict))
            question = _question(path, str(next(filter(None, descriptions), "")), choices)
            # Left to open a string itself, a model that expects a number starts it with stray marks.
            opening = ' "' if all(types_of(loosened(option)) == ["string"] for option in options) else ""
            schema = "" if choices else _schema_around(name, node, root)
            is_nullable = any("null" in types_of(option) for option in options)
            yield Field(path, question, choices, schema, opening, any(map(is_printed, options)), is_nullable)


def _choices(options: list[Node], name: str) -> dict[str, Any]:
    values: list[Any] = []
    for option in options:
        if "enum" in option or "const" in option:
            values += option.get("enum", [option.get("const")])
        elif (kinds := types_of(option)) and set(kinds) <= {"boolean", "null"}:
            values += [True, False] * ("boolean" in kinds) + [None] * ("null" in kinds)
        else:
            return {}
    values = list({json.dumps(value): value for value in values}.values())
    words = [_word(value) for value in values]
    if len(set(words)) < len(words):  # they differ in case or type alone
        words = [json.dumps(value, ensure_ascii=False) for value in values]
    unused = (word for word in _WORDS_FOR_NULL["Yes" in words :] if word not in words)
    words = [
        next(unused, "null") if value is None else word for word, value in zip(words, values, strict=True)
    ]
    if len(words) > MAX_SCORED_VALUES or any(len(word) > MAX_SCORED_LENGTH for word in words):
        log.warning(
            "%s has over %d values or one of over %d characters, so it is written token by token, with no "
            "probability",
            *(name, MAX_SCORED_VALUES, MAX_SCORED_LENGTH),
        )
        return {}
    return dict(zip(words, values, strict=True))


def _word(value: Any) -> str:
    """As an answer would begin with it."""
    if isinstance(value, bool):
        return "Yes" if value else "No"
    text = cell_text(value).replace("_", " ").strip() or json.dumps(value)
    text = text.lower() if "_" in cell_text(value) and text.isupper() else text
    return text[0].upper() + text[1:] if text.islower() and value is not None else text


def _is_yes_or_no(choices: dict[str, Any]) -> bool:
    return {"yes", "no"} <= set(map(str.lower, choices))


def _question(path: tuple[str, ...], description: str, choices: dict[str, Any]) -> str:
    name = " ".join(re.sub(r"(?<=[a-z])(?=[A-Z])|[_-]", " ", step) for step in path).lower()
    is_yes_or_no = _is_yes_or_no(choices)
    description = description.strip()
    if "?" in description:
        question = description
    elif is_yes_or_no:
        question = f"{name.capitalize()}? {description}".strip()
    else:
        question = f"What is the {name}? {description}".strip()
    if is_yes_or_no:
        return f"{question}\nAnswer yes or no."
    return f"{question}\nGive a very brief answer." if choices else question


def _schema_around(name: str, node: Any, root: Node) -> str:
    # A model expects more fields. Denied the token `",`, it would add a comma to the value instead.
    properties = {name: node, "" if name else "-": {"const": ""}}
    schema = {"type": "object", "properties": properties, "required": [name], "additionalProperties": False}
    return json.dumps(loosened(standing_alone(schema, root)), ensure_ascii=False)
