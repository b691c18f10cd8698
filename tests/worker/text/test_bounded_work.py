"""No schema, template or answer can take work out of proportion to its length.

`python -m tests.worker.text.test_bounded_work SEEDS` fuzzes for longer, and prints the worst time and memory.
"""

import asyncio
import json
import random
import resource
import sys
import time
from contextlib import suppress

import pytest

from intarsia.errors import InvalidRequest
from intarsia.schemas.effort import are_plain
from intarsia.schemas.repair import enforceable_schema, fault_of
from intarsia.v1.jobs_pb2 import Tool
from intarsia_worker.jobs.schema_guard import SchemaGuard
from intarsia_worker.text import scanner
from intarsia_worker.text.calls.arguments import arguments_of
from intarsia_worker.text.calls.formats import Notation, ToolSupport
from tests.support.tool_models import template, tool
from tests.worker.text.answers import job_of, text_side

STRING = {"type": "string"}
SLOW = {"type": "object", "patternProperties": {f"^a{n}b$": {} for n in range(3000)}}


def nested_dictionaries(depth):
    inner = nested_dictionaries(depth - 1) if depth > 1 else STRING
    return {"type": "object", "propertyNames": {"enum": list("abcdefghij")}, "additionalProperties": inner}


def hostile_schema(seeded):
    """One shape of nesting many times over, which is how work multiplies."""
    width, depth, keys = seeded.choice([2, 3, 10]), seeded.choice([2, 8, 30]), "abcdefghij"
    shapes = [
        lambda inner: {"propertyNames": {"enum": list(keys[:width])}, "additionalProperties": inner},
        lambda inner: {"type": "object", "properties": dict.fromkeys(keys[:width], inner)},
        lambda inner: {"required": list(keys[:width]), "additionalProperties": inner},
        lambda inner: {"prefixItems": [inner] * width, "items": inner, "maxItems": 10**width},
        lambda inner: {"anyOf": [inner] * width},
        lambda inner: {"anyOf": [inner, {"type": "null"}]},
        lambda inner: {"oneOf": [inner] * width, "discriminator": {"propertyName": "a"}},
        lambda inner: {"allOf": [inner] * width},
        lambda inner: {"patternProperties": {f"^{key}": inner for key in keys[:width]}},
        lambda inner: {"type": "array", "items": inner, "uniqueItems": True},
        lambda inner: inner | {"nullable": True, "minProperties": 1},
    ]
    leaves = [
        STRING,
        {"$ref": "#"},
        {"$ref": "#/$defs/d0"},
        {"const": 2**64 + 1},
        {"type": "str"},
        {"enum": 3},
    ]
    leaves.append({"pattern": "^" + "(?=" * depth + "a" + ")" * depth})
    chosen, definitions = seeded.sample(shapes, seeded.randint(1, 3)), {f"d{depth}": seeded.choice(leaves)}
    for level in range(depth):
        definitions[f"d{level}"] = seeded.choice(chosen)({"$ref": f"#/$defs/d{level + 1}"})
    inline = {"$ref": "#/$defs/d0"}
    for _ in range(seeded.choice([0, depth])):
        inline = seeded.choice(shapes[:1] + shapes[2:3] + shapes[5:6])(inline)
    return json.dumps({"properties": dict.fromkeys(keys[:width], inline), "$defs": definitions})


def compile_every_way(schema):
    with suppress(InvalidRequest):
        fault_of(enforceable_schema(schema)[0])
    for notation in Notation:
        arguments_of(Tool(name="f", parameters=schema), notation, 0)


