"""Schemas as generators write them: an answer follows each rule that is not listed as unenforced."""

import enum
import json
import random
import re
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
from llguidance import LLTokenizer

from intarsia.errors import InvalidRequest
from intarsia.schemas.patterns import enforceable_patterns
from intarsia.schemas.repair import enforceable_schema
from intarsia_worker.text.grammar import Grammar

BYTES = LLTokenizer("byte")
CLOSERS = list(b'"]}')


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"
    barks: bool = True


def string(**rules):
    return {"type": "string", **rules}


def grammar_of(schema):
    text, unenforced = enforceable_schema(json.dumps(schema))
    return Grammar.from_json_schema(text, BYTES), unenforced


def allows(grammar, value):
    grammar = grammar.copy()
    try:
        for byte in json.dumps(value).encode():
            grammar.accept(byte)
    except InvalidRequest:
        return False
    return True


def random_answers(start, count=12):
    for seed in range(count):
        seeded, grammar, answer = random.Random(seed), start.copy(), bytearray()
        while not grammar.is_complete:
            bits = np.unpackbits(grammar.mask().view(np.uint8), bitorder="little")
            allowed = np.flatnonzero(bits[:127]).tolist()
            closers = [byte for byte in CLOSERS if byte in allowed]
            answer.append(seeded.choice(closers if closers and seeded.random() < 0.3 else allowed))
            grammar.accept(answer[-1])
        yield answer.decode()


@pytest.mark.parametrize(
    ("kind", "unenforced"),
    [
        (set[Colour], []),
        (set[bool | None], ["properties.v.uniqueItems"]),
        (pydantic.UUID4, []),
        (pydantic.SecretStr, []),
        (bytes, []),
        (Path, []),
        (dict[Colour, bool], []),
        (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], []),
    ],
)
def test_pydantic_takes_every_answer_to_its_schema(kind, unenforced):
    model = pydantic.create_model("Answer", v=(kind, ...), __config__={"extra": "forbid"})
    grammar, found = grammar_of(model.model_json_schema())
    assert found == unenforced
    for answer in random_answers(grammar):
        model.model_validate_json(answer)


@pytest.mark.parametrize(
    ("schema", "valid"),
    [
        (string(pattern=r"^(?=.*[A-Z])(?=.*\d)[A-Za-z\d]{4,6}$"), "abC1"),
        (string(pattern=r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), "-1.5"),
        (string(pattern=r"^(?!\.)(?!.*\.\.)[a.]*@b$"), "a.a@b"),
        (string(format="cuid", pattern="^c[a-z]{8}$"), "cabcdefgh"),
        ({"type": "object", "propertyNames": string(), "additionalProperties": {"const": 1}}, {"a": 1}),
        (
            {"type": "object", "propertyNames": {"pattern": "^a$"}, "additionalProperties": {"const": 1}},
            {"a": 1},
        ),
        ({"anyOf": [{"not": {}}, string()]}, "a"),
        ({"type": "integer", "format": "int64", "minimum": -(2**63), "maximum": 2**63 - 1}, -(10**18)),
        ({"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308}, 0.5),
    ],
)
def test_a_rule_with_an_exact_repair_is_enforced(schema, valid):
    whole = {"$schema": "https://json-schema.org/draft/2020-12/schema", "type": "object", "required": ["v"]}
    whole |= {"properties": {"v": schema}, "additionalProperties": False}
    grammar, unenforced = grammar_of(whole)
    assert unenforced == [] and allows(grammar, {"v": valid})
    for answer in random_answers(grammar):
        jsonschema.validate(json.loads(answer), whole)


@pytest.mark.parametrize("rules", [string(), string(enum=["a"]), {"allOf": [string()]}])
def test_nullable_allows_null(rules):
    grammar, _ = grammar_of(rules | {"nullable": True})
    assert [allows(grammar, value) for value in (None, "a", [])] == [True, True, False]


@pytest.mark.parametrize(
    ("schema", "keyword", "valid", "invalid"),
    [
        (string(pattern=r"^a(?!b)[a-z]$"), "pattern", "ac", "cc"),
        (string(pattern=r"^\bab\b$"), "pattern", "ab", "ba"),
        (string(format="ipvanyaddress"), "format", "::1", []),
        (
            {"type": "object", "propertyNames": {"format": "uuid"}},
            "propertyNames",
            {str(uuid.NAMESPACE_URL): 1},
            [],
        ),
        ({"oneOf": [string(maxLength=3), string(minLength=2)]}, "oneOf", "a", []),
    ],
)
def test_a_rule_that_cannot_be_enforced_is_listed_and_the_rest_holds(schema, keyword, valid, invalid):
    grammar, unenforced = grammar_of(schema)
    assert (unenforced, allows(grammar, valid), allows(grammar, invalid)) == ([keyword], True, False)


def test_a_field_that_is_named_like_a_keyword_is_left_alone():
    names = ["uniqueItems", "format", "nullable", "$schema"]
    schema = {"properties": {name: {"const": {"uniqueItems": True}} for name in names}, "required": names}
    assert enforceable_schema(json.dumps(schema)) == (json.dumps(schema), [])


def test_repaired_patterns_allow_all_that_the_pattern_does_and_no_more_if_exact():
    pieces = ["a", r"\.", "[a.(]*", "(?=a)", "(?=.*1)", r"(?!\.)", r"(?!.*\.\.)", "(?!^[-+.]*$)"]
    pieces += ["(?<!a)", "(?!(a|1))", "|", r"\b", "$", ".*", r"\(?=", "(?=a|(?!1).)"]
    seeded, exact = random.Random(0), set()
    for _ in range(600):
        pattern = seeded.choice(["^", "^", ""]) + "".join(seeded.choices(pieces, k=seeded.randint(1, 4)))
        patterns, is_exact = enforceable_patterns(pattern)
        exact.add(is_exact)
        for _ in range(20):
            text = "".join(seeded.choices("a.1(", k=seeded.randint(0, 4)))
            before, after = bool(re.search(pattern, text)), all(re.search(each, text) for each in patterns)
            assert before == after or (after and not is_exact), (pattern, text)
    assert exact == {True, False}


def optional_fields(count, **rules):
    return {"type": "object", "properties": {f"f{index}": {"const": 1} for index in range(count)}, **rules}


@pytest.mark.parametrize(
    "schema",
    [
        optional_fields(520),
        optional_fields(1200, required=["f0"]),
        {"type": "array", "items": {"$ref": "#/$defs/wide"}, "$defs": {"wide": optional_fields(520)}},
        {"anyOf": [optional_fields(400 + index) for index in range(7)]},
    ],
)
def test_a_schema_that_is_too_wide_is_refused_before_the_answer_starts(schema):
    with pytest.raises(InvalidRequest, match=r"too large: .* optional fields.* the limit is"):
        grammar_of(schema)


@pytest.mark.parametrize(
    "schema",
    [
        optional_fields(500),
        optional_fields(1001, required=["f0"]),
        {"anyOf": [optional_fields(498 - index) for index in range(5)]},
    ],
)
def test_the_widest_schemas_that_are_taken_can_be_followed(schema):
    assert allows(grammar_of(schema)[0], {"f0": 1, "f1": 1, "f400": 1})


@pytest.mark.parametrize(
    "schema",
    [
        {"not": string()},
        string(pattern="(?=a"),
        {"propertyNames": {"enum": 3}},
        {"required": [[]]},
        [],
        {"properties": {"later": {"const": "a" * 5000}}},
    ],
)
def test_what_no_repair_covers_is_refused(schema):
    with pytest.raises(InvalidRequest, match="cannot be enforced"):
        grammar_of(schema)
