"""Gemma 3 and 4 beside Transformers: prompts, towers, whole answers, and Gemma 4's thoughts and calls."""

import json
import random
from functools import cache

import jsonschema
import numpy as np
import pytest

from intarsia.errors import ConfigError, InvalidRequest
from intarsia.settings import load_settings
from intarsia.v1.common_pb2 import DETAIL_AUTO, DETAIL_LOW
from intarsia.v1.jobs_pb2 import Sampling
from intarsia_runtime.kernels.targets import host_targets
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_vision.encoders import ENCODERS
from intarsia_worker.engine.generation import Generation
from intarsia_worker.engine.prompt import Prompt
from intarsia_worker.engine.sequence import Slot
from intarsia_worker.runners import open_runner
from intarsia_worker.text.renderer import PromptRenderer
from intarsia_worker.vllm.model import ServedModel
from testbed.building import building_in_process
from testbed.tiny_models import GEMMAS, TEXT_GEMMAS, tiny_checkpoint
from tests.runtime.models.helpers import (
    assert_agree,
    embed,
    expanded_ids,
    open_model,
    picture,
    tiny_family,
    torch_tower,
    turn,
)
from tests.support import oracle
from tests.support.dequantised import in_int8
from tests.support.tool_models import call, tool
from tests.vision.encoders.test_native_tower import MEAN_ROW, WORST_ROW, numpy_tower, opened, row_errors
from tests.worker.engine.test_engine_invariance import Bench, run
from tests.worker.text.answers import TextSide, allowed_ids, folded

IMAGES = [picture(200, 130), picture(20, 700, 1)]
CHAT = [turn(IMAGES[0], "and  this", IMAGES[1]), turn("a cat", role="assistant"), turn("Why?")]


@pytest.mark.parametrize("name", GEMMAS)
def test_each_tower_gives_the_oracles_rows(name):
    family, reference = tiny_family(name), oracle.load(tiny_checkpoint(name))
    for image in (*IMAGES, picture(900, 3)):
        expected = reference.embed(image)
        for tower in (numpy_tower(family), torch_tower(family)):
            np.testing.assert_allclose(embed(family, tower, image), expected, atol=3e-4)
    if host_targets():
        found = embed(family, opened(tiny_checkpoint(name))[1].run, IMAGES[0])
        errors = row_errors(found, in_int8(reference).embed(IMAGES[0]))
        assert errors.mean() < MEAN_ROW and errors.max() < WORST_ROW


@pytest.mark.slow
def test_openvino_exports_gemma_4s_tower_once_for_all_sizes():
    family, settings = tiny_family("gemma4"), load_settings(device="cpu", precision="fp32")
    with building_in_process():
        encoder = ENCODERS.open_named("openvino", family, settings)
    for image in IMAGES:
        expected = oracle.load(tiny_checkpoint("gemma4")).embed(image)
        np.testing.assert_allclose(embed(family, encoder.run, image), expected, atol=1e-3)


@pytest.mark.parametrize("name", GEMMAS)
def test_a_chat_with_images_in_small_chunks_gets_the_oracles_prompt_and_answer(name):
    family, reference = tiny_family(name), oracle.load(tiny_checkpoint(name))
    token_ids = expanded_ids(family, CHAT)
    assert token_ids == reference.prompt_ids(CHAT)

    prompt, start = Prompt(token_ids, [], family.rotary(len(token_ids), [])), 0
    for image in IMAGES:
        rows = reference.embed(image)
        start = token_ids.index(family.plan_image(*image.size, DETAIL_AUTO, 0).token_ids[0], start) + 1
        prompt.slots.append(Slot(start, len(rows), str(start)))
        prompt.fill(prompt.slots[-1], rows)
    settings = load_settings(device="cpu", backend="torch", precision="fp32", kv_cache_mb=64)
    bench = Bench(family, load_tokenizer(family), open_runner(family, settings))
    if name == "gemma4":  # the path that an accelerator replays
        bench.runner.use_static_decode()
    generation = Generation(
        prompt, Sampling(max_tokens=16, logprobs=0), bench.tokenizer, max_total_tokens=512
    )
    (answer,) = run(bench.engine(max_step_tokens=13), generation)
    found = list(answer.token_ids), [entry.chosen.logprob for entry in answer.logprobs]
    assert_agree(found, reference.generate(CHAT, 16))
    assert len(set(answer.token_ids)) > 2


@pytest.mark.parametrize("name", TEXT_GEMMAS)
def test_a_model_with_no_tower_gets_the_oracles_prompt_and_answer(name):
    family, reference = tiny_family(name), oracle.load(tiny_checkpoint(name))
    chat = [{"role": "user", "content": "Describe  the colour of the cat.\n\n" * 4}]
    token_ids = expanded_ids(family, chat)
    assert token_ids == reference.prompt_ids(chat) and not family.sees_images
    settings = load_settings(device="cpu", backend="torch", precision="fp32", kv_cache_mb=64)
    bench = Bench(family, load_tokenizer(family), open_runner(family, settings))
    prompt = Prompt(token_ids, [], family.rotary(len(token_ids), []))
    generation = Generation(prompt, Sampling(max_tokens=8, logprobs=0), bench.tokenizer, max_total_tokens=512)
    (answer,) = run(bench.engine(max_step_tokens=13), generation)
    found = list(answer.token_ids), [entry.chosen.logprob for entry in answer.logprobs]
    assert_agree(found, reference.generate(chat, 8))


