"""Fields that other servers have made usual, through HTTP and the Python client."""

import json
import shutil

import pytest
from tokenizers import Tokenizer

from intarsia import Client
from testbed.stack import Stack
from testbed.tiny_models import tiny_checkpoint
from tests.gateway.calls import answer, chat, complete, http_client, joined, stream, user

END, CONTROL = "<end_of_utterance>", "<global-img>"
BEGUN = [user("Colour?"), {"role": "assistant", "content": "It is"}]


def favouring(token):
    return {
        "logit_bias": {Tokenizer.from_file(f"{tiny_checkpoint()}/tokenizer.json").token_to_id(token): 100}
    }


def ending(http, **fields):
    """The text, the finish reason and the number of tokens. Raw, since OpenAI's types lack `repetition`."""
    reply = http.post("/v1/chat/completions", json=chat(**{"max_tokens": 3} | fields)).json()
    [choice] = reply["choices"]
    return choice["message"]["content"], choice["finish_reason"], reply["usage"]["completion_tokens"]


def test_control_tokens_are_shown_only_on_request(http):
    """Field case 32."""
    assert ending(http, **favouring(CONTROL), skip_special_tokens=True) == ("", "length", 3)
    assert ending(http, **favouring(CONTROL), skip_special_tokens=False) == (CONTROL * 3, "length", 3)
    assert ending(http, **favouring(END), skip_special_tokens=False) == ("", "stop", 1)


@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize("includes", [True, False])
def test_a_stop_string_matches_a_control_token_whether_shown_or_not(http, skips, includes):
    fields = {"skip_special_tokens": skips, "include_stop_str_in_output": includes}
    text = CONTROL if includes and not skips else ""
    assert ending(http, **favouring(CONTROL), stop=[CONTROL], **fields) == (text, "stop", 1)


def test_a_stop_string_can_be_kept(http):
    full = answer(http, chat(max_tokens=24))
    request = chat(max_tokens=24, stop=full[8:12], include_stop_str_in_output=True)
    assert answer(http, request) == joined(stream(http, request)) == "".join(full.partition(full[8:12])[:2])


def test_end_tokens_can_be_ignored(http):
    assert ending(http, **favouring(END), ignore_eos=True) == ("", "length", 3)
    assert ending(http, **favouring(END), ignore_eos=True, stop=END) == ("", "stop", 1)
    number = {"guided_json": {"type": "integer"}, "ignore_eos": True}
    text, reason, _ = ending(http, **favouring(END), **number)
    assert reason == "stop" and isinstance(json.loads(text), int)


def test_no_repeat_ngram_size_gives_the_answer_that_transformers_gives(fp32_stack):
    """Field case 31."""
    from tests.support import oracle

    reference, bias = oracle.load(fp32_stack.model), favouring("x")["logit_bias"]
    inputs = reference.inputs([user("x x xx")])
    expected = reference.network.generate(
        **inputs,
        do_sample=False,
        max_new_tokens=20,
        no_repeat_ngram_size=3,
        sequence_bias=[[[token_id], 100.0] for token_id in bias],
    )[0, inputs["input_ids"].shape[1] :].tolist()
    with fp32_stack.client() as client:
        job_id = client.submit("x x xx", max_tokens=20, no_repeat_ngram_size=3, logit_bias=bias)
        assert client.wait(job_id).choices[0].token_ids == expected
    assert len(set(expected)) > 2


def test_a_loop_ends_with_a_reason_of_its_own(http):
    rule = {"max_pattern_size": 8, "min_count": 5}
    assert ending(http, **favouring("x"), max_tokens=99, repetition_detection=rule) == (
        "xxxxx",
        "repetition",
        5,
    )


def test_a_new_answer_loses_its_first_space_and_a_continued_one_keeps_it(http):
    """Field case 30."""
    spaced = favouring("Ġthe") | {"messages": BEGUN, "max_tokens": 2}
    new = complete(http, chat(**spaced))
    continued = complete(http, chat(**spaced, continue_final_message=True, add_generation_prompt=False))
    assert [reply.choices[0].message.content for reply in (new, continued)] == ["the the", " the the"]
    assert continued.usage.prompt_tokens < new.usage.prompt_tokens


@pytest.mark.parametrize(
    "options",
    [
        {"continue_final_message": True, "chat_template_kwargs": {"a": [1]}, "no_repeat_ngram_size": 2},
        {"add_generation_prompt": False, "skip_special_tokens": False, "ignore_eos": True},
        {"repetition_detection": {"max_pattern_size": 2, "min_count": 2}, "include_stop_str_in_output": True},
        {"repetition_detection": {}, "skip_special_tokens": True, "chat_template_kwargs": {}},
    ],
)
def test_the_python_client_makes_one_job_by_either_way_and_the_same_as_http(tiny_stack, http, options):
    key = {"idempotency_key": json.dumps(options, separators=",:"), "max_tokens": 8}
    with tiny_stack.client() as direct, Client(tiny_stack.gateways[0].base_url) as remote:
        job_id = direct.submit(BEGUN, **options, **key)
        assert remote.submit(BEGUN, **options, **key) == job_id
        result = remote.wait(job_id)
    assert result.text == ending(http, messages=BEGUN, max_tokens=8, **options)[0]
    assert result.ignored_fields == [
        f"chat_template_kwargs.{n}" for n in options.get("chat_template_kwargs", ())
    ]


@pytest.mark.slow
def test_a_request_that_sets_no_sampling_gets_the_checkpoints(tmp_path):
    folder = shutil.copytree(tiny_checkpoint(), tmp_path / "model")
    path, sampling = (
        folder / "generation_config.json",
        {"temperature": 3, "top_k": 1, "repetition_penalty": 0.5},
    )
    path.write_text(json.dumps(json.loads(path.read_text()) | sampling | {"do_sample": True}))
    with Stack(str(folder), encoders=0, gateways=1) as stack, http_client(stack.gateways[0]) as http:

        def text(**fields):
            return answer(http, chat(**{"max_tokens": 24, "seed": 1, "temperature": None} | fields))

        greedy = text(temperature=0)
        assert text() == text(seed=2) == text(**sampling) != greedy
        assert text(top_k=-1) == text(**sampling | {"top_k": -1}) != text()
        assert text(temperature=3) != text(temperature=3, seed=2)
        for client in (stack.client(), Client(stack.gateways[0].base_url)):
            with client:
                assert client.wait(client.submit("Hello", max_tokens=24)).text == greedy
