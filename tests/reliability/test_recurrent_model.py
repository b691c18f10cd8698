"""Qwen3.5 through the HTTP API, with its published chat template: prefix hits, calls, thoughts and a kill."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
import tokenizers

from testbed.tiny_models import tiny_checkpoint
from tests.gateway.calls import chat, file_of, image_part, openai_client, picture, unfinished_job, user
from tests.reliability.rig import Rig
from tests.support.tool_models import TAGS, published_template, tool

pytestmark = pytest.mark.slow

BLOCK = 16
TOOLS = [
    tool("weather", city={"enum": ["Zürich", "Rome"]}, days={"type": "integer", "minimum": 1, "maximum": 9})
]


@pytest.fixture(scope="module")
def module_rig(tmp_path_factory):
    source = published_template("qwen3.5-0.8b/chat_template.jinja")
    model = shutil.copytree(tiny_checkpoint("qwen3_5"), tmp_path_factory.mktemp("recurrent") / "model")
    tokenizer = tokenizers.Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.add_tokens([tokenizers.AddedToken(tag, normalized=False) for tag in TAGS])
    tokenizer.save(str(model / "tokenizer.json"))
    (model / "chat_template.json").unlink()
    (model / "chat_template.jinja").write_text(source)
    with Rig(model, gateways=1) as rig:
        yield rig


@pytest.fixture
def ask(rig):
    with openai_client(rig.gateways[0]) as client:
        yield lambda *messages, **fields: client.chat.completions.create(**chat(messages=messages, **fields))


@pytest.fixture
def bias(rig):
    tokenizer = tokenizers.Tokenizer.from_file(f"{rig.model}/tokenizer.json")
    return lambda biases: {tokenizer.token_to_id(token): value for token, value in biases.items()}


def photo(seed):
    return image_part(file_of(picture(seed, (320, 256))))


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def test_later_questions_and_turns_skip_the_prefix_and_answer_as_a_fresh_worker_does(rig, ask):
    question = user(photo(1), "Describe the colour of the cat, and then the text on the picture, at length.")
    first = ask(question)
    turn = question, first.choices[0].message, user("Why?")
    chats = [(user(photo(1), "Who is this?"),), turn, (user(photo(2), "Who is this?"),)]
    again, later, other = replies = [ask(*messages, logprobs=True) for messages in chats]
    assert cached(first) == cached(other) == 0
    assert cached(again) > first.usage.prompt_tokens_details.image_tokens - BLOCK > 0
    assert cached(later) > first.usage.prompt_tokens - 2 * BLOCK > cached(again)
    assert again.choices != other.choices

    for messages, reply in zip(chats[:2], replies, strict=False):
        rig.workers[0].restart()
        fresh = ask(*messages, logprobs=True)
        assert (fresh.choices, cached(fresh)) == (reply.choices, 0)


def test_a_next_turn_about_a_photo_starts_after_the_answer_that_its_template_rewrites(rig, ask, bias):
    before, question = rig.metric("intarsia_forecast_tokens_total"), user(photo(4), "Why?")
    first = ask(question, max_tokens=100, temperature=1, seed=1, logit_bias=bias({"x": 50, "y": 50}))
    rig.wait_for_metric("intarsia_forecast_tokens_total", before + 6 * BLOCK)
    turn = question, first.choices[0].message, user("And then?")
    later = ask(*turn, logprobs=True)
    assert cached(later) > first.usage.total_tokens - 2 * BLOCK
    rig.workers[0].restart()
    assert ask(*turn, logprobs=True).choices == later.choices


def test_a_thought_and_a_call_in_its_own_format_and_then_the_result(ask, bias):
    leading = bias({"</think>": 9, "<tool_call>": 100, "<think>": -100})
    options = {"tools": TOOLS, "parallel_tool_calls": False, "reasoning_effort": "low"}
    first = ask(
        user("Hi"), **options, logit_bias=leading, max_tokens=1500, temperature=1, seed=1, logprobs=True
    )
    (choice,) = first.choices
    (call,) = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls" and choice.message.reasoning_content
    jsonschema.validate(json.loads(call.function.arguments), TOOLS[0]["function"]["parameters"])
    assert "<function=weather>\n<parameter=city>\n" in "".join(each.token for each in choice.logprobs.content)

    result = {"role": "tool", "tool_call_id": call.id, "content": "sunny"}
    second = ask(
        user("Hi"), choice.message, result, **options | {"reasoning_effort": "none"}, tool_choice="none"
    )
    assert (
        second.choices[0].message.content and "reasoning_content" not in second.choices[0].message.to_dict()
    )


def test_drafting_choices_go_on_after_a_kill_with_the_same_tokens(rig, ask, bias):
    (victim,) = rig.workers
    options = {"n": 3, "max_tokens": 150, "temperature": 2, "seed": 7, "logprobs": True}
    options["logit_bias"] = bias({"x": 50, "y": 50})  # so that drafts both hit and miss
    victim.set_fault(action="freeze", tokens=60, eager=True)
    with ThreadPoolExecutor(1) as thread:
        reply = thread.submit(ask, user(photo(3), "What?"), **options)
        job = unfinished_job(rig, rig.model)
        rig.wait_for_tokens(job, 3 * 60)
        spare = rig.add("worker")
        spare.set_fault(eager=True)
        victim.kill()
        resumed = reply.result()
    assert rig.finisher(job) == spare.pid
    assert resumed.choices == ask(user(photo(3), "What?"), **options).choices
    assert len({choice.message.content for choice in resumed.choices}) == 3
    accepted = rig.wait_for_metric("intarsia_accepted_draft_tokens_total", 1)
    assert rig.metric("intarsia_draft_tokens_total") > accepted
