"""Ollama's API on a real stack. A chat completion of the same conversation is the oracle."""

import base64
import json

import ollama
import pytest

from intarsia.errors import Unavailable
from intarsia.schemas.functions import from_ollama
from intarsia.settings import load_settings
from intarsia.v1.jobs_pb2 import Event, Final, Started, Tokens, ToolCall
from intarsia_gateway.ollama.history import Turn, context_of, turns_of
from intarsia_gateway.ollama.replies import LineEncoder, Replies
from intarsia_gateway.ollama.request import ChatRequest, GenerateRequest
from tests.gateway import calls
from tests.gateway.calls import CITY_TOOL, complete, file_of, picture

SHORT = {"temperature": 0, "num_predict": 8}
HELLO = [{"role": "user", "content": "Hello"}]
# As Ollama's Go types declare them. The Python client's models require none of them.
LAST_LINE = {"model", "created_at", "done", "done_reason", "total_duration", "load_duration"}
LAST_LINE |= {"prompt_eval_count", "prompt_eval_duration", "eval_count", "eval_duration"}


def job_of(schema=ChatRequest, **body):
    return schema.model_validate(body).submission(load_settings(), "model").job


def test_chat_and_generate_answer_as_a_chat_completion_does(http, ollama_client, tiny_stack):
    system, photo = {"role": "system", "content": "Be brief"}, file_of(picture(1))
    expected = complete(http, calls.chat(messages=[system, calls.user(calls.image_part(1), "Describe")]))
    messages = [system, {"role": "user", "content": "Describe", "images": [photo]}]
    chat = ollama_client.chat("any", messages, options=SHORT)
    generated = ollama_client.generate("any", "Describe", system="Be brief", images=[photo], options=SHORT)
    assert chat.message.content == generated.response == expected.choices[0].message.content
    for reply in (chat, generated):
        assert (reply.model, reply.done, reply.done_reason) == (tiny_stack.model, True, "length")
        assert (reply.prompt_eval_count, reply.eval_count) == (expected.usage.prompt_tokens, 8)


@pytest.mark.parametrize("path", ["/api/chat", "/api/generate"])
def test_a_stream_of_lines_is_the_default(http, tiny_stack, path):
    is_chat, name = path == "/api/chat", f"{tiny_stack.model}:latest"
    asked = {"messages": HELLO} if is_chat else {"prompt": "Hello"}
    reply = http.post(path, json={"model": name, "options": SHORT, "logprobs": True, **asked})
    assert reply.headers["content-type"] == "application/x-ndjson"
    kind, lines = ollama.ChatResponse if is_chat else ollama.GenerateResponse, reply.content.splitlines()
    parts = [kind.model_validate_json(line, strict=True) for line in lines]
    text = "".join(part.message.content if is_chat else part.response for part in parts)
    assert text == calls.answer(http, calls.chat())
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    assert {part.model for part in parts} == {name}
    assert sum(len(part.logprobs or ()) for part in parts) == 8
    assert json.loads(lines[-1]).keys() >= LAST_LINE and parts[-1].total_duration > parts[-1].eval_duration


def test_context_carries_the_conversation(ollama_client):
    first = ollama_client.generate("m", "I am Zoë 🙂", system="Be brief", options=SHORT)
    *_, second = ollama_client.generate("m", "Who?", context=first.context, options=SHORT, stream=True)
    third = ollama_client.generate("m", "Sure?", context=second.context, options=SHORT)
    turns = [("system", "Be brief"), ("user", "I am Zoë 🙂"), ("assistant", first.response), ("user", "Who?")]
    messages = [{"role": role, "content": text} for role, text in turns]
    messages += [
        ollama_client.chat("m", messages, options=SHORT).message,
        {"role": "user", "content": "Sure?"},
    ]
    expected = ollama_client.chat("m", messages, options=SHORT)
    assert (third.response, third.prompt_eval_count) == (expected.message.content, expected.prompt_eval_count)


def test_a_context_that_was_cut_counts_from_its_first_whole_question():
    turns = [Turn(role, f"é{n}猫" * n) for n in range(4) for role in ("user", "assistant")]
    context = context_of(turns)
    assert turns_of(context) == turns
    for cut in range(len(context)):
        kept = turns_of(context[cut:])
        assert kept == turns[len(turns) - len(kept) :] and len(kept) % 2 == 0