def count_calls(work, limit):
    """Of Python's functions and built-in ones. Passing the limit fails at once."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += event in ("call", "c_call")
        if count > limit:
            pytest.fail(f"more than {limit} calls")

    sys.setprofile(note)
    try:
        work()
    finally:
        sys.setprofile(None)
    return count


def test_nested_dictionaries_are_refused_before_they_are_spelt_out():
    def refuse():
        with pytest.raises(InvalidRequest, match="too large"):
            enforceable_schema(json.dumps(nested_dictionaries(8)))

    count_calls(refuse, 20_000)
    assert not fault_of(enforceable_schema(json.dumps(nested_dictionaries(3)))[0])


def test_a_schema_that_skips_the_rehearsal_takes_work_in_proportion_to_its_length():
    plain = [text for seed in range(300) if are_plain([text := hostile_schema(random.Random(seed))])]
    assert len(plain) >= 10
    for text in plain[:20]:
        count_calls(lambda text=text: compile_every_way(text), 50_000 + 300 * len(text))


async def test_a_slow_schema_is_refused_and_holds_up_no_plain_one(monkeypatch):
    processes, start = [], asyncio.create_subprocess_exec

    async def noted(*arguments, **options):
        processes.append(await start(*arguments, **options))
        return processes[-1]

    monkeypatch.setattr(asyncio, "create_subprocess_exec", noted)
    guard, support = SchemaGuard(), ToolSupport(offers_tools=True)
    abandoned = asyncio.create_task(guard.check(job_of(guided_json=SLOW), support))
    while not processes:
        await asyncio.sleep(0.01)
    await guard.check(job_of(guided_json=STRING, tools=[tool("f", a=STRING)]), support)
    assert len(processes) == 1 and not abandoned.done()
    abandoned.cancel()
    await asyncio.wait([abandoned])
    assert processes[0].returncode is not None

    for _ in range(2):
        await guard.check(job_of(guided_json=STRING | {"pattern": "^a$"}), support)
        with pytest.raises(InvalidRequest, match="takes over 4 s"):
            await guard.check(job_of(tools=[tool("f", a=SLOW)]), support)
    assert len(processes) == 3


@pytest.mark.parametrize(
    ("source", "n"),
    [
        ("{% for a in range(n) %}{% for b in range(n) %}{% endfor %}{% endfor %}", 10**5),
        ("{% macro f(k) %}{{ f(k - 1) ~ f(k - 1) if k }}{% endmacro %}{{ f(n) }}", 60),
        ("{{ 'a' * n }}", 10**10),
        ("{{ 3 ** n > 1 }}", 10**10),
        ("{{ [[1]] | tojson(indent=n) }}", 10**10),
        ("{% set s = namespace(t='a') %}{% for a in range(n) %}{% set s.t = s.t ~ s.t %}{% endfor %}", 60),
    ],
)
def test_a_request_cannot_make_a_template_run_on(source, n):
    side = text_side("{% if n %}" + source + "{% endif %}" + template())
    assert "Hi" in side.prompt(chat_template_kwargs={"n": 2})
    with pytest.raises(InvalidRequest, match="takes over"):
        side.prompt(chat_template_kwargs={"n": n})


@pytest.mark.parametrize("style", ["json", "elements"])
def test_reading_an_answer_searches_each_character_a_few_times(style, monkeypatch):
    searched = []

    class Counting(scanner.Scanner):
        def __getattribute__(self, name):
            value = super().__getattribute__(name)
            searched.append(len(value) if name == "unread" else 0)
            return value

    monkeypatch.setattr("intarsia_worker.text.answer_parser.Scanner", Counting)
    side = text_side(template(style, "asked"), False)
    shape, _ = side.plan(tools=[tool("f", a={"type": ["string", "array"]})])
    call = '<tool_call>\n{"name": "f", "arguments": {"a": "', "<tool_call>\n<function=f>\n<parameter=a>\n"
    for seed in range(20):
        seeded, searched[:] = random.Random(seed), []
        opening = seeded.choice(["", "<think>", "<think>a</think>", "a", *call])
        text = opening + "".join(seeded.choices([" ", "\n", "[", "\\", "<", "\n</para"], k=2)) * 1000
        side.read(shape, text, finish_reason="length")
        assert sum(searched) < 100 * len(text), text[:60]


if __name__ == "__main__":
    costs = {True: [], False: []}
    for number in range(int(sys.argv[1])):
        job = job_of(
            tools=[
                {"function": {"name": "f", "parameters": json.loads(hostile_schema(random.Random(number)))}}
            ]
        )
        given, began = job.chat.tools[0].parameters, time.process_time()
        if is_plain := are_plain([given]):
            compile_every_way(given)
        elif number % 10 == 0:
            with suppress(InvalidRequest):
                asyncio.run(SchemaGuard().check(job, ToolSupport(offers_tools=True)))
                arguments_of(job.chat.tools[0], Notation.JSON, 0)
        else:
            continue
        costs[is_plain].append((round(time.process_time() - began, 2), number))
    for is_plain, found in costs.items():
        print(
            "plain" if is_plain else "rehearsed", len(found), "worst (CPU seconds, seed):", sorted(found)[-3:]
        )
    print(
        "peak KiB:",
        *(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)),
    )
