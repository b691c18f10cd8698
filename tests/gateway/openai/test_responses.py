"""/v1/responses on a real stack. A chat completion of the same conversation is the oracle."""

import base64
from itertools import groupby

import openai
import pytest
from pydantic import BaseModel

from testbed.image_origin import image_origin
from tests.gateway import calls
from tests.gateway.calls import complete, data_url, error_of, file_of, held_origin, picture
from tests.gateway.openai.response_calls import (
    RESPONSES,
    ask,
    assert_same,
    checked,
    events_of,
    finished,
    image,
    replayed,
    respond,
    streamed,
)

SEARCH = {"type": "web_search", "search_context_size": "low"}


def test_text_images_and_files_are_read_as_in_a_chat(http, client):
    pdf = file_of(picture(2), "PDF")
    uploaded = client.files.create(file=("a.png", file_of(picture(3))), purpose="user_data")
    parts = [
        image(1),
        {"type": "input_file", "filename": "a.pdf", "file_data": base64.b64encode(pdf).decode(), "dpi": 72},
        {"type": "input_image", "file_id": uploaded.id, "detail": "low"},
    ]
    response = respond(http, ask(*parts, "Compare", instructions="Be brief", metadata={"job": "7"}))
    same = [calls.image_part(1), calls.image_part(pdf, dpi=72), calls.image_part(3, detail="low"), "Compare"]
    messages = [{"role": "system", "content": "Be brief"}, calls.user(*same)]
    assert_same(response, complete(http, calls.chat(messages=messages)))
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert (response.instructions, response.metadata) == ("Be brief", {"job": "7"})
    assert checked(http.get(f"{RESPONSES}/{response.id}")) == response


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_text_file_is_text(http, client, encoding):
    text = "name,price\ncafé crème,3 €\n"
    data, expected = text.encode(encoding), complete(http, calls.chat(text, "Sum"))
    uploaded = client.files.create(file=("menu.csv", data), purpose="user_data")
    for source in (
        {"file_data": f"data:text/csv;base64,{base64.b64encode(data).decode()}"},
        {"file_data": base64.b64encode(data).decode(), "filename": "menu.csv"},
        {"file_id": uploaded.id},
    ):
        assert_same(respond(http, ask({"type": "input_file", **source}, "Sum")), expected)


def test_a_stream_builds_the_response_and_can_be_read_again_from_any_event(http):
    body = ask(image(4), "Describe", top_logprobs=2)
    events = streamed(http, body)
    assert [name for name, _ in groupby(event.type.removeprefix("response.") for event in events)] == [
        "created",
        "in_progress",
        "output_item.added",
        "content_part.added",
        "output_text.delta",
        "output_text.done",
        "content_part.done",
        "output_item.done",
        "incomplete",
    ]
    assert events[2].item.content == [] and events[3].part.text == ""
    final, deltas = events[-1].response, [event for event in events if event.type.endswith("delta")]
    assert "".join(event.delta for event in deltas) == final.output_text == respond(http, body).output_text
    assert len(final.output[0].content[0].logprobs) == 8
    assert checked(http.get(f"{RESPONSES}/{final.id}")) == final
    assert replayed(http, final.id) == events
    assert replayed(http, final.id, starting_after=3) == events[4:]


def test_the_official_client_parses_typed_output(client):
    class Verdict(BaseModel):
        is_cat: bool

    request = {**ask(image(5), "Cat?", max_output_tokens=200), "text_format": Verdict}
    whole = client.responses.parse(**request)
    with client.responses.stream(**request) as stream:
        assert stream.get_final_response().output_parsed == whole.output_parsed
    assert whole.status == "completed" and isinstance(whole.output_parsed, Verdict)


def test_a_follow_up_sees_the_earlier_images_and_not_the_earlier_instructions(http):
    first = respond(http, ask(image(6), "Describe", instructions="Only for the first"))
    second = respond(http, ask("And then?", previous_response_id=first.id))
    third = respond(http, ask(image(7), "This?", previous_response_id=second.id, instructions="Third"))
    messages = [
        {"role": "system", "content": "Third"},
        calls.user(calls.image_part(6), "Describe"),
        {"role": "assistant", "content": first.output_text},
        calls.user("And then?"),
        {"role": "assistant", "content": second.output_text},
        calls.user(calls.image_part(7), "This?"),
    ]
    assert_same(second, complete(http, calls.chat(messages=messages[1:4])))
    assert_same(third, complete(http, calls.chat(messages=messages)))
    for earlier in (first.output[0].to_dict(), {"type": "item_reference", "id": first.output[0].id}):
        items = [*ask(image(6), "Describe")["input"], earlier, {"role": "user", "content": "And then?"}]
        assert respond(http, ask(input=items)).output_text == second.output_text


def test_a_follow_up_is_about_the_picture_that_a_link_showed_then(http):
    shown = [file_of(picture(8))]
    with image_origin(lambda _: shown[0]) as base:
        first = respond(http, ask({"type": "input_image", "image_url": f"{base}/camera"}, "Describe"))
        shown[0] = file_of(picture(9))
        second = respond(http, ask("More", previous_response_id=first.id, top_logprobs=1))

    def logprob_about(seed):
        turns = [
            calls.user(calls.image_part(seed), "Describe"),
            {"role": "assistant", "content": first.output_text},
        ]
        completion = complete(http, calls.chat(messages=[*turns, calls.user("More")], logprobs=True))
        return pytest.approx(completion.choices[0].logprobs.content[0].logprob, abs=1e-4)

    assert logprob_about(8) == second.output[0].content[0].logprobs[0].logprob != logprob_about(9)


