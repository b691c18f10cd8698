"""The grammar of a schema allows what the schema does: exact numbers, and keys in any order."""

import itertools
import json
import random
import re

import jsonschema
import pytest
from llguidance import LLMatcher

from intarsia.errors import InvalidRequest
from intarsia.schemas.lark import json_rules
from intarsia.schemas.numbers import integers_pattern
from intarsia.schemas.repair import enforceable_schema
from tests.shared.schemas.test_schema_repair import BYTES, grammar_of, random_answers

BIG = 2**53 + 1
INTEGER, STRING = {"type": "integer"}, {"type": "string"}


def taker(schema, keeps_order=False):
    repaired = json.loads(enforceable_schema(json.dumps(schema))[0])
    start = LLMatcher(BYTES, "start: {}\n{}".format(*json_rules(repaired, "j", keeps_order)), log_level=0)

    def takes(value):
        matcher, text = start.deep_copy(), value if isinstance(value, bytes) else json.dumps(value).encode()
        return matcher.consume_tokens(list(text)) and matcher.is_accepting()

    return takes


def closed(required=(), **properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*required],
        "additionalProperties": False,
    }


@pytest.mark.parametrize("number", [BIG, -BIG, 2**63 - 1, 2**64 - 1, 10**30 + 1])
@pytest.mark.parametrize(
    "rules",
    [
        lambda n: {"const": n},
        lambda n: INTEGER | {"enum": [n, "a"]},
        lambda n: {"anyOf": [{"enum": [n]}, {"type": "null"}]},
        lambda n: {"allOf": [INTEGER, {"enum": [n]}]},
        lambda n: INTEGER | {"minimum": n, "maximum": n},
        lambda n: {"type": ["integer", "null"], "exclusiveMinimum": n - 1, "exclusiveMaximum": n + 1},
    ],
)
def test_a_big_number_is_exact(rules, number):
    schema = closed(["v"], v={"type": "array", "items": {"$ref": "#/$defs/Id"}}) | {
        "$defs": {"Id": rules(number)}
    }
    takes = taker(schema, keeps_order=True)
    assert [takes({"v": [number + step]}) for step in (-2, -1, 0, 1, 2)] == [False, False, True, False, False]


def test_a_big_number_inside_a_fixed_value_is_exact():
    value = {"a, b": [BIG, 'x": '], "c": None}
    assert {*random_answers(grammar_of({"const": value})[0], 2)} == {json.dumps(value)}


def test_a_big_number_that_cannot_be_exact_is_refused():
    with pytest.raises(InvalidRequest, match="cannot be kept exact"):
        grammar_of({"type": "object", "patternProperties": {"^a": {"const": BIG}}})


def test_a_range_holds_its_integers_and_no_others():
    seeded = random.Random(0)
    for _ in range(200):
        least, most = sorted(seeded.choice([0, 10, 99, 100, seeded.randint(-1200, 1200)]) for _ in "ab")
        pattern = re.compile(integers_pattern(least, most))
        assert [n for n in range(-1300, 1300) if pattern.fullmatch(str(n))] == list(range(least, most + 1))
        assert not any(map(pattern.fullmatch, ["-0", "01", "00", ""]))


def test_keys_come_in_any_order_and_once():
    inner = closed(["path"], path=STRING, offset=INTEGER, limit=INTEGER)
    takes = taker(closed(["a"], a={"anyOf": [{"type": "array", "items": inner}, {"type": "null"}]}))
    for count in range(4):
        for items in itertools.permutations({"path": "p", "offset": 1, "limit": 2}.items(), count):
            assert takes({"a": [dict(items)]}) == ("path" in dict(items))
    assert not takes(b'{"a": [{"path": "p", "limit": 1, "limit": 1}]}')


def test_an_answers_required_keys_keep_their_order_and_no_other_is_lost():
    takes = taker(closed(["why", "answer"], why=STRING, note=STRING, answer=INTEGER), keeps_order=True)
    assert takes({"why": "", "answer": 1, "note": ""}) and takes({"note": "", "why": "", "answer": 1})
    assert not takes({"answer": 1, "why": ""})


