"""Forms that clients send: results out of order, halves of characters, and vLLM's options for media."""

import json

import pytest

from intarsia.client.arguments import build_submission as client_submission
from intarsia.jobs.builder import JobBuilder
from intarsia.jobs.pairing import NO_RESULT
from intarsia.jobs.request_validation import ignored_fields, validate
from intarsia.settings import Settings
from intarsia.v1.common_pb2 import DETAIL_LOW
from intarsia.wire.json_input import parse_object
from intarsia.wire.openai.chat_request import ChatRequest
from intarsia.wire.openai.submissions import build_submission
from tests.support.tool_models import tool

SETTINGS = Settings()


def over_http(messages, **fields):
    body = parse_object(json.dumps({"messages": messages, **fields}).encode(), 64)
    return build_submission(validate(ChatRequest, body), SETTINGS, "model").job


def from_python(messages, **options):
    return client_submission(JobBuilder(SETTINGS, "model"), messages, [], options).job


each_door = pytest.mark.parametrize("job_of", [over_http, from_python])


def calls(*ids, arguments="{}"):
    made = [{"id": id, "function": {"name": f"f{id}", "arguments": arguments}} for id in ids]
    return {"role": "assistant", "tool_calls": made}


def result(id, text=None, **fields):
    return {"role": "tool", "tool_call_id": id, "content": text or id, **fields}


@each_door
@pytest.mark.parametrize(
    ("messages", "texts"),
    [
        ([calls("a", "b"), result("b"), result("a")], "a|b"),
        ([calls("a"), calls("b"), result("b"), {"role": "user", "content": "u"}, result("a")], "a|u|b"),
        ([calls("a", "b", "c"), result("b")], f"{NO_RESULT}|b"),
        ([calls("a", "b"), result("", "b", name="fb"), result("", "a", name="fa")], "a|b"),
        ([calls("a", "a"), result("a", "1"), result("a", "2")], "1|2"),
        ([calls("a", "b"), result("x"), result("a")], "a|x"),
        (
            [calls("a", "b"), result("a"), calls("c"), result("b"), result("c")],
            "a|c|The result of the earlier call fb({}):\nb",
        ),
    ],
)
def test_results_stand_in_the_order_of_their_calls(job_of, messages, texts):
    replies = [message for message in job_of(messages).chat.messages if message.role != "assistant"]
    assert "|".join("".join(part.text for part in reply.parts) for reply in replies) == texts


@each_door
@pytest.mark.parametrize(
    ("cut", "whole"), [("a\ud83d", "a\ufffd"), ("\ude00\ud83d😀\\ud83d", "\ufffd\ufffd😀\\ud83d")]
)
def test_half_of_a_character_is_read_as_the_replacement_character(job_of, cut, whole):
    def job(text):
        said = calls("a", arguments=json.dumps({"q": text})) | {"reasoning_content": text}
        messages = [{"role": "user", "content": [{"type": "text", "text": text}]}, said, result("a", text)]
        made = job_of(
            messages,
            tools=[tool("f", description=text, **{text: {"enum": [text]}})],
            stop=[text],
            prediction=text,
            chat_template_kwargs={text: text},
            json_schema=json.dumps({"const": text}),
        )
        return made.chat, made.sampling

    assert job(cut) == job(whole)
    assert from_python(cut).chat.messages[0].parts[0].text == whole


@pytest.mark.parametrize(
    ("fields", "of_video", "of_image"),
    [
        ({"fps": 3}, {"fps": 3}, {"fps": 0}),
        ({"fps": [3.0], "max_frames": 8}, {"fps": 3, "num_frames": 8}, {}),
        ({"num_frames": 6}, {"num_frames": 6}, {}),
        ({"nframes": 6}, {"num_frames": 6}, {}),
        ({"videos_kwargs": {"fps": 3, "max_pixels": 99}}, {"fps": 3, "max_pixels": 99}, {"max_pixels": 0}),
        ({"images_kwargs": {"max_pixels": 99}}, {"max_pixels": 0}, {"max_pixels": 99}),
        (
            {"size": {"shortest_edge": 3136, "longest_edge": 50176}},
            {},
            {"min_pixels": 3136, "max_pixels": 50176},
        ),
        ({"size": {"longest_edge": 1024}}, {}, {"max_pixels": 1024**2}),
        ({"do_image_splitting": False}, {}, {"detail": DETAIL_LOW}),
    ],
)
def test_a_processors_arguments_reach_their_media(fields, of_video, of_image):
    parts = [{"type": kind, kind: {"url": "https://example.com/a"}} for kind in ("video_url", "image_url")]
    body = {"messages": [{"role": "user", "content": parts}], "mm_processor_kwargs": fields}
    assert ignored_fields(validate(ChatRequest, body)) == []
    for part, wanted in zip(over_http(**body).chat.messages[0].parts, (of_video, of_image), strict=True):
        assert {name: getattr(part.image, name) for name in wanted} == wanted


def test_allowed_tools_narrow_a_chats_tools():
    allowed = {"mode": "required", "tools": [{"type": "function", "function": {"name": "b"}}]}
    choice = {"type": "allowed_tools", "allowed_tools": allowed}
    chat = over_http(
        [{"role": "user", "content": "Hi"}], tools=[tool("a"), tool("b")], tool_choice=choice
    ).chat
    assert ([each.name for each in chat.tools], chat.tool_choice) == (["b"], "required")
