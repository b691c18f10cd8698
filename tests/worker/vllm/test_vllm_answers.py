"""The engine gives the tokens that our own sampler gives, from any point of an answer.

Each test runs on the stand-in, and on a real vLLM in fp32 where $PEERS has one.
"""

import asyncio
import json
from contextlib import asynccontextmanager
from dataclasses import replace

import jsonschema
import numpy as np
import pytest

from intarsia.errors import ConfigError
from intarsia.settings import load_settings
from intarsia.telemetry.metrics import Metrics
from intarsia_worker.engine.generation import Generation
from intarsia_worker.engine.paged import PagedEngine
from intarsia_worker.engine.protocol import Progress
from intarsia_worker.engine.sampler import sample
from testbed.tiny_models import tiny_checkpoint
from testbed.vllm_server import FLAGS, VllmProcess
from tests.worker.vllm.asking import KEY, SCHEMA, Model, Run, needs_vllm, tools
from tests.worker.vllm.stand_in import StandIn, ToyDecoder

REAL = [pytest.mark.slow, needs_vllm]
JSON = {"json_schema": json.dumps(SCHEMA), "max_tokens": 90}


class ToyEngine:
    """Our own sampler on the stand-in's decoder."""

    def __init__(self, model):
        self._model, self._decoder = model, ToyDecoder(model.family)

    async def add(self, request):
        prompt, rows = request.prompt, self._decoder.rows(request.prompt.token_ids)
        for slot, embedding in prompt.embeddings.items():
            rows[slot.position : slot.end] = embedding
        generation = Generation(
            prompt,
            request.sampling,
            self._model.tokenizer,
            max_total_tokens=1024,
            stop_token_ids=self._model.family.stop_token_ids,
            grammar=request.grammar and request.grammar.copy(),
            shape=request.shape,
        )
        next_logits = self._decoder.after(rows, prompt.rotary.prompt_positions)
        while not generation.is_over:
            logits = next_logits(generation.sequence.token_ids[len(rows) :])
            generation.accept(*sample(logits[None], [generation.draw()]))
        request.on_progress(Progress(generation.take_unsent()))

    def abort(self, request):
        pass


@pytest.fixture(
    scope="module",
    params=[
        "stand-in spliced",
        "stand-in grid",
        pytest.param("real spliced", marks=REAL),
        pytest.param("real grid", marks=REAL),
    ],
)
def served(request):
    """A model, and a real server of it or None."""
    server, route = request.param.split()
    model = request.getfixturevalue(f"{route}_model")
    if server == "real":
        with VllmProcess(model.name, *FLAGS, f"--api-key={KEY}") as process:
            yield model, process.url
    else:
        yield model, None


@pytest.fixture
def model(served):
    return served[0]


@asynccontextmanager
async def engines(model, url):
    if url:
        settings = load_settings(
            model=model.name, backend="torch", device="cpu", precision="fp32", kv_cache_mb=16, threads=1
        )
        own = PagedEngine(model.family, model.tokenizer, settings, Metrics())
        running = asyncio.create_task(own.run())
        try:
            async with model.engine(url, engine_api_key=KEY) as engine:
                yield engine, own
        finally:
            running.cancel()
            await asyncio.wait([running])
    else:
        stand_in = StandIn(model.family, model.name)
        await stand_in.start()
        async with model.engine(stand_in.url) as engine:
            yield engine, ToyEngine(model)
        await stand_in.kill()


@pytest.fixture
async def pair(served):
    """The engine on vLLM, and the reference."""
    async with engines(*served) as both:
        yield both


async def assert_matches(pair, request, cuts=4):
    """From the start, and from several points of the answer. Returns the choice, and the reference's."""
    engine, reference = pair
    (expected,) = (await Run(request).on(reference)).choices
    (whole,) = (await Run(request).on(engine)).choices
    assert whole.token_ids == expected.token_ids

    assert replace(whole, logprobs=[]) == replace(expected, logprobs=[])
    for cut in set(np.linspace(1, len(expected.token_ids) - 1, cuts, dtype=int).tolist()):
        (rest,) = (await Run(request, expected.token_ids[:cut]).on(engine)).choices
        assert rest.token_ids == expected.token_ids[cut:], f"after {cut} tokens"
        assert rest.finish_reason == expected.finish_reason
    return whole, expected


@pytest.mark.parametrize("images", [(), ((128, 64), (64, 96))], ids=["text", "images"])
async def test_a_plain_answer(pair, model, images):
    whole, _ = await assert_matches(pair, model.request(images))
    assert (len(whole.token_ids), whole.finish_reason) == (24, "length")


@pytest.mark.parametrize(
    "sampling",
    [
        {"presence_penalty": 1.5},
        {"frequency_penalty": 2, "presence_penalty": -1},
        {"no_repeat_ngram_size": 2},
        {"repetition_detection": {"max_pattern_size": 4, "min_count": 2}},
    ],
    ids=lambda sampling: next(iter(sampling)),
)
async def test_guards_against_repeats_count_the_whole_answer(pair, model, sampling):
    few = {model.id_of(letter): 16 for letter in "abcde"}  # so that tokens recur
    whole, _ = await assert_matches(pair, model.request(logit_bias=few, **sampling))
    unguarded = await Run(model.request(logit_bias=few)).on(pair[1])
    assert whole.token_ids != unguarded.choices[0].token_ids


async def test_a_repetition_penalty_counts_the_prompt(pair, model):
    whole, _ = await assert_matches(pair, model.request((), repetition_penalty=9))
    assert whole.text != (await Run(model.request(())).on(pair[1])).text


