"""Schemas that need repair, through a real stack."""

import json

import pytest
from pydantic import UUID4, BaseModel, Field

from intarsia.wire.ignored_fields import HEADER
from tests.gateway.calls import (
    CHAT,
    answer,
    batch_file,
    batch_results,
    chat,
    complete,
    error_of,
    start_batch,
    user,
    wait_for_batch,
)

UNIQUE = "response_format.json_schema.schema.properties.tags.uniqueItems"


class Label(BaseModel):
    id: UUID4
    tags: set[bool] = Field(max_length=2)


def test_a_set_and_a_uuid_parse_and_what_was_not_enforced_is_named(client):
    response = client.chat.completions.with_raw_response.parse(**chat(max_tokens=99, response_format=Label))
    assert isinstance(response.parse().choices[0].message.parsed, Label)
    assert response.headers[HEADER] == UNIQUE


def test_a_batchs_result_line_names_what_was_ignored(client):
    bodies = {"loose": chat(guided_json=Label.model_json_schema(), num_ctx=1), "plain": chat()}
    outputs, _ = batch_results(client, wait_for_batch(client, start_batch(client, batch_file(bodies))))
    assert outputs["loose"]["response"]["headers"] == {HEADER: f"num_ctx, {UNIQUE}"}
    assert "headers" not in outputs["plain"]["response"]


@pytest.mark.parametrize("streamed", [False, True])
def test_a_schema_with_520_optional_fields_is_a_400(http, streamed):
    schema = {"type": "object", "properties": {f"f{index}": {"type": "string"} for index in range(520)}}
    error = error_of(http.post(CHAT, json=chat(guided_json=schema, stream=streamed)), 400)
    assert "520 optional fields" in error["message"] and error["param"] == "response_format"


def test_a_continued_message_is_the_start_of_the_json(http):
    schema = {"type": "array", "items": {"enum": ["red", "blue"]}, "minItems": 2, "maxItems": 2}

    def continuing(text):
        messages = [user("Colours?"), {"role": "assistant", "content": text}]
        return chat(messages=messages, continue_final_message=True, guided_json=schema, max_tokens=40)

    for begun in ("[", '["bl', '["red", ', '["red", "red"]'):
        assert len(json.loads(begun + answer(http, continuing(begun)))) == 2
    assert len(json.loads(answer(http, continuing("They are: ")))) == 2
    assert error_of(http.post(CHAT, json=continuing("[1")), 400)["param"] == "continue_final_message"


def test_the_model_is_shown_the_schema_unless_the_prompt_holds_it(http):
    schema = {"const": 2**53 + 1, "description": "The number on the door."}

    def prompt_tokens(question, **fields):
        return complete(http, chat(question, **fields)).usage.prompt_tokens

    assert prompt_tokens("Hi", guided_json=schema) > prompt_tokens("Hi") + 10
    assert prompt_tokens(str(schema), guided_json=schema) == prompt_tokens(str(schema))
    assert answer(http, chat(guided_json=schema, max_tokens=40)) == str(2**53 + 1)
