"""Tool calls and reasoning through every door of a real stack, and across a worker's death."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest
import tokenizers

from intarsia import Client
from tests.gateway.calls import (
    anthropic_client,
    batch_file,
    batch_results,
    chat,
    complete,
    http_client,
    image_part,
    openai_client,
    start_batch,
    stream,
    unfinished_job,
    wait_for_batch,
    wait_for_job,
)
from tests.reliability.rig import Rig
from tests.support.tool_models import tagged_model, template, tool

pytestmark = pytest.mark.slow

TOOLS = [
    tool("weather", city={"enum": ["Zürich", "Rome"]}, note={"type": "string", "maxLength": 20}),
    tool("count", number={"type": "integer", "minimum": 1, "maximum": 99}),
]
SCHEMAS = {each["function"]["name"]: each["function"]["parameters"] for each in TOOLS}
WEATHER = {"type": "function", "function": {"name": "weather"}}


@pytest.fixture(scope="module")
def module_rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tools")
    (folder / "own.jinja").write_text(template("json", "asked"))
    model = tagged_model(folder / "model")
    with Rig(model, gateways=1, chat_template=folder / "own.jinja") as rig:
        yield rig


@pytest.fixture
def client(rig):
    with openai_client(rig.gateways[0]) as client:
        yield client


@pytest.fixture
def http(rig):
    with http_client(rig.gateways[0]) as http:
        yield http


@pytest.fixture
def bias(rig):
    """The tiny model has no wishes of its own, so tests lead it by `logit_bias`."""
    tokenizer = tokenizers.Tokenizer.from_file(f"{rig.model}/tokenizer.json")
    return lambda biases: {tokenizer.token_to_id(token): value for token, value in biases.items()}


@pytest.fixture
def thought_and_call(bias):
    leading = bias({"</think>": 8, "<tool_call>": 100, "<think>": -100})
    options = {"max_tokens": 1500, "temperature": 1, "seed": 1, "reasoning_effort": "low"}
    return {"tools": TOOLS, "parallel_tool_calls": False, "logit_bias": leading, **options}


def calls_of(message):
    """Checked against their schemas."""
    found = [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls]
    for name, arguments in found:
        jsonschema.validate(arguments, SCHEMAS[name])
    return found


def test_every_door_gives_the_same_thought_and_call(rig, client, http, thought_and_call):
    body = chat("Hi", **thought_and_call)
    whole = complete(http, body)
    (choice,) = whole.choices
    expected = choice.message.reasoning_content, calls_of(choice.message)
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None) and all(expected)
    assert 0 < whole.usage.completion_tokens_details.reasoning_tokens < whole.usage.completion_tokens

    with client.chat.completions.stream(**body, stream_options={"include_usage": True}) as events:
        streamed = events.get_final_completion()
    assert streamed.usage.completion_tokens_details == whole.usage.completion_tokens_details
    job = wait_for_job(http, http.post("/v1/jobs", json=body).json()["id"], "completed")
    outputs, _ = batch_results(client, wait_for_batch(client, start_batch(client, batch_file({"a": body}))))
    for reply in (streamed.to_dict(), job, outputs["a"]["response"]["body"]):
        message = openai.types.chat.ChatCompletionMessage.model_validate(reply["choices"][0]["message"])
        assert (message.reasoning_content, calls_of(message)) == expected
        assert reply["choices"][0]["finish_reason"] == "tool_calls"

    with Client(rig.base_url) as by_gateway:
        for jobs in (rig.jobs, by_gateway):
            result = jobs.wait(jobs.submit("Hi", **thought_and_call))
            (call,) = result.tool_calls
            assert (result.reasoning, [(call.name, json.loads(call.arguments))]) == expected
            deltas = list(jobs.stream(result.id))
            assert "".join(delta.reasoning for delta in deltas) == result.reasoning
            assert "".join(piece.arguments for d in deltas for piece in d.tool_calls) == call.arguments


def test_a_reply_goes_back_with_its_result_and_the_results_image_is_seen(rig, client):
    first = chat("Hi", tools=TOOLS, tool_choice=WEATHER, max_tokens=200)
    message = client.chat.completions.create(**first).choices[0].message

    def answer(seed):
        result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": [image_part(seed)]}
        body = chat(messages=[*first["messages"], message, result], tools=TOOLS, tool_choice="none")
        reply = client.chat.completions.with_raw_response.create(**body, logprobs=True)
        assert "x-ignored-fields" not in reply.headers
        return reply.parse()

    one, other = answer(1), answer(2)
    assert one.usage.prompt_tokens_details.image_tokens > 0
    assert one.choices[0].logprobs != other.choices[0].logprobs
    assert one.choices[0].logprobs == answer(1).choices[0].logprobs

    with Client(rig.base_url) as by_gateway:
        calls = rig.jobs.wait(rig.jobs.submit("Hi", tools=TOOLS, tool_choice=WEATHER)).tool_calls
        result = {"role": "tool", "tool_call_id": calls[0].id, "content": [image_part(1)]}
        history = [*first["messages"], {"role": "assistant", "tool_calls": calls}, result]
        for jobs in (rig.jobs, by_gateway):
            found = jobs.wait(jobs.submit(history, tools=TOOLS, tool_choice="none", max_tokens=8))
            assert found.text == one.choices[0].message.content


def test_the_clients_typed_helpers_parse_a_call_and_an_answer_after_a_thought(client, thought_and_call, bias):
    class Colour(pydantic.BaseModel):
        name: Literal["red", "green"]

    body = chat("Hi", **thought_and_call) | {"tools": [openai.pydantic_function_tool(Colour)]}
    message = client.chat.completions.parse(**body).choices[0].message
    assert isinstance(message.tool_calls[0].function.parsed_arguments, Colour)
    del body["tools"]
    body["logit_bias"] |= bias({"</think>": 3})  # or the thought may end before it begins
    message = client.chat.completions.parse(**body, response_format=Colour).choices[0].message
    assert isinstance(message.parsed, Colour) and message.reasoning_content


def test_a_cut_keeps_the_calls_that_ended_and_no_other(http, bias):
    body = chat("Hi", tools=TOOLS, tool_choice="required", max_tokens=400, n=2, temperature=1, seed=5)
    body["logit_bias"] = bias({"<think>": -100, "<|im_end|>": -100, "<|endoftext|>": -100})
    choices, chunks = complete(http, body).choices, stream(http, body)
    ids = [call.id for choice in choices for call in choice.message.tool_calls]
    assert len(set(ids)) == len(ids) >= 4
    for choice in choices:
        own = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        texts = {}
        for piece in (piece for each in own for piece in each.delta.tool_calls or ()):
            texts[piece.index] = texts.get(piece.index, "") + piece.function.arguments
        assert choice.finish_reason == own[-1].finish_reason == "length"
        ended = [json.loads(texts.pop(index)) for index in range(len(choice.message.tool_calls))]
        assert ended == [arguments for _, arguments in calls_of(choice.message)]
        for text in texts.values():
            with pytest.raises(json.JSONDecodeError):
                json.loads(text)


def test_a_thought_and_a_call_go_on_after_a_kill(rig, client):
    (victim,), long = (
        rig.workers,
        [tool("write", text={"type": "string", "minLength": 150, "maxLength": 150})],
    )
    body = chat("Hi", tools=long, tool_choice="required", parallel_tool_calls=False, max_tokens=800)
    thinking = {"prompt": "Hi", "reasoning_effort": "high", "max_tokens": 120}

    def streamed():
        with client.chat.completions.stream(**body) as events:
            return events.get_final_completion().choices[0]

    victim.set_fault(action="freeze", tokens=70)
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(streamed)
        calling = unfinished_job(rig, rig.model)
        thought = rig.submit(thinking)
        rig.wait_for_claims(calling, thought)
        spare = rig.add("worker")
        for job in (calling, thought):
            rig.wait_for_tokens(job, 70)
        begun = rig.logged(calling).choices[0].unfinished_call
        assert begun.arguments.startswith('{"text": "') and rig.logged(thought).reasoning
        victim.kill()
        (call,) = reply.result().message.tool_calls

    assert (call.id, call.function.name) == (begun.id, "write")
    assert call.function.arguments == streamed().message.tool_calls[0].function.arguments
    assert len(json.loads(call.function.arguments)["text"]) == 150
    resumed, undisturbed = rig.jobs.wait(thought), rig.jobs.wait(rig.submit(thinking))
    assert (resumed.reasoning, resumed.text) == (undisturbed.reasoning, "")
    assert resumed.usage.reasoning_tokens == 120
    assert rig.finisher(calling) == rig.finisher(thought) == spare.pid


def test_a_message_and_a_completion_go_on_after_a_kill(rig, client, bias):
    (victim,), messages = rig.workers, anthropic_client(rig.gateways[0]).messages
    schema = tool("write", text={"type": "string", "minLength": 150, "maxLength": 150})["function"][
        "parameters"
    ]
    leading = {"logit_bias": bias({"</think>": 8, "<think>": -100}), "temperature": 1, "seed": 1}
    asked = {"model": "m", "max_tokens": 1500, "messages": chat("Hi")["messages"], "extra_body": leading}
    asked |= {"tools": [{"name": "write", "input_schema": schema}], "thinking": {"type": "adaptive"}}
    asked |= {"tool_choice": {"type": "tool", "name": "write"}}
    text = {"model": "m", "prompt": "Once upon", "max_tokens": 120, "temperature": 0}

    victim.set_fault(action="freeze", tokens=70)
    with messages.stream(**asked) as events, client.completions.create(**text, stream=True) as chunks:
        jobs = [each.response.headers["x-request-id"] for each in (events, chunks)]
        spare = rig.add("worker")
        for job in jobs:
            rig.wait_for_tokens(job, 70)
        victim.kill()
        thought, call = (message := events.get_final_message()).content
        completed = "".join(chunk.choices[0].text for chunk in chunks)

    assert [rig.finisher(job) for job in jobs] == [spare.pid] * 2
    assert completed == client.completions.create(**text).choices[0].text
    same_thought, same_call = messages.create(**asked).content
    assert thought.thinking and thought == same_thought and message.stop_reason == "tool_use"
    assert call.input == same_call.input and len(call.input["text"]) == 150
