"""The official client and raw HTTP against a real stack."""

import asyncio
import base64
import json
import random
from typing import Literal

import openai
import pytest
from openai.types import Model
from PIL import Image
from pydantic import BaseModel, Field

from tests.gateway.calls import (
    CHAT,
    answer,
    chat,
    complete,
    data_url,
    error_of,
    file_of,
    http_client,
    image_part,
    joined,
    openai_client,
    picture,
    stream,
    user,
)


def test_a_conversation_with_images_gets_the_answer_that_transformers_gives(fp32_stack):
    from tests.support import oracle

    def conversation(system, part):
        return [
            {"role": system, "content": "Be brief."},
            user(part(1), "What is this?"),
            {"role": "assistant", "content": "Blocks."},
            user("And these?", part(2), part(3)),
        ]

    messages = conversation("system", lambda seed: {"type": "image", "image": picture(seed)})
    _, expected = oracle.generate(fp32_stack.model, messages, 8, detail="low")
    for role in ("system", "developer"):
        messages = conversation(role, lambda seed: image_part(seed, detail="low"))
        with http_client(fp32_stack.gateways[0]) as http:
            [choice] = complete(http, chat(messages=messages, logprobs=True)).choices
        assert [token.logprob for token in choice.logprobs.content] == pytest.approx(expected, abs=2e-3)


def test_the_official_client_gets_one_answer_whole_and_streamed(client):
    request = chat(image_part(4), "What is this?")
    whole = client.chat.completions.create(**request)
    assert whole.choices[0].message.content
    assert joined(client.chat.completions.create(**request, stream=True)) == whole.choices[0].message.content
    with client.chat.completions.stream(**request, logprobs=True) as events:
        [choice] = events.current_completion_snapshot.choices if list(events) else []
    assert (choice.message.content, len(choice.logprobs.content)) == (whole.choices[0].message.content, 8)

    # Programs send the reply's own message object back as history.
    history = [*request["messages"], whole.choices[0].message.model_dump(), user("More")]
    assert (
        client.chat.completions.create(**chat(messages=history)).usage.prompt_tokens
        > whole.usage.total_tokens
    )


async def test_the_async_client_streams_many_images_at_once_each_with_its_own_answer(tiny_stack):
    async def both_ways(seed):
        request = chat(image_part(seed), "What is this?")
        chunks = [chunk async for chunk in await client.chat.completions.create(**request, stream=True)]
        assert joined(chunks) == (await client.chat.completions.create(**request)).choices[0].message.content
        return joined(chunks)

    async with openai_client(tiny_stack.gateways[0], asynchronous=True) as client:
        assert len(set(await asyncio.gather(*map(both_ways, range(10, 16))))) > 1


def test_any_model_name_reaches_the_only_model_and_the_reply_names_it(tiny_stack, http, client):
    assert [Model.model_validate(m).id for m in http.get("/v1/models").json()["data"]] == [tiny_stack.model]
    assert client.models.retrieve(tiny_stack.model).id == tiny_stack.model
    for name in ("gpt-4o", tiny_stack.model, None):
        assert complete(http, chat(model=name)).model == tiny_stack.model


def test_a_stream_has_a_role_first_no_empty_deltas_and_usage_last(http):
    request = chat(image_part(5), "A question that is long enough to fill a block of the cache. " * 3)
    whole = complete(http, request)
    first, *middle, last = stream(http, {**request, "stream_options": {"include_usage": True}})
    assert first.choices[0].delta.role == "assistant"
    assert all(chunk.choices[0].delta.content for chunk in middle[:-1])
    assert [chunk.choices[0].finish_reason for chunk in middle] == [None] * (len(middle) - 1) + ["length"]
    assert all("usage" in chunk.model_fields_set and chunk.usage is None for chunk in [first, *middle])
    assert last.choices == []
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (whole.usage.prompt_tokens, 8)
    details = last.usage.prompt_tokens_details
    assert details.image_tokens == 16 < details.cached_tokens < last.usage.prompt_tokens
    assert all(chunk.choices for chunk in stream(http, request))


def test_detail_and_max_pixels_set_the_number_of_tiles(http):
    image = file_of(picture(6, (128, 128)))

    def tiles(options, **fields):
        usage = complete(http, chat(image_part(image, **options), max_tokens=1, **fields)).usage
        return usage.prompt_tokens_details.image_tokens / 16

    assert [tiles({"detail": name}) for name in ("low", "auto", "high", "original")] == [1, 5, 17, 17]
    assert tiles({"max_pixels": 64 * 64}) == tiles({}, max_pixels=64 * 64) == tiles({}, detail="low") == 1
    assert tiles({"detail": "auto"}, detail="low") == 5