def test_the_images_that_a_context_lacks_are_named(http, ollama_client):
    first = ollama_client.generate("m", "What?", images=[file_of(picture(1))], options=SHORT)
    reply = http.post("/api/generate", json={"prompt": "And?", "context": first.context, "options": SHORT})
    assert reply.headers["x-ignored-fields"] == "context.images"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_raw_prompt_meets_no_template(client, ollama_client):
    expected = client.completions.create(model="m", prompt="Once upon", max_tokens=8, temperature=0)
    reply = ollama_client.generate("m", "Once upon", raw=True, options=SHORT)
    assert (reply.response, reply.context) == (expected.choices[0].text, None)


@pytest.mark.parametrize(
    ("last", "expected"), [(None, (1.5, 64)), (8, (1.5, 8)), (-1, (1.5, 0)), (0, (1, 0))]
)
def test_the_penalty_counts_the_last_tokens(last, expected):
    sampling = job_of(messages=HELLO, options={"repeat_penalty": 1.5, "repeat_last_n": last}).sampling
    assert (sampling.repetition_penalty, sampling.repetition_window) == expected


def test_format_is_json_or_a_schema(ollama_client):
    schema = CITY_TOOL["function"]["parameters"]
    reply = ollama_client.chat("m", HELLO, format=schema, options={"num_predict": -1})
    assert reply.done_reason == "stop" and json.loads(reply.message.content)["city"] in ("Oslo", "Lima")
    assert ollama_client.generate("m", "Hello", format="json", options=SHORT).response.lstrip()[0] == "{"


def test_options_carry_the_sampling():
    options = {"temperature": 0.3, "top_k": 5, "top_p": 0.5, "min_p": 0.1, "seed": 7, "stop": ["x"]}
    options |= {"presence_penalty": 0.2, "frequency_penalty": 0.4}
    sampling = job_of(messages=HELLO, options={**options, "num_predict": 9.0, "repeat_penalty": 1.1}).sampling
    assert {name: getattr(sampling, name) for name in options} == options
    assert (sampling.max_tokens, sampling.repetition_penalty) == (9, 1.1)
    for limit in (-100, -2, -1, 0):
        sampling = job_of(
            messages=HELLO, options={"num_predict": limit, "seed": -1, "repeat_penalty": 0}
        ).sampling
        assert not any(map(sampling.HasField, ("max_tokens", "seed", "repetition_penalty")))
        assert (sampling.temperature, sampling.top_k, sampling.top_p) == (0.8, 40, 0.9)
        assert "temperature" in sampling.from_checkpoint


@pytest.mark.parametrize(("think", "effort"), [(None, ""), (False, "none"), (True, "medium"), ("low", "low")])
def test_think_is_the_reasoning_effort(think, effort):
    assert job_of(messages=HELLO, think=think).chat.reasoning_effort == effort
    assert job_of(GenerateRequest, prompt="Hello", think=think).chat.reasoning_effort == effort


def test_a_last_message_of_the_assistant_is_continued(http, ollama_client):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    expected = complete(http, calls.chat(messages=messages, continue_final_message=True))
    assert ollama_client.chat("m", messages, options=SHORT).prompt_eval_count == expected.usage.prompt_tokens


def test_results_find_their_calls_by_name_or_by_order():
    made = [{"function": {"name": name, "arguments": {"city": "Köln"}}} for name in ("sky", "sea", "sky")]
    results = [{"role": "tool", "content": name, "tool_name": name} for name in ("sea", "", "sky")]
    _, asked, *answers = job_of(
        messages=[*HELLO, {"role": "assistant", "tool_calls": made}, *results]
    ).chat.messages
    ids = [call.id for call in asked.tool_calls]
    assert len(set(ids)) == 3 and [answer.tool_call_id for answer in answers] == ids
    assert [answer.parts[0].text for answer in answers] == ["", "sea", "sky"]
    assert json.loads(asked.tool_calls[0].arguments) == {"city": "Köln"}


def test_schemas_as_the_clients_write_them_are_repaired():
    given = {"type": "", "required": None, "properties": {"type": {"type": "integer, string"}}}
    assert from_ollama(given) == {"properties": {"type": {"type": ["integer", "string"]}}}
    [tool] = job_of(messages=HELLO, tools=[{"type": "", "function": {"name": "now"}}]).chat.tools
    assert tool.name == "now"