def test_a_background_response_outlives_its_request_and_can_be_cancelled(http, client):
    with held_origin(file_of(picture(11))) as origin:
        body = ask({"type": "input_image", "image_url": origin.url}, "Describe", background=True)
        with http.stream("POST", RESPONSES, json={**body, "stream": True}) as reply:
            kept = next(events_of(reply)).response
        dropped = respond(http, body)
        assert {kept.status, dropped.status} <= {"queued", "in_progress"}
        too_soon = http.post(RESPONSES, json=ask(previous_response_id=kept.id))
        assert "not finished" in error_of(too_soon, 400)["message"]
        assert [client.responses.cancel(dropped.id).status for _ in range(2)] == ["cancelled"] * 2
        origin.release.set()
        assert_same(finished(http, kept.id), complete(http, calls.chat(calls.image_part(11), "Describe")))
    assert replayed(http, kept.id)[1].type == "response.queued"


def test_a_bad_image_is_a_400_or_in_the_background_a_failed_response(http, client):
    body = ask({"type": "input_image", "image_url": data_url(b"no picture")})
    for stream in (False, True):
        assert error_of(http.post(RESPONSES, json={**body, "stream": stream}), 400)["code"] == "bad_image"
    *_, error, last = streamed(http, {**body, "background": True})
    assert (error.code, last.type, last.response.error.code) == (
        "bad_image",
        "response.failed",
        "invalid_image",
    )
    with pytest.raises(openai.APIError, match="image 1"):
        list(client.responses.retrieve(last.response.id, stream=True))
    follow_up = http.post(RESPONSES, json=ask(previous_response_id=last.response.id))
    assert "failed" in error_of(follow_up, 400)["message"]


def test_only_a_stored_response_can_be_read_or_continued(http, client):
    deleted, job_id = respond(http, ask(image(12))).id, complete(http, calls.chat()).id
    follow_up = respond(http, ask(previous_response_id=deleted))
    client.responses.delete(deleted)
    for gone in (deleted, respond(http, ask(store=False)).id, job_id, job_id.replace("job", "resp"), "x"):
        error_of(http.get(f"{RESPONSES}/{gone}"), 404)
        refusal = error_of(http.post(RESPONSES, json=ask(previous_response_id=gone)), 400)
        assert (refusal["code"], refusal["param"]) == ("previous_response_not_found", "previous_response_id")
    error_of(http.get(f"/v1/jobs/{deleted.replace('resp', 'job')}"), 404)
    assert respond(http, ask(previous_response_id=follow_up.id)).usage.input_tokens_details.image_tokens


def test_a_repeated_request_with_a_key_is_one_response(http):
    first, again = (
        respond(http, ask(image(13)), headers={"Idempotency-Key": "response-13"}) for _ in range(2)
    )
    assert first == again


@pytest.mark.parametrize("choice", ["auto", "none", {"type": "allowed_tools", "tools": [SEARCH]}])
def test_a_tool_that_is_no_function_is_ignored_and_named(http, choice):
    reply = http.post(RESPONSES, json=ask(tools=[SEARCH], tool_choice=choice))
    assert reply.headers["x-ignored-fields"] == "tools[0]"
    assert checked(reply).output_text == respond(http, ask()).output_text


def test_what_the_worker_ignored_is_named_as_the_request_has_it(http):
    schema = {"type": "object", "properties": {"tags": {"type": "array", "uniqueItems": True}}}
    reply = http.post(
        RESPONSES,
        json=ask(
            tools=[SEARCH, {"type": "function", "name": "tag", "parameters": schema}],
            tool_choice="required",
            text={"format": {"type": "json_schema", "name": "tags", "schema": schema}},
            reasoning={"effort": "high"},
        ),
    )
    named = (
        "reasoning.effort, tools[1].parameters, text.format, text.format.schema.properties.tags.uniqueItems"
    )
    assert reply.headers["x-ignored-fields"] == f"tools[0], {named}"
    assert http.get(f"{RESPONSES}/{reply.json()['id']}").headers["x-ignored-fields"] == named


def test_fields_with_no_effect_are_named(http):
    fields = {"truncation": "auto", "include": ["reasoning.encrypted_content"], "text": {"verbosity": "low"}}
    reply = http.post(RESPONSES, json=ask(**fields, user="u", seed=1))
    assert set(reply.headers["x-ignored-fields"].split(", ")) == {"truncation", "include", "text.verbosity"}


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": []}, None, "`input` is required"),
        ({"input": 5}, "input", "list"),
        ({"input": ["Hello"]}, "input[0]", "no `type`"),
        ({"input": [{"type": "web_search_call"}]}, "input[0]", "web_search_call"),
        ({"input": [{"type": "item_reference", "id": "msg_1_0"}]}, "input[0]", "msg_1_0"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_audio"}]}]},
            "input[0].content[0]",
            "input_audio",
        ),
        (ask({"type": "input_image"}), "input[0].content[0]", "give one of"),
        (ask({"type": "input_image", "image_url": "file:///picture.png"}), "input[0]", "http://"),
        *(
            ({"tools": [SEARCH], "tool_choice": choice}, "tool_choice", "no `web_search` tool")
            for choice in (
                SEARCH,
                "required",
                {"type": "allowed_tools", "mode": "required", "tools": [SEARCH]},
            )
        ),
        ({"tool_choice": {"type": "function", "name": "absent"}}, "tool_choice", "absent"),
        ({"text": {"format": {"type": "json_schema", "json_schema": {}}}}, "text.format", "`schema`"),
        ({"conversation": "conv_1"}, "conversation", "previous_response_id"),
        ({"max_output_tokens": 0}, "max_output_tokens", "1"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(http, fields, param, words):
    error = error_of(http.post(RESPONSES, json=ask() | fields), 400)
    assert error["param"] == param and words in error["message"]