def test_row_34_pixel_limits_are_taken_wherever_clients_put_them(http):
    def tiles(side, part=(), **fields):
        image = image_part(file_of(picture(6, (side, side)))) | dict(part)
        return (
            complete(http, chat(image, max_tokens=1, **fields)).usage.prompt_tokens_details.image_tokens / 16
        )

    more, fewer = {"min_pixels": 128 * 128, "max_pixels": 10**6}, {"max_pixels": 64 * 64}
    assert [tiles(64), tiles(64, more), tiles(64, **more), tiles(64, mm_processor_kwargs=more)] == [
        1,
        5,
        5,
        5,
    ]
    assert tiles(128, mm_processor_kwargs=fewer) == tiles(128, fewer, mm_processor_kwargs=more) == 1
    crossed = chat(image_part(1, min_pixels=9, max_pixels=8))
    assert "min_pixels" in error_of(http.post(CHAT, json=crossed), 400)["message"]


def test_an_image_option_that_cannot_apply_is_named_or_refused(http):
    reply = http.post(
        CHAT, json=chat(image_part(1, pages="1", dpi=300), max_tokens=1, mm_processor_kwargs={"x": 1})
    )
    assert (reply.status_code, reply.headers["x-ignored-fields"]) == (200, "mm_processor_kwargs.x, dpi")
    assert "last is page 1" in error_of(http.post(CHAT, json=chat(image_part(1, pages="2"))), 400)["message"]


def test_choices_are_seeded_and_stream_as_they_are_returned_whole(http):
    request = chat(n=3, temperature=2, seed=7, max_tokens=None, max_completion_tokens=12)
    whole, chunks = complete(http, request), stream(http, request)
    texts = [choice.message.content for choice in whole.choices]
    assert len(set(texts)) == 3 and whole.usage.completion_tokens == 36
    assert [joined(chunks, index) for index in range(3)] == texts
    assert answer(http, {**request, "seed": 8}) != texts[0]