def test_no_key_is_lost_among_very_many():
    takes = taker(closed(["f5"], **{f"f{n}": INTEGER for n in range(100)}))
    assert takes({"f90": 1, "f5": 1, "f2": 1}) and not takes({"f90": 1})


def random_schema(seeded, depth=3):
    def inner():
        return random_schema(seeded, depth - 1)

    leaves = [
        INTEGER,
        STRING,
        {"enum": [1, "a", None]},
        {"const": BIG},
        {"type": ["integer", "null"]},
        {},
        False,
    ]
    leaves += [{"$ref": "#/$defs/pair"}, {"type": "number", "minimum": 1}, STRING | {"maxLength": 1}]
    match seeded.randrange(7) if depth else 0:
        case 0:
            return seeded.choice(leaves)
        case 1 | 2 | 3:
            schema = {"properties": {key: inner() for key in seeded.sample("abc", seeded.randint(0, 3))}}
            schema["required"] = seeded.sample("abc", seeded.randint(0, 1))
            schema |= seeded.choice([{}, {"additionalProperties": False}, {"additionalProperties": INTEGER}])
            return schema | seeded.choice([{}, {"type": "object"}, {"type": "object"}])
        case 4:
            more = [
                {},
                {"minItems": 1},
                {"maxItems": 1},
                {"prefixItems": [INTEGER], "minItems": 2, "maxItems": 2},
            ]
            return {"type": "array", "items": inner()} | seeded.choice(more)
        case _:
            return {seeded.choice(["anyOf", "anyOf", "allOf"]): [inner(), inner()]}


def random_value(seeded, depth=3):
    match seeded.randrange(4) if depth else 0:
        case 0 | 1:
            return seeded.choice([0, 1, "a", "ab", None, BIG, 1.5, True])
        case 2:
            return {
                key: random_value(seeded, depth - 1) for key in seeded.sample("abcd", seeded.randint(0, 2))
            }
        case _:
            return [random_value(seeded, depth - 1) for _ in range(seeded.randint(0, 2))]


def test_a_grammar_allows_only_what_its_schema_does_and_all_that_llguidance_would():
    num_valid = 0
    for seed in range(150):
        seeded = random.Random(seed)
        schema = {
            "allOf": [random_schema(seeded)],
            "$defs": {"pair": closed(a=INTEGER, b={"$ref": "#/$defs/pair"})},
        }
        try:
            takes = taker(schema, keeps_order=bool(seed % 2))
        except ValueError:
            continue
        validator = jsonschema.Draft202012Validator(schema)
        own = LLMatcher(BYTES, LLMatcher.grammar_from_json_schema(schema), log_level=0)
        for value in (random_value(seeded) for _ in range(60)):
            is_taken, matcher = takes(value), own.deep_copy()
            assert validator.is_valid(value) or not is_taken, (schema, value)
            if matcher.consume_tokens(list(json.dumps(value).encode())) and matcher.is_accepting():
                assert is_taken, (schema, value)
            num_valid += is_taken
    assert num_valid > 1500


@pytest.mark.parametrize("bounds", [{}, {"minItems": 2}, {"maxItems": 2}, {"minItems": 3, "nullable": True}])
def test_a_set_of_fixed_values_holds_each_at_most_once(bounds):
    values = ["a", 1, 12]
    tags = {"type": "array", "items": {"$ref": "#/$defs/tag"}, "uniqueItems": True, **bounds}
    schema = closed(["tags"], tags=tags) | {"$defs": {"tag": {"enum": values}}}
    takes, validator = taker(schema), jsonschema.Draft202012Validator(schema)
    for length in range(5):
        for items in itertools.product([*values, "b"], repeat=length):
            assert takes({"tags": items}) == validator.is_valid({"tags": list(items)}), items


def test_a_set_that_cannot_be_counted_is_named():
    tags = {"type": "array", "items": {"enum": ["a", "b"]}, "uniqueItems": True}
    schema = {"type": "object", "patternProperties": {"^x": tags}}
    assert enforceable_schema(json.dumps(schema))[1] == ["patternProperties.^x.uniqueItems"]
    assert taker(schema)({"x": ["a"]})
