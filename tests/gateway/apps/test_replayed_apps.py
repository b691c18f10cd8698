"""Requests shaped as these apps' sources make them. The apps themselves do not run here."""

import base64
import json

import ollama
import pytest
import tokenizers

from testbed.stack import Stack
from tests.gateway import calls
from tests.gateway.calls import CHAT, CITY_TOOL, file_of, picture
from tests.gateway.openai.response_calls import ask, respond, streamed
from tests.support.tool_models import tagged_model, template

PHOTO = file_of(picture(20), "JPEG")
SCHEMA = CITY_TOOL["function"]["parameters"]
CITIES = [{"city": "Oslo"}, {"city": "Lima"}]


def test_frigate_describes_an_event_through_ollama(ollama_client):
    assert not ollama_client.show("any").get("error")
    options = {"temperature": 0.5, "repeat_penalty": 1.05, "presence_penalty": 0.3, "num_ctx": 4096}
    reply = ollama_client.generate("any", "Where?", images=[PHOTO] * 3, options=options, format=SCHEMA)
    assert json.loads(reply["response"]) in CITIES
    assert reply.get("eval_count") / reply.get("eval_duration") > 0


def test_frigate_describes_an_event_through_openai(client, tiny_stack):
    [context] = [model.max_model_len for model in client.models.list().data if model.id == tiny_stack.model]
    wanted = {"type": "json_schema", "json_schema": {"name": "review", "strict": True, "schema": SCHEMA}}
    messages = [calls.user("Where?", *[calls.image_part(PHOTO, detail="low")] * 3)]
    reply = client.chat.completions.create(model=tiny_stack.model, messages=messages, response_format=wanted)
    assert json.loads(reply.choices[0].message.content) in CITIES and reply.usage.total_tokens < context


def test_paperless_gpt_reads_a_page_through_either_api(http):
    """Its Go client leaves `stream` out when it is false, and then joins the lines that it gets."""
    page = {"role": "user", "content": "Transcribe", "images": [base64.b64encode(PHOTO).decode()]}
    options = {"temperature": 0, "num_predict": 8, "num_ctx": 8192, "top_k": 1}
    reply = http.post(
        "/api/chat", json={"model": "any", "messages": [page], "format": "", "options": options}
    )
    lines = [json.loads(line) for line in reply.content.splitlines()]
    messages = [calls.user(calls.image_part(PHOTO), "Transcribe")]
    body = {"model": "gpt-4o", "messages": messages, "temperature": 0, "max_completion_tokens": 8}
    expected = http.post(CHAT, json=body).json()["choices"][0]["message"]["content"]
    assert "".join(line["message"]["content"] for line in lines) == expected
    assert (lines[-1]["done"], lines[-1]["eval_count"]) == (True, 8)


def test_home_assistant_runs_a_task_with_a_picture_and_a_structure(ollama_client):
    [model] = [entry["model"] for entry in ollama_client.list().get("models", [])]
    messages = [ollama.Message(role="user", content="Where?", images=[ollama.Image(value=PHOTO)])]
    parts = ollama_client.chat(
        model,
        messages,
        tools=[CITY_TOOL],
        stream=True,
        keep_alive="-1s",
        options={"num_ctx": 8192.0},
        format=SCHEMA,
    )
    assert json.loads("".join(part["message"].get("content") for part in parts)) in CITIES


@pytest.fixture(scope="module")
def able_stack(tmp_path_factory):
    """Its template has tools, and thinks when asked."""
    with Stack(
        tagged_model(tmp_path_factory.mktemp("able") / "model", template(thinking="asked")), gateways=1
    ) as stack:
        yield stack


@pytest.mark.slow
def test_home_assistant_calls_a_tool_and_sends_its_result(able_stack):
    client = ollama.Client(able_stack.base_url, trust_env=False)
    assert client.show("model:latest").capabilities == ["completion", "vision", "tools", "thinking"]
    tag = tokenizers.Tokenizer.from_file(f"{able_stack.model}/tokenizer.json").token_to_id("<tool_call>")

    def turn(bias, **fields):
        """Random weights call only if they are pushed to."""
        options = {"num_ctx": 8192, "temperature": 0, "num_predict": 80, "logit_bias": {tag: bias}}
        parts = client.chat(
            "model", messages, tools=[CITY_TOOL], stream=True, keep_alive="-1s", options=options, **fields
        )
        return list(parts)

    messages = [
        ollama.Message(role="system", content="Run the home"),
        ollama.Message(role="user", content="Rain?"),
    ]
    first = turn(100, think=False)
    call = next(call for part in first for call in part["message"].get("tool_calls") or ())
    assert call["function"]["name"] == "weather" and call["function"]["arguments"] in CITIES
    assert not any(part.message.thinking or part.message.content for part in first)
    messages += [
        ollama.Message(role="assistant", tool_calls=[call]),
        ollama.Message(role="tool", content="{}"),
    ]
    second = turn(-100, think=True)
    assert second[0].message.thinking and second[-1].prompt_eval_count > first[-1].prompt_eval_count


@pytest.mark.slow
def test_an_agent_gets_thoughts_as_an_item_and_can_turn_them_off(able_stack):
    with calls.http_client(able_stack.gateways[0]) as http:
        thoughtful = streamed(http, ask(reasoning={"effort": "low"}))[-1].response
        plain = respond(http, ask(reasoning={"effort": "none"}, previous_response_id=thoughtful.id))
    assert [item.type for item in thoughtful.output + plain.output] == ["reasoning", "message"]
    assert [each.usage.output_tokens_details.reasoning_tokens for each in (thoughtful, plain)] == [8, 0]
