"""/v1/completions through OpenAI's client, on a real stack."""

import json

import pytest
from openai.types import Completion

from intarsia.spans import encode_span
from tests.gateway.calls import CITY_TOOL, chat, complete, error_of
from tests.runtime.models.helpers import render, tiny_family

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client calls this API old

GREEDY = {"model": "gpt-3.5-turbo-instruct", "temperature": 0}


def test_a_chats_own_prompt_gets_the_chats_answer(client, http, tiny_stack):
    import transformers

    messages = chat()["messages"]
    text = transformers.AutoProcessor.from_pretrained(tiny_stack.model).apply_chat_template(
        messages, add_generation_prompt=True
    )
    expected = complete(http, chat(logprobs=True, max_tokens=16))
    for prompt in (text, render(tiny_family("idefics3"), messages)[0]):
        reply = client.completions.with_raw_response.create(prompt=prompt, logprobs=2, **GREEDY)
        completion = Completion.model_validate_json(reply.text, strict=True)
        [choice], entries = completion.choices, expected.choices[0].logprobs.content
        assert choice.text == "".join(choice.logprobs.tokens) == "".join(entry.token for entry in entries)
        assert choice.logprobs.token_logprobs == pytest.approx([entry.logprob for entry in entries])
        assert {len(top) for top in choice.logprobs.top_logprobs} == {2}
        assert completion.usage.prompt_tokens == expected.usage.prompt_tokens


@pytest.mark.parametrize("more", [{"echo": True}, {"logprobs": 0}])
def test_several_prompts_are_answered_in_order_whole_or_streamed(client, more):
    prompts, options = ["One", "Two cats"], {"n": 2, "max_tokens": 5, **GREEDY, **more}
    whole = client.completions.create(prompt=prompts, **options, extra_headers={"Idempotency-Key": str(more)})
    alone = [client.completions.create(prompt=prompt, **options).choices[0].text for prompt in prompts]
    assert [(each.index, each.text) for each in whole.choices] == [(at, alone[at // 2]) for at in range(4)]
    assert alone[1].startswith("Two cats") == ("echo" in more)

    *chunks, last = client.completions.create(
        prompt=prompts, stream=True, stream_options={"include_usage": True}, **options
    )
    assert last.usage.total_tokens == whole.usage.total_tokens and last.usage.completion_tokens == 20
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert ("".join(each.text for each in own), own[-1].finish_reason) == (choice.text, "length")
        if choice.logprobs:
            assert [at for each in own for at in each.logprobs.text_offset] == choice.logprobs.text_offset


def test_a_schema_holds_the_text(client):
    schema = {"structured_outputs": {"json": CITY_TOOL["function"]["parameters"]}}
    completion = client.completions.create(prompt="JSON:", max_tokens=99, extra_body=schema, **GREEDY)
    assert json.loads(completion.choices[0].text)["city"] in ("Oslo", "Lima")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"prompt": "a", "suffix": "b"}, "`suffix`"),
        ({"prompt": "a", "best_of": 2}, "`best_of`"),
        ({"prompt": "a", "echo": True, "logprobs": 1}, "`echo`"),
        ({"prompt": "a", "guided_choice": ["b"]}, "`guided_choice`"),
        ({"prompt": ["a", "<image>"]}, "only a chat"),
        ({"prompt": []}, "no tokens"),
        ({"messages": chat()["messages"]}, "/v1/chat/completions"),
    ],
)
def test_what_would_be_answered_wrongly_is_refused(http, fields, words):
    assert words in error_of(http.post("/v1/completions", json=fields), 400)["message"]


def test_token_ids_name_no_image(http):
    span = encode_span("upload:0", tiny_family("idefics3").span_start_id)
    assert "the model's ids" in error_of(http.post("/v1/completions", json={"prompt": span}), 400)["message"]