async def test_stop_strings_and_tokens(pair, model):
    (free,) = (await Run(model.request()).on(pair[1])).choices
    word = next(w for w in (free.text[i : i + 2] for i in range(8, 20)) if "\ufffd" not in w)
    stopped, _ = await assert_matches(pair, model.request(stop=[word]), cuts=1)
    assert (stopped.text, stopped.finish_reason) == (free.text.partition(word)[0], "stop")
    stopped, _ = await assert_matches(pair, model.request(stop_token_ids=[free.token_ids[9]]), cuts=1)
    assert stopped.token_ids[-1] == free.token_ids[9] and len(stopped.token_ids) <= 10
    for end_id in model.family.stop_token_ids:
        ended, _ = await assert_matches(pair, model.request(logit_bias={end_id: 100}), cuts=0)
        endless, _ = await assert_matches(pair, model.request(logit_bias={end_id: 100}, ignore_eos=True), 0)
        assert (ended.token_ids, endless.token_ids) == ([end_id], [end_id] * 24)


async def test_json_follows_its_schema(pair, model):
    whole, _ = await assert_matches(pair, model.request(**JSON))
    jsonschema.validate(json.loads(whole.text), SCHEMA)


async def test_json_goes_on_from_the_message_that_it_continues(pair, model):
    begun = '{"name": "a'
    rest, _ = await assert_matches(pair, model.request(begun=begun, **JSON), cuts=0)
    jsonschema.validate(json.loads(begun + rest.text), SCHEMA)


async def test_a_number_may_end_where_only_an_end_token_can_end_it(pair, model):
    """The model would rather write a letter, so the end token is drawn from the allowed ones."""
    bias = {model.id_of("x"): 100, model.id_of("7"): 25, min(model.family.stop_token_ids): 50}
    whole, _ = await assert_matches(
        pair, model.request(json_schema='{"type": "integer"}', logit_bias=bias), 1
    )
    assert whole.finish_reason == "stop" and whole.text.lstrip("-").isdigit()


@pytest.mark.parametrize("tool_choice", ["required", "auto"])
async def test_a_thought_and_a_call(pair, model, tool_choice):
    if "<tool_call>" not in model.tokenizer.control_tokens:
        pytest.skip("this model has no tools")
    chat = tools(tool_choice=tool_choice, forbids_parallel_calls=True, reasoning_effort="low")
    bias = {model.id_of("</think>"): 100, model.id_of("<tool_call>"): 90}
    whole, _ = await assert_matches(pair, model.request(chat=chat, logit_bias=bias, max_tokens=150))
    (call,) = whole.tool_calls
    jsonschema.validate(json.loads(call.arguments), SCHEMA)
    assert (call.name, whole.finish_reason) == ("count", "tool_calls")


@pytest.mark.parametrize(
    "sampling", [{"logprobs": 0}, {"logprobs": 3, **JSON, "max_tokens": 14}], ids=["free", "json"]
)
async def test_logprobs_are_the_models_own_even_under_a_schema(pair, model, sampling):
    assert_same_logprobs(*await assert_matches(pair, model.request(**sampling), cuts=0))


async def test_an_unlikely_token_takes_no_place_among_the_twenty_likeliest(pair, model):
    request = model.request(logprobs=20, max_tokens=4, logit_bias={model.id_of("x"): 100})
    whole, expected = await assert_matches(pair, request, cuts=0)
    assert any(each.chosen.logprob < each.top[-1].logprob for each in expected.logprobs)
    assert_same_logprobs(whole, expected)


def assert_same_logprobs(whole, expected):
    for found, wanted in zip(whole.logprobs, expected.logprobs, strict=True):
        for one, other in zip([found.chosen, *found.top], [wanted.chosen, *wanted.top], strict=True):
            assert (one.token_id, one.token_bytes) == (other.token_id, other.token_bytes)
            assert one.logprob == pytest.approx(other.logprob, abs=2e-3)


async def test_sampled_choices_differ_and_follow_their_seed(pair, model):
    async def texts(**sampling):
        result = await Run(model.request(temperature=1.5, n=3, max_tokens=12, **sampling)).on(pair[0])
        return [choice.text for choice in result.choices]

    first = await texts(seed=1)
    assert first == await texts(seed=1) and len({*first, *await texts(seed=2)}) == 6


@pytest.mark.parametrize("cut_off", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}], ids=str)
async def test_a_cut_off_that_leaves_one_token_is_greedy(served, pair, model, cut_off):
    if not served[1]:
        pytest.skip("the stand-in has no cut-offs")
    await assert_matches(pair, model.request(temperature=2, **cut_off), cuts=0)


async def test_requests_of_every_kind_share_a_batch(pair, model):
    requests = [
        model.request(),
        model.request((), repetition_penalty=9),
        model.request(frequency_penalty=2),
        model.request(((64, 64),), logprobs=2),
        model.request(**JSON),
    ]
    together = await asyncio.gather(*(Run(request).on(pair[0]) for request in requests))
    for request, found in zip(requests, together, strict=True):
        assert found.choices[0].token_ids == (await Run(request).on(pair[1])).choices[0].token_ids


async def test_another_model_is_refused_even_under_the_same_name(served):
    model, url = served
    if not url:
        pytest.skip("test_vllm_faults.py has this for the stand-in")
    other = Model(tiny_checkpoint(model.family.checkpoint.config["model_type"], seed=1))
    for name, message in ((other.name, "--served-model-name"), (model.name, "has other weights")):
        other.name = name
        with pytest.raises(ConfigError, match=message):
            async with other.engine(url, engine_api_key=KEY):
                pass


async def test_cached_tokens_are_reported(pair, model):
    request = model.request([(128, 64), (64, 96), (128, 128)])  # longer than one of vLLM's blocks
    await Run(request).on(pair[0])
    await (again := Run(request)).on(pair[0])
    assert 0 < again.cached_tokens <= len(again.request.prompt.token_ids)
