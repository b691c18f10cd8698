"""Tools sent to a model whose template has none, and requests for tools that make no sense."""

import json

import pytest

from intarsia.errors import InvalidRequest
from intarsia.jobs.tools import MAX_TOOLS
from tests.gateway.calls import CHAT, chat, complete, image_part
from tests.support.tool_models import call, tool
from tests.worker.text.answers import job_of

COLOUR = tool("colour", name={"enum": ["red", "green"]})


def test_under_auto_dozens_of_loose_tools_change_nothing_and_are_named(http):
    tools = [tool(f"tool_{number}", query={"type": "str", "required": True}) for number in range(60)]
    reply, plain = http.post(CHAT, json=chat("hi", tools=tools)), complete(http, chat("hi"))
    assert reply.headers["x-ignored-fields"] == "tools"
    assert reply.json()["choices"][0]["message"]["content"] == plain.choices[0].message.content
    assert reply.json()["usage"]["prompt_tokens"] == plain.usage.prompt_tokens
    with http.stream("POST", CHAT, json=chat("hi", tools=tools, stream=True)) as streamed:
        assert streamed.headers["x-ignored-fields"] == "tools"


@pytest.mark.parametrize("choice", ["required", {"type": "function", "function": {"name": "colour"}}])
def test_a_call_that_is_demanded_is_made(client, choice):
    body = chat(image_part(1), "Which?", tools=[COLOUR], tool_choice=choice, parallel_tool_calls=False)
    (answer,) = client.chat.completions.create(**body | {"max_tokens": 100}).choices
    (made,) = answer.message.tool_calls
    assert (answer.finish_reason, answer.message.content, made.function.name) == (
        "tool_calls",
        None,
        "colour",
    )
    assert json.loads(made.function.arguments) in ({"name": "red"}, {"name": "green"})


def earlier(arguments, role="assistant"):
    made = call("colour") | {"function": {"name": "colour", "arguments": arguments}}
    return {"messages": [{"role": role, "content": "", "tool_calls": [made]}]}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": [COLOUR], "tool_choice": "sometimes"}, "tool_choice.type"),
        ({"tools": [COLOUR], "tool_choice": {"type": "function", "function": {"name": "b"}}}, "tool_choice"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type"),
        ({"tools": [COLOUR], "tool_choice": "required", "continue_final_message": True}, "tool_choice"),
        ({"tools": [tool("")]}, "tools[0].function.name"),
        ({"tools": [COLOUR, tool('a"<b>')]}, "tools[1].function.name"),
        ({"tools": [COLOUR] * (MAX_TOOLS + 1)}, "tools"),
        ({"tools": [tool("a", description="x" * 2**20)]}, "tools"),
        ({"reasoning_effort": "some"}, "reasoning_effort"),
        (earlier("red"), "messages[0].tool_calls[0].function.arguments"),
        (earlier("[]"), "messages[0].tool_calls[0].function.arguments"),
        (earlier("{}", role="user"), "messages[0].tool_calls"),
    ],
)
def test_a_request_that_makes_no_sense_is_refused_by_name(fields, param):
    with pytest.raises(InvalidRequest) as caught:
        job_of(**fields)
    assert caught.value.param == param
