"""Function calls through /v1/responses, on a real stack."""

import json
import re

import pytest
from openai.types.responses import ResponseItemList

from tests.gateway import calls
from tests.gateway.calls import CITY_TOOL, complete
from tests.gateway.openai.response_calls import ask, assert_same, checked, image, respond, streamed

TOOL = {"type": "function", **CITY_TOOL["function"]}


def test_a_function_is_called_and_its_result_may_be_an_image(http):
    choice = {"type": "function", "name": TOOL["name"]}
    body = ask("Weather?", tools=[TOOL], tool_choice=choice, max_output_tokens=200)
    events = streamed(http, body)
    first = events[-1].response
    [call] = first.output
    assert (first.status, call.status, call.name) == ("completed", "completed", TOOL["name"])
    assert json.loads(call.arguments)["city"] in ("Oslo", "Lima")
    assert "".join(event.delta for event in events if event.type.endswith("delta")) == call.arguments

    result = {"type": "function_call_output", "call_id": call.call_id, "output": [image(10)]}
    made = {"id": call.call_id, "function": {"name": call.name, "arguments": call.arguments}}
    messages = [
        calls.user("Weather?"),
        {"role": "assistant", "tool_calls": [made]},
        {"role": "tool", "tool_call_id": call.call_id, "content": [calls.image_part(10)]},
    ]
    expected = complete(http, calls.chat(messages=messages))
    assert_same(respond(http, ask(input=[result], previous_response_id=first.id)), expected)
    assert_same(respond(http, ask(input=[*body["input"], call.to_dict(), result])), expected)


def test_allowed_tools_narrow_the_choice(http):
    tools = [{**TOOL, "name": name} for name in ("first", "second")]
    for name in ("first", "second"):
        choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": name}]}
        body = ask(tools=tools, tool_choice=choice, parallel_tool_calls=False, max_output_tokens=200)
        assert [call.name for call in respond(http, body).output] == [name]


NAMESPACE = {"type": "namespace", "name": "mcp__sky", "description": "The sky.", "tools": [TOOL]}
ONE_CALL = {"tool_choice": "required", "parallel_tool_calls": False, "max_output_tokens": 200}


@pytest.mark.parametrize("is_an_item", [False, True])
def test_a_function_of_a_namespace_is_called_by_both_names(http, is_an_item):
    body = ask(tools=[NAMESPACE], **ONE_CALL)
    if is_an_item:
        body["input"].insert(0, {"type": "additional_tools", "role": "developer", "tools": body.pop("tools")})
    events = streamed(http, body)
    first = events[-1].response
    [call] = checked(http.get(f"/v1/responses/{first.id}")).output
    assert first.output == [call] and (call.namespace, call.name) == ("mcp__sky", "weather")
    assert {event.item.namespace for event in events if "output_item" in event.type} == {"mcp__sky"}

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain"}
    made = {"id": call.call_id, "function": {"name": "mcp__sky.weather", "arguments": call.arguments}}
    messages = [{"role": "assistant", "tool_calls": [made]}, {"role": "tool", "content": "Rain"}]
    expected = complete(http, calls.chat(messages=[calls.user("Hello"), *messages]))
    assert_same(respond(http, ask(input=[result], previous_response_id=first.id)), expected)
    assert_same(respond(http, ask(input=[*ask()["input"], {"id": call.id}, result])), expected)


def test_a_choice_tells_apart_functions_of_one_name(http):
    tools = [NAMESPACE, NAMESPACE | {"name": "sea"}, TOOL]
    for namespace in (None, "sea"):
        choice = {"type": "function", "name": "weather", "namespace": namespace}
        [call] = respond(http, ask(tools=tools, **ONE_CALL | {"tool_choice": choice})).output
        assert (call.namespace, call.name) == (namespace, "weather")


def test_a_custom_tool_gets_free_text(http, client):
    grammar = {"type": "grammar", "syntax": "regex", "definition": 'a"\\n[0-9]{2}'}
    tools = [{"type": "custom", "name": "patch", "format": grammar}]
    events = streamed(http, ask(tools=tools, **ONE_CALL))
    [call] = (first := events[-1].response).output
    assert (call.type, call.name) == ("custom_tool_call", "patch") and re.fullmatch(
        'a"\n[0-9]{2}', call.input
    )
    assert "".join(event.delta for event in events if event.type.endswith("delta")) == call.input

    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Done"}
    second = respond(http, ask(input=[result], previous_response_id=first.id, tools=tools))
    _, made, answered = client.responses.input_items.list(second.id, order="asc")
    assert (made.input, answered.type, answered.output) == (call.input, result["type"], "Done")


def test_the_input_is_listed_page_by_page_and_counted(http, client):
    first = respond(http, ask(image(1), "One", instructions="Be brief"))
    asked = {"model": "m", "input": "Two", "previous_response_id": first.id, "instructions": "Be long"}
    second = respond(http, asked | {"max_output_tokens": 1})
    ResponseItemList.model_validate_json(http.get(f"/v1/responses/{second.id}/input_items").text, strict=True)
    items = list(client.responses.input_items.list(second.id, limit=2))
    assert [item.content[-1].text for item in items] == ["Two", first.output_text, "One"]
    assert items[2].content[0].type == "input_image"
    assert client.responses.input_tokens.count(**asked).input_tokens == second.usage.input_tokens


def test_a_formats_description_reaches_the_model(client):
    def count(**more):
        wanted = {"type": "json_schema", "name": "a", "schema": TOOL["parameters"], **more}
        return client.responses.input_tokens.count(
            model="m", input="Hi", text={"format": wanted}
        ).input_tokens

    assert count(description="Where it rains the most") > count()