def test_thinking_is_apart_and_only_whole_calls_are_sent():
    tokens = [
        Tokens(reasoning="Hm"),
        Tokens(tool_calls=[ToolCall(id="call_a", name="sky", arguments='{"city":')]),
        Tokens(tool_calls=[ToolCall(arguments='"Oslo"}', is_complete=True)]),
        Tokens(
            tool_calls=[ToolCall(id="call_b", name="sea", arguments="{", index=1)], finish_reason="length"
        ),
    ]
    log = [Event(started=Started()), *(Event(tokens=each) for each in tokens), Event(final=Final())]
    encoder = LineEncoder("job", Replies("m", is_chat=True))
    data = encoder.keep_alive + b"".join(encoder.encode(*entry) or b"" for entry in enumerate(log, 1))
    idle, thought, call, last = (
        ollama.ChatResponse.model_validate_json(x, strict=True) for x in data.splitlines()
    )
    assert (idle.message.content, thought.message.content, thought.message.thinking) == ("", "", "Hm")
    assert [each.function.arguments for each in call.message.tool_calls] == [{"city": "Oslo"}]
    assert (last.done_reason, last.message.tool_calls) == ("length", None)
    assert encoder.failure(Unavailable("gone")) == b'{"error":"gone"}\n'


def test_an_empty_request_loads_the_model(ollama_client):
    assert (
        ollama_client.chat("m").done_reason
        == ollama_client.generate("m", keep_alive="10m").done_reason
        == "load"
    )
    assert {ollama_client.generate("m", keep_alive=zero).done_reason for zero in (0, "0s", "0.0s")} == {
        "unload"
    }


def test_what_only_ollama_has_is_ignored_and_named(http):
    body = {"messages": HELLO, "keep_alive": "-1s", "format": "", "options": {**SHORT, "num_ctx": 8192.0}}
    reply = http.post("/api/chat", json=body)
    assert (reply.status_code, reply.headers["x-ignored-fields"]) == (200, "keep_alive, options.num_ctx")


def test_what_the_worker_ignored_is_named_as_the_request_has_it(http):
    body = {"messages": HELLO, "think": True, "format": {"type": "array", "uniqueItems": True}}
    reply = http.post("/api/chat", json={**body, "options": {**SHORT, "ignore_eos": True}})
    assert reply.headers["x-ignored-fields"] == "think, format.uniqueItems, options.ignore_eos"


def test_models_are_listed_shown_and_running(http, ollama_client, tiny_stack):
    [listed] = ollama.ListResponse.model_validate_json(http.get("/api/tags").text, strict=True).models
    [running] = ollama.ProcessResponse.model_validate_json(http.get("/api/ps").text, strict=True).models
    assert listed.model == running.model == f"{tiny_stack.model}:latest"
    assert listed.size == running.size > 0 and len(listed.digest) == 64 and running.size_vram == 0
    shown = ollama.ShowResponse.model_validate_json(http.post("/api/show", json={"name": listed.model}).text)
    assert shown == ollama_client.show(listed.model) and shown.capabilities == ["completion", "vision"]
    context = shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"]
    assert context == running.context_length == http.get("/v1/models").json()["data"][0]["max_model_len"]
    assert [int(number) for number in http.get("/api/version").json()["version"].split(".")] > [0, 9]
    assert http.head("/").status_code == http.head("/api/version").status_code == 200


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("generate", {"prompt": "x", "images": [base64.b64encode(b"no picture").decode()]}, 400, "image 1"),
        ("generate", {"prompt": "x", "images": ["/a/photo.png"]}, 400, "base64"),
        ("generate", {"prompt": "x", "raw": True, "system": "y"}, 400, "`raw`"),
        ("generate", {"prompt": "x", "context": [1]}, 400, "`context`"),
        ("generate", {"messages": HELLO}, 400, "/api/chat"),
        ("chat", {"prompt": "x"}, 400, "/api/generate"),
        ("chat", {"messages": HELLO, "format": "yaml"}, 400, "`format`"),
        ("chat", {"messages": HELLO, "options": {"temperature": "hot"}}, 400, "`options.temperature`"),
        ("pull", {"model": "llava"}, 404, "--model"),
        ("tags", {}, 405, "GET"),
    ],
)
def test_an_error_is_one_string_with_its_status(http, path, body, status, words):
    reply = http.post(f"/api/{path}", json=body)
    assert reply.status_code == status and words in reply.json()["error"]
