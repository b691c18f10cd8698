"""The model reads its answer's schema, once."""

import json

import pytest

from intarsia_worker.text.schema_prompt import with_schema
from tests.support.tool_models import tool
from tests.worker.text.answers import job_of

TOTAL = {"type": "number", "description": "With tax,\nin €.", "default": None}
SCHEMA = {"title": "Bill", "type": "object", "properties": {"total": TOTAL, "shop": {"enum": ["A", "B"]}}}


def texts(messages, schema=SCHEMA, max_length=1000, **fields):
    chat = with_schema(job_of(messages, **fields).chat, json.dumps(schema), max_length)
    return ["".join(part.text for part in message.parts) for message in chat.messages]


@pytest.mark.parametrize(
    "question",
    ["Read it.", "Give an object with the total, a number, and the shop.", str(SCHEMA).replace("shop", "x")],
)
def test_it_ends_the_last_question(question):
    messages = [{"role": role, "content": question} for role in ("user", "assistant", "user", "assistant")]
    first, second, third, last = texts(messages, continue_final_message=True)
    assert first == second == last == question
    assert third.startswith(question) and third.endswith(json.dumps(SCHEMA, ensure_ascii=False))


@pytest.mark.parametrize("written", [json.dumps(SCHEMA, indent=2, sort_keys=True), str(SCHEMA)])
def test_a_prompt_that_holds_it_in_any_layout_is_left_alone(written):
    strict = SCHEMA | {"additionalProperties": False, "required": ["total", "shop"]}
    messages = [{"role": "system", "content": f"Follow {written}"}, {"role": "user", "content": "Hi"}]
    assert texts(messages, strict) == [f"Follow {written}", "Hi"]


def test_nothing_is_shown_that_says_nothing_or_does_not_apply():
    assert texts("Hi", {"type": "object"}) == texts("Hi", tools=[tool("f")], tool_choice="required") == ["Hi"]


def test_of_a_long_one_only_the_descriptions_are_shown():
    assert texts("Hi", max_length=50) == ["Hi\n\nAnswer in JSON.\ntotal: With tax,\nin €."]


def test_a_chat_with_no_question_gets_one():
    assert "With tax" in texts([{"role": "system", "content": "Hi"}])[1]
