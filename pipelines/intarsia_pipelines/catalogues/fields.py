"""A schema as questions, one for each field."""

import json
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, cast

from intarsia.errors import InvalidRequest
from intarsia.jobs.scoring import ASK_BRIEFLY, ASK_YES_OR_NO, NO, YES, as_answer
from intarsia.schemas.nodes import Node, standing_alone, types_of
from intarsia.schemas.options import alternatives
from intarsia_pipelines.catalogues.values import is_printed, loosened
from intarsia_pipelines.runs.rows import cell_text

log = logging.getLogger(__name__)

MAX_FIELDS = 128
MAX_DEPTH = 4  # a deeper object is one question
MAX_SCORED_VALUES = 64
MAX_SCORED_LENGTH = 200

Kind = Literal["text", "number", "date", "time", "date-time"]

_TITLE_WORDS = 4
_FORMATS = {"email": r"^[^@\s]+@\S+$", "uri": r"^\w+:\S+$", "uuid": r"^[-0-9a-fA-F]{36}$"}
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
    kind: Kind | None  # of the spans of a page that could be its value
    node: Node  # its schema, if it has one besides null
    subject: str  # its description, without the words that make that a question
    is_column: bool
    columns: tuple["Field", ...]  # of a list that a table could fill; a list of numbers has itself

    @property
    def title(self) -> str:
        """What a label might call it."""
        name = _spoken(self.path[-1 if self.is_column else -2 :])
        is_short = "?" not in self.subject and 0 < len(self.subject.split()) <= _TITLE_WORDS
        title = self.subject[:MAX_SCORED_LENGTH] if is_short or len(name) < 3 else name
        return (title or name)[:MAX_SCORED_LENGTH].capitalize()

    @property
    def can_be_copied(self) -> bool:
        return bool(self.kind or self.columns)

    @property
    def has_objects(self) -> bool:
        """Whether it is a list of them."""
        return bool(self.columns) and self.columns[0].name != self.name

    @property
    def is_whole(self) -> bool:
        return "integer" in types_of(self.node) and "number" not in types_of(self.node)

    def admits(self, text: str) -> bool:
        """Whether a span's text could fit the schema."""
        if self.kind != "text":
            return not (self.is_whole and re.search(r"[.,](?!0+$)\d\d?$", text))
        patterns = (self.node.get("pattern", ""), _FORMATS.get(self.node.get("format", ""), ""))
        return len(text) >= self.node.get("minLength", 0) and all(re.search(p, text) for p in patterns)

    @property
    def name(self) -> str:
        return ".".join(self.path)

    @property
    def is_yes_or_no(self) -> bool:
        return _is_yes_or_no(self.choices)


def fields_of(root: Node) -> list[Field]:
    if not (properties := _properties(alternatives(root, root))):
        raise InvalidRequest("field by field needs a schema of one object, with `properties`")
    fields: list[Field] = []
    for field in _fields(properties, (), root):
        if len(fields) == MAX_FIELDS:
            raise InvalidRequest(f"the schema has more than {MAX_FIELDS} fields, which needs --one-answer")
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
            yield _field(path, node, root)


def _field(path: tuple[str, ...], node: Any, root: Node, is_column: bool = False) -> Field:
    options = alternatives(node, root)
    choices = _choices(options, ".".join(path))
    descriptions = (each.get("description") for each in (node, *options) if isinstance(each, dict))
    description = str(next(filter(None, descriptions), "")).strip()
    # Left to open a string itself, a model that expects a number starts it with stray marks.
    opening = ' "' if all(types_of(loosened(option)) == ["string"] for option in options) else ""
    given = [option for option in options if types_of(option) != ["null"]]
    only = given[0] if len(given) == 1 else {}
    return Field(
        path,
        _question(path, description, choices),
        choices,
        "" if choices else _schema_around(path[-1], node, root),
        opening,
        any(map(is_printed, options)),
        any("null" in types_of(option) for option in options),
        None if choices else _kind(given, is_column),
        only,
        re.sub(r"(?i)^(?:what|who|which) (?:is|are|was) (?:the )?(.*)\?$|^the ", r"\1", description).rstrip(
            "."
        ),
        is_column,
        () if is_column else _columns(path, only, description, root),
    )


def _kind(options: list[Node], is_column: bool) -> Kind | None:
    """A small number, as a rating is, is copied only in a table."""
    kinds = {kind for option in options for kind in types_of(option)} - {"null"}
    if kinds and kinds <= {"integer", "number"}:
        return "number" if is_column or all(map(is_printed, options)) else None
    if kinds == {"string"} and len(options) == 1 and is_printed(options[0]):
        return cast(Kind, options[0]["format"])
    if kinds == {"string", "number"} and len(options) == 2 and any("pattern" in each for each in options):
        return "number"  # Pydantic's Decimal
    try:
        for option in options:
            re.compile(option.get("pattern", ""))
    except re.error:  # such as \p{L}, which only the grammar knows
        return None
    return "text" if "string" in kinds else None


def _columns(path: tuple[str, ...], node: Node, description: str, root: Node) -> tuple[Field, ...]:
    if (
        "array" not in types_of(node)
        or not isinstance(item := node.get("items"), dict)
        or "prefixItems" in node
    ):
        return ()
    if properties := _properties(alternatives(item, root)):
        columns = tuple(_field((*path, name), each, root, True) for name, each in properties.items())
        return columns if len(columns) <= MAX_FIELDS and any(column.kind for column in columns) else ()
    only = _field(path, {"description": description} | item, root, True)
    return (only,) if only.kind == "number" else ()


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
        return YES if value else NO
    return as_answer(cell_text(value)) or json.dumps(value)


def _is_yes_or_no(choices: dict[str, Any]) -> bool:
    return {"yes", "no"} <= set(map(str.lower, choices))


def _spoken(path: tuple[str, ...]) -> str:
    return " ".join(re.sub(r"(?<=[a-z])(?=[A-Z])|[_-]", " ", step) for step in path).lower()


def _question(path: tuple[str, ...], description: str, choices: dict[str, Any]) -> str:
    name, is_yes_or_no = _spoken(path), _is_yes_or_no(choices)
    if "?" in description:
        question = description
    elif is_yes_or_no:
        question = f"{name.capitalize()}? {description}".strip()
    else:
        question = f"What is the {name}? {description}".strip()
    if is_yes_or_no:
        return f"{question}\n{ASK_YES_OR_NO}"
    return f"{question}\n{ASK_BRIEFLY}" if choices else question


def _schema_around(name: str, node: Any, root: Node) -> str:
    # A model expects more fields. Denied the token `",`, it would add a comma to the value instead.
    properties = {name: node, "" if name else "-": {"const": ""}}
    schema = {"type": "object", "properties": properties, "required": [name], "additionalProperties": False}
    return json.dumps(loosened(standing_alone(schema, root)), ensure_ascii=False)