def test_each_sampling_field_takes_effect(http):
    def text(**fields):
        return answer(http, chat(max_tokens=24, seed=1, **fields))

    greedy = text()
    assert text(temperature=2) != greedy
    for narrowest in ({"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}):
        assert text(temperature=2, **narrowest) == greedy
    assert text(temperature=2, top_k=-1) == text(temperature=2)
    assert text(repetition_penalty=0.05) != greedy
    assert text(frequency_penalty=-2, presence_penalty=-2) != greedy
    [choice] = complete(http, chat(logit_bias={"70": 100}, logprobs=True, top_logprobs=3)).choices
    assert len({token.token for token in choice.logprobs.content}) == 1
    assert all(len(token.top_logprobs) == 3 for token in choice.logprobs.content)
    assert (
        bytes(b for token in choice.logprobs.content for b in token.bytes).decode() == choice.message.content
    )


def test_joined_deltas_equal_the_whole_reply_for_any_stop_string_and_any_cut(http):
    """Field case 22."""
    request = chat("Tell a story.", max_tokens=24)
    full = answer(http, request)
    seeded = random.Random(0)
    starts = [seeded.randrange(len(full) - 6) for _ in range(10)]
    stops = [full[start : start + seeded.randint(2, 6)] for start in starts]
    for stop in [*stops, full[-3:] + "\0never"]:
        expected = (full.partition(stop)[0], "stop" if stop in full else "length")
        [choice] = complete(http, {**request, "stop": stop}).choices
        chunks = stream(http, {**request, "stop": [stop]})
        assert (choice.message.content, choice.finish_reason) == expected
        assert (joined(chunks), chunks[-1].choices[0].finish_reason) == expected
    # At this temperature the model writes stray bytes, so some cuts fall inside a character.
    for max_tokens in range(1, 9):
        noisy = chat(max_tokens=max_tokens, temperature=50, seed=3, stop=stops[0])
        assert joined(stream(http, noisy)) == answer(http, noisy)


def test_text_that_looks_like_an_image_tag_stays_text(http):
    """Field case 17."""

    def usage(*messages):
        return complete(http, chat(messages=list(messages), max_tokens=1)).usage

    for tag in ("<image>", "<fake_token_around_image>", "<end_of_utterance>"):
        question = f"What does {tag} mean?"
        earlier = [user("Hello"), {"role": "assistant", "content": question}]
        assert usage(user(question, image_part(7))).prompt_tokens_details.image_tokens == 16
        assert usage(*earlier, user(image_part(7))).prompt_tokens_details.image_tokens == 16
        assert usage(user(question)).prompt_tokens_details.image_tokens == 0
        assert usage(user(question)).prompt_tokens > usage(user("What does  mean?")).prompt_tokens + 1


def test_length_is_counted_in_tokens_after_images_expand(http):
    """Field case 21. The context has 4,096 positions, and the answer needs one."""
    noise = Image.frombytes("RGB", (700, 700), random.Random(0).randbytes(700 * 700 * 3))
    large_file = image_part(file_of(noise, "BMP"), detail="low")

    def request(num_tokens):
        return chat(large_file, "\1" * (num_tokens - overhead))  # a byte that merges with nothing

    overhead = complete(http, chat(large_file, "\1")).usage.prompt_tokens - 1
    assert overhead < 64
    for num_tokens in (4094, 4095):
        completion = complete(http, request(num_tokens))
        assert (completion.usage.prompt_tokens, completion.usage.total_tokens) == (num_tokens, 4096)
        assert completion.choices[0].finish_reason == "length"
    for num_tokens, streamed in ((4096, False), (4097, True)):
        error = error_of(http.post(CHAT, json={**request(num_tokens), "stream": streamed}), 400)
        assert error["code"] == "context_length_exceeded"
        assert str(num_tokens) in error["message"] and "4095" in error["message"]


class Item(BaseModel):
    name: str = Field(max_length=6)
    quantity: int = Field(ge=0, le=99)


class Receipt(BaseModel):
    currency: Literal["EUR", "¥"]
    items: list[Item] = Field(min_length=1, max_length=2)
    paid: bool | None


def test_parse_returns_a_pydantic_model(client):
    request = chat(image_part(8), "Read the receipt.", max_tokens=400, response_format=Receipt)
    message = client.chat.completions.parse(**request).choices[0].message
    assert isinstance(message.parsed, Receipt)
    assert list(json.loads(message.content)) == ["currency", "items", "paid"]


def test_json_object_gives_an_object(tiny_stack, http):
    from tokenizers import Tokenizer

    braces = map(Tokenizer.from_file(f"{tiny_stack.model}/tokenizer.json").token_to_id, "{}")
    request = chat(response_format={"type": "json_object"}, logit_bias=dict.fromkeys(braces, 100))
    assert json.loads(answer(http, request)) == {}


def test_a_schema_that_cannot_be_enforced_is_a_400(client):
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"type": "colour"}}}
    with pytest.raises(openai.BadRequestError, match="schema") as caught:
        client.chat.completions.create(**chat(response_format=schema), stream=True)
    assert caught.value.param == "response_format"


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (data_url(b"<html>not an image</html>"), "JPEG"),
        ("data:image/png;base64,@@@@", "base64"),
        ("upload:" + "0" * 64, "http://"),
        ("photo.jpg", "http://"),
    ],
)
def test_a_bad_image_is_a_400_that_says_which_and_why(http, url, cause, streamed):
    error = error_of(http.post(CHAT, json=chat(image_part(9), image_part(url), stream=streamed)), 400)
    assert error["code"] == "bad_image"
    assert "image 2" in error["message"] and cause in error["message"]


def test_a_pdf_is_read_inline_or_by_its_file_id(http, client):
    pdf = file_of(picture(1), "PDF", save_all=True, append_images=[picture(2), picture(3)])
    encoded = base64.b64encode(pdf).decode()
    file_id = client.files.create(file=("scan.pdf", pdf), purpose="user_data").id

    def read(**file):
        completion = complete(http, chat({"type": "file", "file": file}, "Summarise.", detail="low"))
        return completion.usage.prompt_tokens_details.image_tokens / 16, completion.choices[0].message.content

    inline = read(filename="scan.pdf", file_data=f"data:application/pdf;base64,{encoded}")
    assert inline[0] == 3
    assert read(file_data=encoded) == read(file_id=file_id) == inline
    assert read(file_id=file_id, pages="2-3")[0] == 2
    client.files.delete(file_id)
    gone = http.post(CHAT, json=chat({"type": "file", "file": {"file_id": file_id}}))
    assert file_id in error_of(gone, 400)["message"]