def test_an_image_fills_the_budget_that_the_request_leaves_it():
    family = open_model(tiny_checkpoint("gemma4"))
    family._budget = 280

    def rows(detail=DETAIL_AUTO, most=0, least=0):
        return family.plan_at_least(4032, 3024, detail, most, least).pieces[0].rows

    assert [rows(), rows(DETAIL_LOW), rows(most=48 * 48 * 12), rows(most=1), rows(least=10**8)] == [
        266,
        63,
        12,
        1,
        1064,
    ]


def test_fp16_and_vllm_are_refused_by_name():
    with pytest.raises(ConfigError, match="vllm cannot run gemma4"):
        ServedModel(None, "model", tiny_family("gemma4"), None)
    with pytest.raises(ConfigError, match="gemma3 overflow fp16"):
        open_runner(tiny_family("gemma3"), load_settings(device="cpu", backend="torch", precision="fp16"))


class GemmaSide(TextSide):
    @property
    def end_id(self):
        return self.tokenizer.control_tokens["<turn|>"].id


@cache
def side():
    family = tiny_family("gemma4")
    return GemmaSide(family, tokenizer := load_tokenizer(family), PromptRenderer(family, tokenizer))


def test_an_added_run_of_spaces_is_written_as_spaces():
    assert side().tokenizer.token_bytes(side().tokenizer.backend.token_to_id("▁▁▁")) == b"   "


TOOLS = [
    tool(
        "book",
        required=["city", "days"],
        city={"type": "string", "maxLength": 12},
        days={"type": "integer", "minimum": 1, "maximum": 9},
        stops={"type": "array", "maxItems": 2, "items": {"enum": ["a:b", "", 1.5, None, {"k": ["v"]}]}},
        room={
            "type": "object",
            "properties": {"sea view": {"type": "boolean"}},
            "additionalProperties": False,
        },
    ),
    tool("note", anything={}),
    tool("now"),
]


def quoted(text):
    return text.replace("'", '<|"|>')


def test_a_thought_and_calls_are_read_and_written_back_as_they_were():
    calls = quoted(
        "<|tool_call>call:book{days:3,city:'\"}\\,é\n',room:{sea view:true},"
        "stops:['a:b',{k:['v']}]}<tool_call|>"
        "<|tool_call>call:note{anything:[{a:{}},[],-1.5,null,'']}<tool_call|>"
        "<|tool_call>call:now{}<tool_call|>"
    )
    text = f"<|channel>thought\nSo.\n<channel|>{calls}"
    shape, grammar = side().plan(tools=TOOLS, reasoning_effort="low")
    assert side().allows(grammar, text) and not shape.ignored_fields
    choice = side().read(shape, text)
    found = [(each.name, json.loads(each.arguments)) for each in choice.tool_calls]
    booked = {"days": 3, "city": '"}\\,é\n', "room": {"sea view": True}, "stops": ["a:b", {"k": ["v"]}]}
    assert found == [("book", booked), ("note", {"anything": [{"a": {}}, [], -1.5, None, ""]}), ("now", {})]
    assert (choice.reasoning, choice.text, choice.finish_reason) == ("So.", "", "tool_calls")

    answer = {"role": "assistant", "reasoning_content": "So.", "tool_calls": [call(n, **a) for n, a in found]}
    results = [{"role": "tool", "tool_call_id": f"id_{name}", "content": "done"} for name, _ in found]
    assert text in side().prompt([{"role": "user", "content": "Hi"}, answer, *results], tools=TOOLS)


@pytest.mark.parametrize(
    "arguments", ["days:3", "city:'x',days:10", 'city:"x",days:1', "city:'x',days:1,z:1"]
)
def test_arguments_that_break_the_schema_are_not_allowed(arguments):
    _, grammar = side().plan(tools=TOOLS)
    assert side().allows(grammar, quoted("Well. <|tool_call>call:book{city:'x',days:1}<tool_call|>"))
    assert not side().allows(grammar, quoted(f"<|tool_call>call:book{{{arguments}}}<tool_call|>"))


def test_every_walk_through_the_grammar_gives_valid_arguments():
    shape, start = side().plan(tools=TOOLS[:1], tool_choice="required", parallel_tool_calls=False)
    for seed in range(20):
        grammar, walk, token_ids = start.copy(), random.Random(seed), side().ids("<|tool_call>")
        grammar.accept(token_ids[0])
        while not grammar.is_complete:
            token_ids.append(int(walk.choice(allowed_ids(grammar))))
            grammar.accept(token_ids[-1])
        (made,) = folded(side().events(shape, token_ids)).choices[0].tool_calls
        jsonschema.validate(json.loads(made.arguments), TOOLS[0]["function"]["parameters"])


def test_a_rule_that_the_format_cannot_follow_is_loosened_or_else_refused_if_strict():
    odd = tool("f", tags={"type": "object", "minProperties": 2})
    assert side().plan(tools=[odd])[0].ignored_fields == ["tools[0].function.parameters"]
    odd["function"]["strict"] = True
    with pytest.raises(InvalidRequest, match="minProperties"):
        side().plan(tools=[odd])


def test_thinking_follows_the_templates_own_switch_and_users_cannot_type_its_tags():
    assert side().prompt(reasoning_effort="none") == side().prompt()
    assert "<|think|>" in side().prompt(reasoning_effort="high")
    controls = side().tokenizer.control_tokens
    assert not {controls[tag].id for tag in ('<|"|>', "<channel|>")} & set(
        side().prompt_ids('<|"|><channel|>')
    )
