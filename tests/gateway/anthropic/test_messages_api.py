"""Anthropic's API through its client, on a real stack. A chat completion of the same chat is the oracle."""

import base64
import json

import anthropic
import pytest
from anthropic.types import Message

from intarsia.settings import load_settings
from intarsia_gateway.anthropic.request import MessageRequest
from tests.gateway import calls
from tests.gateway.calls import CITY_TOOL, anthropic_client, complete, file_of, picture
from tests.support.text_pdfs import text_pdf

SCHEMA = CITY_TOOL["function"]["parameters"]
TOOL = {"name": "weather", "input_schema": SCHEMA}
HELLO = {"role": "user", "content": "Hello"}


@pytest.fixture
def messages(tiny_stack):
    with anthropic_client(tiny_stack.gateways[0]) as client:
        yield client.messages


def ask(*turns, **fields):
    short = {"model": "claude-sonnet-4-5", "max_tokens": 8, "extra_body": {"temperature": 0}}
    return {**short, "messages": list(turns or [HELLO]), **fields}


def attached(kind, data):
    return {"type": kind, "source": {"type": "base64", "data": base64.b64encode(data).decode()}}


def both_ways(messages, body):
    """The whole reply, which a stream must build too."""
    whole = Message.model_validate(
        messages.with_raw_response.create(**body).http_response.json(), strict=True
    )
    with messages.stream(**body) as events:
        streamed = events.get_final_message()

    def essence(message):
        blocks = [block.model_dump(exclude={"id", "parsed_output"}) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, prompt_tokens(message)

    assert essence(streamed) == essence(whole)
    return whole


def prompt_tokens(message):
    return message.usage.input_tokens + message.usage.cache_read_input_tokens


def test_images_and_documents_are_answered_and_counted_as_in_a_chat(messages, http, client):
    photo, pdf = file_of(picture(1)), text_pdf(["Rakes cost 12 pounds at the shop by the river"] * 3)
    file_id = client.files.create(file=("a.png", photo), purpose="vision").id
    blocks = [attached("image", photo), attached("document", pdf)]
    blocks += [{"type": "image", "source": {"type": "file", "file_id": file_id}}]
    blocks += [{"type": "document", "title": "Notes", "source": {"type": "text", "data": "Buy rakes"}}]
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be brief")]
    turn = {"role": "user", "content": blocks}
    message = both_ways(messages, ask(turn, system=system))

    same = calls.user(*map(calls.image_part, (photo, pdf, photo)), "Notes\n", "Buy rakes")
    expected = complete(http, calls.chat(messages=[{"role": "system", "content": "Be brief"}, same]))
    assert (message.content[0].text, message.stop_reason) == (
        expected.choices[0].message.content,
        "max_tokens",
    )
    counted = messages.count_tokens(model="m", messages=[turn], system=system).input_tokens
    assert prompt_tokens(message) == counted == expected.usage.prompt_tokens


def test_a_stop_sequence_is_named(messages):
    text = messages.create(**ask()).content[0].text
    message = both_ways(messages, ask(stop_sequences=["never", text[-3:]]))
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", text[-3:])


def test_a_tool_is_used_and_its_result_may_be_an_image(messages, http):
    choice = {"type": "any", "disable_parallel_tool_use": True}
    message = both_ways(messages, ask(tools=[TOOL], tool_choice=choice, max_tokens=200))
    [call] = message.content
    assert message.stop_reason == "tool_use" and call.input["city"] in ("Oslo", "Lima")

    result = {
        "type": "tool_result",
        "tool_use_id": call.id,
        "content": [attached("image", file_of(picture(3)))],
    }
    turns = [{"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    reply = messages.with_raw_response.create(**ask(HELLO, *turns))
    made = {"id": call.id, "function": {"name": call.name, "arguments": call.input}}
    same = [{"role": "assistant", "tool_calls": [made]}, {"role": "tool", "content": [calls.image_part(3)]}]
    assert reply.parse().content[0].text == calls.answer(http, calls.chat(messages=[HELLO, *same]))
    assert "x-ignored-fields" not in reply.headers


def test_a_format_holds_the_answer(messages):
    wanted = {"format": {"type": "json_schema", "schema": SCHEMA}}
    message = messages.create(**ask(output_config=wanted, max_tokens=200))
    assert message.stop_reason == "end_turn" and json.loads(message.content[0].text)["city"] in (
        "Oslo",
        "Lima",
    )


def test_a_history_keeps_its_thoughts_errors_and_last_words():
    thought = {"type": "thinking", "thinking": "Hm", "signature": "x"}
    uses = [{"type": "tool_use", "id": name, "name": "f", "input": {}} for name in "ab"]
    results = [{"type": "tool_result", "tool_use_id": n, "content": n, "is_error": n == "b"} for n in "ba"]
    turns = [
        HELLO,
        {"role": "assistant", "content": [thought, *uses]},
        {"role": "user", "content": [*results, {"type": "text", "text": "And?"}]},
        {"role": "assistant", "content": "Well,"},
    ]
    chat = MessageRequest(messages=turns).submission(load_settings(), "m", {}).job.chat
    texts = ["".join(part.text for part in message.parts) for message in chat.messages]
    assert texts == ["Hello", "", "a", "Error: b", "And?", "Well,"]
    assert (chat.messages[1].reasoning, chat.continue_final_message) == ("Hm", True)


def test_what_has_no_effect_is_named(messages):
    tools = [{"type": "web_search_20250305", "name": "web_search", "max_uses": 1}]
    reply = messages.with_raw_response.create(
        **ask(tools=tools, thinking={"type": "enabled", "budget_tokens": 9})
    )
    assert reply.headers["x-ignored-fields"] == "tools[0], thinking.budget_tokens, thinking"


def test_a_prompt_that_is_too_long_is_refused_but_can_be_counted(messages):
    word = messages.count_tokens(model="m", messages=[{"role": "user", "content": "猫 " * 100}]).input_tokens
    turn = {"role": "user", "content": "猫 " * (6000 * 100 // word)}
    assert messages.count_tokens(model="m", messages=[turn]).input_tokens > 4096
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        messages.create(**ask(turn, stream=True))


@pytest.mark.parametrize(
    ("path", "content", "status", "words"),
    [
        ("", [attached("image", b"no picture")], 400, "image 1"),
        ("/count_tokens", [attached("image", b"no picture")], 400, "image 1"),
        ("", [{"type": "image", "source": {"type": "url"}}], 400, "needs `url`"),
        ("", [{"type": "audio"}], 400, "`messages[0].content[0]`"),
        ("", [{"type": "tool_use", "id": "a", "name": "f"}], 400, "assistant"),
        ("/batches", "Hi", 404, "/v1/batches"),
    ],
)
def test_an_error_has_anthropics_shape(http, path, content, status, words):
    reply = http.post(f"/v1/messages{path}", json={"messages": [{"role": "user", "content": content}]})
    error = anthropic.types.ErrorResponse.model_validate(reply.json())
    assert reply.status_code == status and words in error.error.message
