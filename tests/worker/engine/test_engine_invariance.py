"""In fp32 and on the native kernels, an answer does not depend on how the engine happened to compute it."""

import json
from dataclasses import dataclass

import numpy as np
import pytest

from intarsia.errors import ConfigError, InvalidRequest
from intarsia.settings import load_settings
from intarsia.telemetry.metrics import Metrics
from intarsia.v1.jobs_pb2 import Sampling
from intarsia_runtime.kernels.targets import host_targets
from intarsia_runtime.models import load_family
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_worker.engine.drafting.choice import drafter_settings, open_small_model
from intarsia_worker.engine.generation import Generation
from intarsia_worker.engine.prompt import Prompt
from intarsia_worker.engine.sequence import Slot
from intarsia_worker.engine.stepper import Stepper
from intarsia_worker.runners import open_runner
from intarsia_worker.text.grammar import Grammar, grammar_tokenizer
from testbed.tiny_models import tiny_checkpoint

needs_kernels = pytest.mark.skipif(not host_targets(), reason="this CPU cannot run the native kernels")

IMAGE_AT, IMAGE_ROWS = 21, 50
SCHEMA = {"type": "array", "items": {"enum": ["red apple", "green pear"]}, "minItems": 6, "maxItems": 6}
SAMPLINGS = {
    "greedy": {},
    "seeded": {"temperature": 0.9, "top_p": 0.9, "seed": 5},
    "penalties": {"frequency_penalty": 0.4, "presence_penalty": 0.3, "repetition_penalty": 1.1},
    "ngrams": {"no_repeat_ngram_size": 6},
    "schema": {"temperature": 1, "seed": 5, "json_schema": json.dumps(SCHEMA), "max_tokens": 90},
}


@dataclass
class Bench:
    family: object
    tokenizer: object
    runner: object

    def engine(self, pool_tokens=2048, **settings):
        self.runner.num_blocks = pool_tokens // self.runner.block_size
        settings = load_settings(**{"speculative_tokens": 0} | settings)
        return Stepper(self.runner, self.family.decoder, settings, Metrics())

    def generation(self, image=0, text="Describe this picture, please.", choice=0, **options):
        ids = self.tokenizer.encode_text("Look here and then say what it is." * 3)[:IMAGE_AT]
        ids += [7] * IMAGE_ROWS + self.tokenizer.encode_text(text)
        slot = Slot(IMAGE_AT, IMAGE_ROWS, f"image {image}")
        prompt = Prompt(ids, [slot], self.family.rotary(len(ids), []))
        shape = IMAGE_ROWS, self.family.decoder.embedding_width
        prompt.fill(slot, np.random.default_rng(image).standard_normal(shape, np.float32))
        sampling = Sampling(**{"max_tokens": 48, "logprobs": 0} | options)
        grammar = None
        if sampling.json_schema:
            grammar = Grammar.from_json_schema(sampling.json_schema, grammar_tokenizer(self.tokenizer))
        return Generation(
            prompt, sampling, self.tokenizer, max_total_tokens=256, choice=choice, grammar=grammar
        )


@pytest.fixture(
    scope="module",
    params=[
        ("idefics3", "torch", "fp32"),
        ("idefics3", "openvino", "fp32"),
        pytest.param(("qwen3_5", "native", "int8"), marks=needs_kernels),
        pytest.param(("gemma4_moe", "native", "int8"), marks=needs_kernels),
        pytest.param(("qwen3_5", "torch", "fp32"), marks=pytest.mark.slow),
    ],
    ids="-".join,
)
def bench(request):
    name, backend, precision = request.param
    settings = load_settings(
        model=str(tiny_checkpoint(name)),
        backend=backend,
        precision=precision,
        device="cpu",
        kv_cache_mb=64,
        threads=1,
    )
    family = load_family(settings)
    return Bench(family, load_tokenizer(family), open_runner(family, settings))


@pytest.fixture(params=SAMPLINGS)
def sampling(request):
    return SAMPLINGS[request.param]


def run(engine, *generations):
    for generation in generations:
        engine.add(generation)
    engine.num_steps = 0
    while engine.step() is not None:
        engine.num_steps += 1
    assert engine.pool.num_free == engine.pool.num_blocks
    assert engine.state_pool.num_free == engine.state_pool.num_blocks
    assert all(generation.finish_reason for generation in generations)
    return [generation.take_unsent() for generation in generations]


def assert_same(answers, expected):
    for answer, reference in zip(answers, expected, strict=True):
        assert (answer.token_ids, answer.text) == (reference.token_ids, reference.text)
        logprobs = [[entry.chosen.logprob for entry in tokens.logprobs] for tokens in (answer, reference)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=2e-3)


def alone(bench, images, **options):
    return [run(bench.engine(), bench.generation(image, **options))[0] for image in images]


def test_a_batch_gives_the_answers_of_single_runs(bench, sampling):
    expected = alone(bench, range(4), **sampling)
    assert_same(run(bench.engine(), *(bench.generation(image, **sampling) for image in range(4))), expected)


@pytest.mark.parametrize("chunk", [1, 13, IMAGE_AT + 9])
def test_any_chunk_size_gives_the_same_answer(bench, chunk):
    expected = alone(bench, [0])
    assert_same(run(bench.engine(max_step_tokens=chunk), bench.generation()), expected)


