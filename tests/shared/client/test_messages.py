"""The Python client's messages become the job that the gateway would make of them."""

from types import MappingProxyType

import pytest
from pydantic import HttpUrl

from intarsia.client import arguments
from intarsia.client.messages import parse_messages
from intarsia.errors import InvalidRequest
from intarsia.jobs.builder import JobBuilder
from intarsia.jobs.request_validation import validate
from intarsia.settings import load_settings
from intarsia.wire.openai import submissions
from intarsia.wire.openai.chat_request import ChatRequest

SETTINGS = load_settings()
URL = "https://example.com/a.pdf"


def submission(messages, **options):
    return arguments.build_submission(JobBuilder(SETTINGS, "model"), messages, (), options)


def user(*parts):
    return [{"role": "user", "content": list(parts)}]


def test_the_client_and_the_gateway_make_the_same_chat():
    messages = [
        {"role": "developer", "content": "Be brief."},
        *user(
            {"type": "image_url", "image_url": URL, "max_pixels": 9},
            {"type": "file", "file": {"file_data": "AAAA", "pages": "2"}},
            {"type": "text", "text": "What?"},
        ),
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
    ]
    served = submissions.build_submission(validate(ChatRequest, {"messages": messages}), SETTINGS, "model")
    direct = submission(messages)
    assert (direct.job.chat, direct.uploads) == (served.job.chat, served.uploads)


@pytest.mark.parametrize(
    ("own", "expected"),
    [
        ({"pages": "2-3", "max_pixels": 500, "dpi": 72}, ("2-3", 500, 72)),
        ({"pages": 2, "max_pixels": 0}, ("2", 900, 100)),
        ({}, ("1", 900, 100)),
    ],
)
def test_a_parts_options_win_over_those_of_the_call(own, expected):
    parts = {"type": "image", "image": URL, **own}, {"type": "image_url", "image_url": {"url": URL, **own}}
    [message] = submission(user(*parts), pages="1", max_pixels=900, dpi=100).job.chat.messages
    assert [(p.image.pages, p.image.max_pixels, p.image.dpi) for p in message.parts] == [expected] * 2


def test_only_an_image_part_opens_a_path(tmp_path):
    (path := tmp_path / "a.png").write_bytes(b"pixels")
    for image in (path, str(path), b"pixels"):
        assert list(submission(user({"type": "image", "image": image})).uploads.values()) == [b"pixels"]
    for url in (path, str(path)):
        with pytest.raises(InvalidRequest, match="must start with http"):
            submission(user({"type": "image_url", "image_url": {"url": url}}))


def test_unknown_keys_and_pythons_own_types_change_nothing():
    image = {"type": "image_url", "image_url": MappingProxyType({"url": HttpUrl(URL), "alt": 1}), "id": 2}
    parts = (MappingProxyType(image), {"type": "text", "text": None, "seen": True})
    odd = (MappingProxyType({"role": "user", "content": parts, "name": 3, "tool_calls": [{}]}),)
    plain = user({"type": "image_url", "image_url": {"url": URL}}, {"type": "text", "text": ""})
    assert submission(odd).fingerprint() == submission(plain).fingerprint()


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ([{"role": "user", "text": "Hi"}], "content"),
        (user({"type": "text", "content": "Hi"}), r"content\[0\].text` is required"),
        (user({"type": "video"}), "the type `video`"),
        (user({"type": "image", "image": 5}), "malformed"),
        (user({"type": "file", "file": {"file_id": "file-1"}}), "no file has the id"),
    ],
)
def test_a_message_whose_content_would_be_lost_is_refused(messages, cause):
    with pytest.raises(InvalidRequest, match=cause):
        submission(messages)


def test_too_many_messages_are_refused_before_any_is_looked_at():
    with pytest.raises(InvalidRequest, match="100001 messages, and the limit is 16384"):
        parse_messages([{"role": "unheard of", "content": "hi"}] * 100_001)
