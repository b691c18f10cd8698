"""What a request may hold, without a server."""

import codecs
import json
import random
import subprocess
import sys

import pytest
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming

from intarsia.errors import InvalidRequest, error_from_code
from intarsia.jobs.request_validation import ignored_fields, validate
from intarsia.settings import load_settings
from intarsia.wire.json_input import MAX_VALUES, parse_object
from intarsia.wire.openai.batch_lines import LineSplitter
from intarsia.wire.openai.chat_request import ChatRequest
from intarsia.wire.openai.errors import error_json
from intarsia.wire.openai.submissions import build_submission
from intarsia.wire.statuses import status_of
from tests.gateway.calls import chat, image_part, user

SETTINGS = load_settings()


def submission_of(body):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return build_submission(validate(ChatRequest, parse_object(data, 64)), SETTINGS, "model")


def test_every_parameter_of_the_official_client_has_been_decided():
    unlisted = CompletionCreateParamsStreaming.__annotations__.keys() - ChatRequest.model_fields.keys()
    assert unlisted == {"max_completion_tokens", "verbosity"}  # another name for `max_tokens`; ignored


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (chat(tool_choice="required"), "tool_choice"),
        (chat(audio={"voice": "alloy"}), "audio"),
        (chat(modalities=["text", "audio"]), "modalities"),
        (chat(web_search_options={}), "web_search_options"),
        (chat({"type": "input_audio", "input_audio": {}}), "input_audio"),
        (chat({"type": "image", "image": __file__}), "the type `image`"),
        (chat({"type": "image_url", "image_url": __file__}), "must start with http"),
        (chat(messages=[{"role": "user"}]), "content"),
        (chat(messages=[]), "messages"),
        (chat("Hi", image_part(1, detail="best")), "messages[0].content[1].image_url.detail"),
        (chat({"type": "file", "file": {}}), "file_data"),
        (chat(messages=[{"role": "narrator", "content": "4"}]), "messages[0].role"),
        (chat(messages=[{**user("Hi"), "images": ["AAAA"]}]), "messages[0].images"),
        (chat(system="Be brief."), "system"),
        (chat(image_data=["AAAA"]), "image_data"),
        (chat(regex="[0-9]+"), "`regex`"),
        (chat(ebnf='root ::= "a"'), "ebnf"),
        (chat({"type": "thinking", "thinking": "A user's text would be lost."}), "the type `thinking`"),
        (chat(guided_regex="[0-9]+"), "guided_regex"),
        (chat(structured_outputs={"choice": ["yes", "no"]}), "structured_outputs.choice"),
        (chat(grammar='root ::= "a"'), "grammar"),
        (chat(guided_json={"type": "array"}, structured_outputs={"json": {}}), "two different"),
        (chat(continue_final_message=True, add_generation_prompt=True), "cannot both"),
        (chat(repetition_detection={"max_pattern_size": 5}), "min_count is 0"),
        (chat(repetition_detection={"min_pattern_size": 5, "min_count": 2}), "min_pattern_size is 5"),
        (chat(no_repeat_ngram_size=1000), "no_repeat_ngram_size"),
        (chat(max_tokens=0), "max_tokens"),
        (chat(temperature=-1), "temperature"),
        (chat(top_p=1.5), "top_p"),
        (chat(n=1000), "n is 1000"),
        (chat(seed=2**64), "seed"),
        (chat(logit_bias={"cat": 1}), "logit_bias"),
        (b"", "not valid JSON"),
        (b"[]", "object"),
        (b'{"temperature": NaN}', "not valid JSON"),
        ('{"messages": "café"}'.encode("cp1252"), "UTF-8"),
        (b'{"user": ' + b"[" * 64 + b"]" * 64 + b"}", "64 levels"),
        (b"[" * 100_000, "64 levels"),
        (b'{"user": [' + b"0," * MAX_VALUES + b"0]}", f"has {MAX_VALUES + 2} commas"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_that_cannot_be_honoured_is_refused_by_name(body, named):
    with pytest.raises(InvalidRequest) as caught:
        submission_of(body)
    assert named in caught.value.message


def test_earlier_arguments_that_no_template_could_write_are_refused():
    value = "[" * 600 + "]" * 600
    made = {"function": {"name": "look", "arguments": f'{{"at": {value}}}'}}
    with pytest.raises(InvalidRequest, match=r"tool_calls\[0\].function.arguments"):
        submission_of(chat(messages=[user("Hi"), {"role": "assistant", "tool_calls": [made]}]))


def test_an_earlier_call_that_was_cut_anywhere_is_closed_and_named():
    whole = '{"city": "Oslo", "note": "é\\n\\ud83d\\ude00", "days": [-1.5e3, true, {"at": null}]}'
    seen = {}
    for end in range(1, len(whole) + 1):
        made = {"id": "call_1", "function": {"name": "look", "arguments": whole[:end]}}
        result = {"role": "tool", "tool_call_id": "call_1", "content": "That was no JSON"}
        body = chat(messages=[user("Hi"), {"role": "assistant", "tool_calls": [made]}, result])
        _, asking, answering = submission_of(body).job.chat.messages
        assert asking.tool_calls[0].id == answering.tool_call_id == "call_1"
        seen[whole[:end]] = json.loads(asking.tool_calls[0].arguments)
        named = ["messages[1].tool_calls[0].function.arguments"] if end < len(whole) else []
        assert ignored_fields(validate(ChatRequest, body)) == named
    assert (seen['{"ci'], seen['{"city": "Os']) == ({}, {"city": "Os"})
    assert seen[whole[:-1]] == seen[whole] == json.loads(whole)


def test_fields_that_ask_for_nothing_change_nothing():
    neutral = {
        "user": "u",
        "store": True,
        "metadata": {"a": "b"},
        "tools": [],
        "tool_choice": "none",
        "stop": "",
    }
    neutral |= {"modalities": ["text"], "response_format": {"type": "text"}, "seed": None, "logprobs": False}
    neutral |= {"skip_special_tokens": True, "ignore_eos": False, "add_generation_prompt": True}
    neutral |= {"chat_template_kwargs": {}, "repetition_detection": {"max_pattern_size": 0}, "grammar": ""}
    plain = submission_of(chat("Hi")).fingerprint()
    assert submission_of(chat("Hi", response_format={}, logit_bias=[])).fingerprint() == plain
    assert submission_of(chat("Hi", **neutral)).fingerprint() == plain
    assert submission_of(chat(messages=[{"role": "user", "content": "Hi"}])).fingerprint() == plain
    assert submission_of(codecs.BOM_UTF8 + json.dumps(chat("Hi")).encode()).fingerprint() == plain


SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
WITH_SCHEMA = {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}}
ANY_OBJECT = {"response_format": {"type": "json_object"}}


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"max_tokens": -1}, {"max_tokens": None}),
        ({"max_tokens": None, "n_predict": 5}, {"max_tokens": 5}),
        ({"max_tokens": None, "max_new_tokens": 5}, {"max_tokens": 5}),
        ({"max_tokens": 2**53 - 1}, {"max_tokens": None}),
        ({"seed": 2**64 - 1}, {"seed": -1}),
        ({"logit_bias": [[5, 1.5], [6, False]]}, {"logit_bias": {"5": 1.5, "6": -100}}),
        ({"response_format": {"json_schema": {"schema": SCHEMA}}}, WITH_SCHEMA),
        ({"messages": [user({"type": "input_text", "text": "a"})]}, {"messages": [user("a")]}),
        ({"repeat_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ({"stop_sequences": ["a"]}, {"stop": "a"}),
        ({"top_logprobs": 2}, {"top_logprobs": 2, "logprobs": True}),
        ({"chat_template_kwargs": {"continue_final_message": True}}, {"continue_final_message": True}),
        ({"response_format": {"type": "json_schema"}}, ANY_OBJECT),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "x"}}}, ANY_OBJECT),
        ({"response_format": {"type": "json_schema", "json_schema": SCHEMA}}, WITH_SCHEMA),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, WITH_SCHEMA),
        ({"guided_json": json.dumps(SCHEMA), **ANY_OBJECT}, WITH_SCHEMA),
        ({"json_schema": SCHEMA}, WITH_SCHEMA),
        ({"structured_outputs": {"json": SCHEMA}}, WITH_SCHEMA),
    ],
)
def test_another_servers_spelling_is_honoured(given, meant):
    assert submission_of(chat(**given)).fingerprint() == submission_of(chat(**meant)).fingerprint()
    assert submission_of(chat(**given)).fingerprint() != submission_of(chat()).fingerprint()
    assert ignored_fields(validate(ChatRequest, chat(**given))) == []


