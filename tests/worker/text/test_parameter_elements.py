"""Arguments in <parameter=KEY> elements, written as the chat template writes them, keep their types."""

import pytest

from tests.support.tool_models import call, template, tool
from tests.worker.text.answers import text_side
from tests.worker.text.test_answer_parts import made, written

STRING, NULL, UNIT = {"type": "string"}, {"type": "null"}, {"$ref": "#/$defs/Unit"}
INTEGER = {"type": "integer"}
ONE_OR_MANY = {"anyOf": [STRING, {"type": "array", "items": STRING}]}


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (ONE_OR_MANY, ["a.txt", "b.txt"]),
        (ONE_OR_MANY, "a.txt"),
        (ONE_OR_MANY, "[1, 2]"),  # as a list it would break the schema
        (ONE_OR_MANY, '["a.txt"] and more'),
        (ONE_OR_MANY, '"quoted"'),
        ({"type": ["string", "object"]}, {"size": [1, "猫"]}),
        ({"type": ["integer", "string"]}, 12),
        ({"type": ["integer", "string"]}, "02134"),
        ({"anyOf": [STRING, NULL]}, "12"),
        (UNIT | {"description": "As Pydantic writes an Enum."}, "metres"),
        ({"anyOf": [UNIT, NULL]}, "feet"),
        ({"anyOf": [UNIT, NULL]}, None),
        (STRING | {"nullable": True}, "Rome"),
        (STRING | {"example": "Oslo", "x-order": 1}, "Rome"),
    ],
)
def test_a_value_is_allowed_and_read_back(schema, value):
    side, function = text_side(template("elements")), tool("f", key=schema)
    function["function"]["parameters"]["$defs"] = {"Unit": STRING | {"enum": ["metres", "feet"]}}
    shape, grammar = side.plan(tools=[function])
    answer = written(side, call("f", key=value))
    assert side.allows(grammar, answer)
    assert made(side.read(shape, answer)) == [("f", {"key": value})]


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"anyOf": [INTEGER, NULL]}, [None, 3], ["x"]),
        ({"type": ["array", "null", "boolean"]}, [None, True, [None]], [3]),
        (INTEGER | {"nullable": True}, [None], [True]),
        ({"enum": [1, None, False, "a"]}, [1, None, False, "a"], [2, True]),
        ({"const": 2**53 + 1}, [2**53 + 1], [2**53]),
        ({"anyOf": [STRING, {"const": 2**53 + 1}]}, [2**53 + 1, str(2**53)], []),
        (STRING | {"minLength": 2, "maxLength": 5}, ["ab", 'é"\n<', "12"], ["a", "abcdef"]),
        ({"anyOf": [STRING | {"minLength": 1}, NULL, INTEGER]}, ["a", None, 12], [""]),
        ({"allOf": [UNIT]}, ["feet"], ["yards"]),
        (STRING | {"enum": ["a"], "minLength": 1}, ["a"], ["b"]),
        (STRING | {"pattern": r"^[A-Z]\d$|x"}, ["A1", "a/x/b"], ["A12", '"A1"']),
        (STRING | {"pattern": r"^(?!\.)(?!.*\.\.)[a.]*@b$"}, ["a.a@b"], [".a@b", "a..@b"]),
        (STRING | {"format": "date"}, ["2024-02-29", "2025-12-31"], ["2025-02-29", '"2025-01-01"']),
        (STRING | {"format": "date-time"}, ["2025-01-01T10:00:00.5+01:00"], ["2025-01-01"]),
        (STRING | {"format": "duration"}, ["P1DT2H", "PT5S", "P2W"], ["P", "5s"]),
        (STRING | {"format": "email"}, ["a.b+c@example.org"], ["a"]),
        (STRING | {"format": "uri", "minLength": 1}, ["https://example.org/a?b=%20#c"], ["a b"]),
        (STRING | {"format": "uuid"}, ["123e4567-e89b-12d3-a456-426614174000"], ["123"]),
        (STRING | {"format": "ipv4"}, ["10.0.0.255"], ["10.0.0.256"]),
        (STRING | {"format": "ipv6"}, ["::1", "fe80::", "1:2:3:4:5:6:7:8"], ["1:2", "1::2::3"]),
    ],
)
def test_a_rule_holds_for_a_value_as_the_template_writes_it(schema, valid, invalid):
    side, function = text_side(template("elements")), tool("f", key=schema)
    function["function"]["parameters"]["$defs"] = {"Unit": STRING | {"enum": ["metres", "feet"]}}
    shape, grammar = side.plan(tools=[function])
    assert shape.ignored_fields == []
    for value in valid:
        answer = written(side, call("f", key=value))
        assert side.allows(grammar, answer), value
        assert made(side.read(shape, answer)) == [("f", {"key": value})]
    assert not any(side.allows(grammar, written(side, call("f", key=value))) for value in invalid)


@pytest.mark.parametrize("style", ["json", "elements"])
def test_arguments_come_in_any_order(style):
    side = text_side(template(style))
    shape, grammar = side.plan(tools=[tool("f", ["path"], path=STRING, offset=INTEGER, limit=INTEGER)])
    arguments = {"limit": 1, "path": "a", "offset": 2}
    answer = written(side, call("f", **arguments))
    assert side.allows(grammar, answer) and made(side.read(shape, answer)) == [("f", arguments)]
    assert not side.allows(grammar, answer.replace("offset", "limit"))
    assert not side.allows(grammar, written(side, call("f", limit=1)))