def test_a_prefix_hit_that_ends_inside_an_image_gives_the_same_answer(bench):
    expected, engine, second = alone(bench, [0], text="Why?"), bench.engine(), bench.generation(text="Why?")
    run(engine, bench.generation())
    assert_same(run(engine, second), expected)
    assert IMAGE_AT < second.sequence.num_cached_tokens < IMAGE_AT + IMAGE_ROWS


def test_another_image_never_hits_the_first_ones_blocks(bench):
    expected, engine, second = alone(bench, [1]), bench.engine(), bench.generation(1)
    (first,) = run(engine, bench.generation(0))
    assert_same(run(engine, second), expected)
    assert second.sequence.num_cached_tokens <= IMAGE_AT
    assert first.token_ids != expected[0].token_ids


def test_preemption_gives_the_same_answers(bench, sampling):
    options = sampling | {"max_tokens": 90}
    expected, engine = alone(bench, range(3), **options), bench.engine(pool_tokens=256)
    assert_same(run(engine, *(bench.generation(image, **options) for image in range(3))), expected)
    assert engine.scheduler.num_preemptions > 0


@pytest.mark.parametrize("num_states", [1, 2, 9])
def test_drafting_choices_that_share_a_prompt_and_few_state_slots_give_their_own_answers(
    bench, num_states, monkeypatch
):
    monkeypatch.setattr(bench.runner, "num_states", min(num_states, bench.runner.num_states))
    favoured = dict.fromkeys(bench.tokenizer.encode_text("x") + bench.tokenizer.encode_text("y"), 50)
    options = {"logit_bias": favoured, "max_tokens": 24, "temperature": 2, "seed": 5}
    expected = [alone(bench, [0], choice=choice, **options)[0] for choice in range(3)]
    choices = [bench.generation(choice=choice, **options) for choice in range(3)]
    assert_same(run(bench.engine(speculative_tokens=4, max_step_tokens=9), *choices), expected)
    assert len({answer.text for answer in expected}) == 3


def test_speculation_gives_the_same_answer(bench, sampling):
    # A few favoured tokens make the answer repeat itself, so that drafts both hit and miss.
    options = {
        "logit_bias": dict.fromkeys(bench.tokenizer.encode_text("x") + bench.tokenizer.encode_text("y"), 50)
    }
    expected, engine = alone(bench, [0], **sampling, **options), bench.engine(speculative_tokens=4)
    assert_same(run(engine, bench.generation(**sampling, **options)), expected)
    assert engine.num_steps < len(expected[0].token_ids)


@needs_kernels
def test_a_draft_model_serves_any_back_end(bench):
    options, engine = SAMPLINGS["seeded"], bench.engine(speculative_tokens=4)
    small = drafter_settings(load_settings(threads=1), "twin")
    engine.planner.model = drafter = open_small_model(bench.family, bench.family, small)
    assert_same(run(engine, bench.generation(**options)), alone(bench, [0], **options))
    assert any(lane.held for lane in drafter._free)


def test_a_replayed_answer_goes_on_as_it_would_have(bench, sampling):
    (whole,), resumed = alone(bench, [0], **sampling), bench.generation(**sampling)
    resumed.replay(whole.token_ids[:11])
    (rest,) = run(bench.engine(), resumed)
    assert rest.token_ids == whole.token_ids[11:]
    assert whole.text.endswith(rest.text)


def test_a_loop_ends_at_the_same_token_when_drafted_or_replayed(bench):
    (x,) = bench.tokenizer.encode_text("x")
    options = {"logit_bias": {x: 100}, "repetition_detection": {"max_pattern_size": 4, "min_count": 19}}
    resumed, drafting = bench.generation(**options), bench.engine(speculative_tokens=4)
    resumed.replay([x] * 11)
    answers = *alone(bench, [0], **options), *run(drafting, bench.generation(**options))
    assert [(answer.text, answer.finish_reason) for answer in answers] == [("x" * 19, "repetition")] * 2
    assert drafting.num_steps < 19
    assert run(bench.engine(), resumed)[0].text == "x" * 8


def test_a_schema_wins_over_the_bar_on_repeats(bench):
    (answer,) = alone(bench, [0], **SAMPLINGS["schema"] | {"no_repeat_ngram_size": 1, "max_tokens": 150})
    assert len(json.loads(answer.text)) == 6


def test_a_schema_is_enforced(bench):
    (answer,) = alone(bench, [0], **SAMPLINGS["schema"])
    assert answer.finish_reason == "stop"
    assert [item in SCHEMA["items"]["enum"] for item in json.loads(answer.text)] == [True] * 6


@pytest.mark.parametrize(
    "schema",
    [{"const": "a" * 5000}, {"properties": {"a": {"$ref": "#"}}, "required": ["a"], "type": "object"}],
)
def test_a_schema_that_would_slow_every_step_is_refused(bench, schema):
    with pytest.raises(InvalidRequest, match="cannot be enforced"):
        bench.generation(json_schema=json.dumps(schema))


def test_a_frequency_penalty_counts_each_use(bench):
    (x,), (y,) = map(bench.tokenizer.encode_text, "xy")
    (answer,) = alone(bench, [0], logit_bias={x: 100, y: 50}, frequency_penalty=2)
    assert answer.text.startswith("x" * 10)
    assert "y" in answer.text


def test_a_pool_too_small_for_one_request_is_refused_at_start(bench):
    with pytest.raises(ConfigError, match=r"holds 256 tokens: raise --kv-cache-mb"):
        bench.engine(pool_tokens=256, max_model_len=257)