def test_an_unknown_field_at_any_depth_changes_nothing_and_is_named():
    part = {**image_part(1, format="image/png", content_hash="0" * 64), "id": "p1"}
    message = {**user("Hi", part), "provider_specific_fields": {"a": 1}}
    body = chat(messages=[message], cache_prompt=True, num_ctx=4096, keep_alive="5m", unset=None)
    body |= {"stream_options": {"continuous_usage_stats": True}, "max_completion_tokens": 8, "max_tokens": 9}
    assert submission_of(body).fingerprint() == submission_of(chat("Hi", image_part(1))).fingerprint()
    assert set(ignored_fields(validate(ChatRequest, body))) == {
        *("cache_prompt", "num_ctx", "keep_alive", "max_tokens", "stream_options.continuous_usage_stats"),
        "messages[0].provider_specific_fields",
        "messages[0].content[1].id",
        "messages[0].content[1].image_url.format",
        "messages[0].content[1].image_url.content_hash",
    }


@pytest.mark.parametrize(
    ("part", "reasoning"),
    [
        ({"type": "thinking", "thinking": "Hm.", "signature": "AAAA"}, "Hm."),
        ({"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}, "Hm."),
        ({"type": "reasoning", "reasoning": "Hm."}, "Hm."),
        ({"type": "reasoning", "text": "Hm."}, "Hm."),
        ({"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}, "Hm."),
        ({"type": "redacted_thinking", "data": "AAAA"}, ""),
    ],
)
def test_an_earlier_answers_thought_part_is_its_reasoning(part, reasoning):
    def submission(**fields):
        return submission_of(chat(messages=[user("Hi"), {"role": "assistant", **fields}, user("Why?")]))

    given = submission(content=[part, {"type": "text", "text": "Yes."}])
    assert given.job.chat == submission(content="Yes.", reasoning_content=reasoning).job.chat


def test_only_a_request_with_no_temperature_takes_the_checkpoints_sampling():
    unset, given = (submission_of(chat(temperature=value, top_k=-1)) for value in (None, 1))
    assert {"temperature", "top_p", "top_k"} - set(unset.job.sampling.from_checkpoint) == {"top_k"}
    assert not given.job.sampling.from_checkpoint
    # An older worker may take it, and a key from before an upgrade still names it.
    assert unset.fingerprint() == given.fingerprint()


def test_a_damaged_request_gives_a_job_or_a_typed_error():
    odd = [
        None,
        True,
        -1,
        2**31,
        2**70,
        1e308,
        0.5,
        "",
        "x",
        "\0",
        [],
        [None],
        [[]],
        {},
        {"type": []},
        {"": 1},
    ]
    file = {"type": "file", "file": {"file_data": "AAAA", "pages": "1", "dpi": 72}}
    schema = {"type": "json_schema", "json_schema": {"name": "x", "schema": {}}}
    whole = dict.fromkeys(ChatRequest.model_fields) | chat(
        messages=[user("Hi", image_part("http://a/b", max_pixels=9), file)], response_format=schema
    )
    whole |= {"logit_bias": {"1": 1}, "stop": ["a"], "stop_token_ids": [1]}

    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            if isinstance(value[key], dict | list):
                yield from places(value[key])

    outcomes = set()
    for parent, key in list(places(whole)):
        original = parent[key]
        for parent[key] in odd:
            try:
                outcomes.add(type(submission_of(whole)).__name__)
            except InvalidRequest:
                outcomes.add("refused")
        parent[key] = original
    assert outcomes == {"Submission", "refused"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_batch_lines_keep_their_numbers_however_the_file_is_saved_and_chunked(encoding):
    data = '\r\n{"a": "é\u2028"}\r\n\r\n  \n{"b": "😀"}\n{"c": 3}'.encode(encoding)
    for seed in range(50):
        cuts = [0, *sorted(random.Random(seed).sample(range(4, len(data)), 6)), len(data)]
        splitter = LineSplitter()
        lines = [line for at in range(7) for line in splitter.feed(data[cuts[at] : cuts[at + 1]])]
        found = [(line.number, parse_object(line.data, 8)) for line in lines + splitter.finish()]
        assert found == [(2, {"a": "é\u2028"}), (5, {"b": "😀"}), (6, {"c": 3})]


def test_a_workers_internal_error_reaches_the_client_with_its_cause():
    error = error_from_code("internal_error", "the runner failed")
    assert (status_of(error), error_json(error)["message"]) == (500, "the runner failed")


def test_the_gateway_loads_no_inference_library_and_its_converters_no_server():
    check = """
import sys
import intarsia.wire.openai.batch_lines, intarsia.wire.openai.submissions
assert not {"starlette", "uvicorn"} & set(sys.modules)
import intarsia_gateway.service
assert not {"torch", "openvino", "transformers", "numpy", "grpc"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", check], check=True)
