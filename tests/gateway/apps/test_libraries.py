"""The frameworks that apps are built on, each used as its own manual shows, against a real stack.

The tiny model cannot choose to call, so calls are required, and small types make its answers end.
"""

import json
from typing import Literal

import pytest
from pydantic import BaseModel, ConfigDict

from tests.gateway import calls
from tests.gateway.calls import CITY_TOOL, file_of, image_part, openai_client, picture

pytestmark = pytest.mark.slow

CITIES = ("Oslo", "Lima")
# So that they call nothing but the stack.
OFFLINE = {
    "LANGSMITH_TRACING": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LITELLM_MODE": "PRODUCTION",  # reads no .env file
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "LITELLM_LOCAL_AUTOROUTER_PRESETS": "True",
    "LITELLM_LOCAL_BLOG_POSTS": "True",
    "LITELLM_LOCAL_POLICY_TEMPLATES": "True",
    "NO_PROXY": "127.0.0.1",
}


class Place(BaseModel):
    """Where the photo was taken."""

    model_config = ConfigDict(extra="forbid")

    city: Literal["Oslo", "Lima"]


@pytest.fixture(autouse=True)
def pointed_at_the_stack(monkeypatch, tiny_stack):
    addresses = {"OPENAI_BASE_URL": f"{tiny_stack.base_url}/v1", "OLLAMA_API_BASE": tiny_stack.base_url}
    for name, value in {**OFFLINE, **addresses, "OPENAI_API_KEY": "unused"}.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("use_responses_api", [False, True])
def test_langchain(http, use_responses_api):
    from langchain_core.messages import HumanMessage, ToolMessage
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="gpt-4o", temperature=0, max_tokens=100, use_responses_api=use_responses_api)
    question = HumanMessage(calls.user(image_part(1), "Where?")["content"])
    expected = calls.answer(http, calls.chat(image_part(1), "Where?", max_tokens=100))
    assert "".join(chunk.text for chunk in model.stream([question])) == expected
    for method in ("json_schema", "function_calling"):
        assert model.with_structured_output(Place, method=method).invoke([question]).city in CITIES
    reply = model.bind_tools([CITY_TOOL], tool_choice="weather").invoke([question])
    [call] = reply.tool_calls
    assert call["name"] == "weather" and call["args"]["city"] in CITIES
    answer = model.bind_tools([CITY_TOOL]).invoke(
        [question, reply, ToolMessage("Rain", tool_call_id=call["id"])]
    )
    assert (
        answer.text
        and answer.usage_metadata["input_tokens"] > model.invoke([question]).usage_metadata["input_tokens"]
    )


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses"])
async def test_pydantic_ai(api):
    from pydantic_ai import Agent, BinaryContent, NativeOutput

    question = ["Where?", BinaryContent(file_of(picture(2)), media_type="image/png")]
    for output_type in (Place, NativeOutput(Place)):
        agent = Agent(
            f"{api}:gpt-4o", output_type=output_type, model_settings={"temperature": 0, "max_tokens": 300}
        )
        first = await agent.run(question)
        async with agent.run_stream("And now?", message_history=first.all_messages()) as second:
            assert {first.output.city, (await second.get_output()).city} <= set(CITIES)


@pytest.mark.parametrize("is_streamed", [False, True])
async def test_openai_agents(tiny_stack, is_streamed):
    from agents import Agent, ModelSettings, OpenAIResponsesModel, Runner, function_tool

    asked = []

    @function_tool
    def weather(city: Literal["Oslo", "Lima"]) -> str:
        """The weather in a city."""
        asked.append(city)
        return "Rain"

    async def run(question, **options):
        if not is_streamed:
            return await Runner.run(agent, question, **options)
        result = Runner.run_streamed(agent, question, **options)
        assert [event async for event in result.stream_events()]
        return result

    settings = ModelSettings(temperature=0, max_tokens=300, tool_choice="weather")
    model = OpenAIResponsesModel("gpt-4o", openai_client(tiny_stack.gateways[0], asynchronous=True))
    agent = Agent(
        "Guide", instructions="Help", tools=[weather], output_type=Place, model=model, model_settings=settings
    )
    first = await run("Where does it rain?")
    second = await run("And tomorrow?", previous_response_id=first.last_response_id)
    assert len(asked) == 2 and {*asked, first.final_output.city, second.final_output.city} <= set(CITIES)
    assert second.raw_responses[0].usage.input_tokens > first.raw_responses[0].usage.input_tokens


@pytest.mark.parametrize("provider", ["openai", "ollama_chat"])
def test_litellm(http, tiny_stack, provider):
    import litellm

    base = tiny_stack.base_url + ("/v1" if provider == "openai" else "")
    request = calls.chat(image_part(3), "Where?")
    through = {**request, "model": f"{provider}/any", "api_base": base}
    chunks = litellm.completion(**through, stream=True)
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == calls.answer(http, request)
    through["max_tokens"] = 100
    typed = litellm.completion(**through, response_format=Place).choices[0].message.content
    assert Place.model_validate_json(typed).city in CITIES
    if provider == "openai":
        choice = {"type": "function", "function": {"name": "weather"}}
        [call] = (
            litellm.completion(**through, tools=[CITY_TOOL], tool_choice=choice).choices[0].message.tool_calls
        )
        assert json.loads(call.function.arguments)["city"] in CITIES
        response = litellm.responses(
            "Hello", "openai/any", max_output_tokens=16, temperature=0, api_base=base
        )
        assert response.output_text == calls.answer(http, calls.chat(max_tokens=16))
