"""A second model's drafts save steps, and whatever that model is, the answer stays the same."""

import json
import random
from functools import cache

import numpy as np
import pytest

from intarsia.errors import ConfigError
from intarsia.settings import load_settings
from intarsia.v1.jobs_pb2 import Sampling
from intarsia_runtime.kernels.targets import host_targets
from intarsia_runtime.models import load_family
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_worker.engine.drafting import small_model
from intarsia_worker.engine.drafting.choice import drafter_settings, open_drafter, open_small_model
from intarsia_worker.engine.drafting.guessing import guess_from
from intarsia_worker.engine.drafting.planner import Planner
from intarsia_worker.engine.generation import Generation
from intarsia_worker.engine.prompt import Prompt
from intarsia_worker.engine.sampler import Draw, sample
from intarsia_worker.runners import open_runner
from intarsia_worker.text.grammar import Grammar, grammar_tokenizer
from testbed.tiny_models import tiny_checkpoint
from tests.worker.engine.test_engine_invariance import SAMPLINGS, Bench, run

pytestmark = pytest.mark.skipif(not host_targets(), reason="this CPU cannot run the native kernels")


def settings_of(name, **more):
    return load_settings(model=str(tiny_checkpoint(name)), device="cpu", kv_cache_mb=64, threads=1, **more)


@cache
def bench_of(name):
    family = load_family(settings := settings_of(name))
    return Bench(family, load_tokenizer(family), open_runner(family, settings))


def twin(bench):
    """The decoder itself, so that any guess that is wrong shows a fault."""
    own = drafter_settings(load_settings(threads=1), "twin").model_copy(update={"precision": "int8"})
    return open_small_model(bench.family, bench.family, own)


def drafting_engine(bench, drafter, **settings):
    """On a clock by which a decoder's step takes long and a drafter's call takes no time."""
    engine = bench.engine(**settings | {"speculative_tokens": 4})
    engine.planner = Planner(4, bool(bench.runner.num_states), lambda: engine.scheduler._step)
    engine.planner.model = drafter
    return engine


def of_text(bench, text, choice=0, **options):
    ids, sampling = bench.tokenizer.encode_text(text), Sampling(**{"max_tokens": 48} | options)
    schema = sampling.json_schema
    grammar = Grammar.from_json_schema(schema, grammar_tokenizer(bench.tokenizer)) if schema else None
    prompt = Prompt(ids, [], bench.family.rotary(len(ids), []))
    return Generation(
        prompt, sampling, bench.tokenizer, max_total_tokens=1024, choice=choice, grammar=grammar
    )


def tokens_read(drafter, monkeypatch):
    counts, logits = [], drafter._runner.logits

    def counting(batch):
        counts.append(len(batch.token_ids))
        return logits(batch)

    monkeypatch.setattr(drafter._runner, "logits", counting)
    return counts


@pytest.mark.parametrize("sampling", SAMPLINGS.values(), ids=SAMPLINGS)
@pytest.mark.parametrize("name", ["qwen3", "qwen3_5", "gemma4"])
def test_a_twin_draws_as_the_decoder_does(name, sampling):
    bench = bench_of(name)

    def choices():
        return [of_text(bench, "Say what you know of apples and pears.", each, **sampling) for each in (0, 1)]

    plain, drafting = bench.engine(), drafting_engine(bench, twin(bench))
    outcomes, record = [], drafting.planner._odds.record

    def recording(guess, was_right):
        outcomes.extend([was_right] * guess.kind.endswith("model"))
        record(guess, was_right)

    drafting.planner._odds.record = recording
    assert run(drafting, *choices()) == run(plain, *choices())
    assert np.mean(outcomes) > 0.97 and drafting.num_steps < 0.6 * plain.num_steps


@pytest.mark.parametrize("seed", range(8))
def test_any_drafter_leaves_any_mix_of_answers_as_they_were(seed, monkeypatch):
    rng = random.Random(seed)
    for name, value in {"WINDOW": 64, "FIRST": 8, "STRIDE": 24, "READ": rng.choice([20, 96])}.items():
        monkeypatch.setattr(small_model, f"{name}_TOKENS", value)
    monkeypatch.setattr(small_model, "LANES", rng.choice([1, 2, 8]))
    bench = bench_of(rng.choice(["qwen3_5", "gemma4"]))
    other = bench_of(rng.choice(["qwen3", "qwen3_5", "gemma4"])).family  # with a vocabulary of another size
    drafter = open_small_model(other, bench.family, drafter_settings(load_settings(threads=1), "other"))
    jobs = [
        {"image": rng.randrange(2), "choice": rng.randrange(2), **rng.choice(list(SAMPLINGS.values()))}
        | {"max_tokens": rng.randint(40, 90)}
        for _ in range(rng.randint(2, 4))
    ]
    expected = [run(bench.engine(), bench.generation(**job))[0] for job in jobs]
    limits = {"pool_tokens": rng.choice([256, 2048]), "max_step_tokens": rng.choice([9, 512])}
    engine, counts = drafting_engine(bench, drafter, **limits), tokens_read(drafter, monkeypatch)
    assert run(engine, *(bench.generation(**job) for job in jobs)) == expected
    assert counts and not drafter._lanes


@pytest.mark.parametrize("method", ["prepare", "guess", "observe", "forget", "_fitted"])
def test_a_drafter_that_fails_is_dropped_and_the_answers_go_on(method, monkeypatch, caplog):
    bench, calls = bench_of("qwen3"), []
    sound = getattr(drafter := twin(bench), method)

    def failing(*arguments):
        calls.append(method)
        if len(calls) == 2:
            raise MemoryError
        return sound(*arguments)

    def choices():
        return [of_text(bench, "Pears?", temperature=1, max_tokens=count) for count in (20, 30, 60)]

    monkeypatch.setattr(drafter, method, failing)
    assert run(drafting_engine(bench, drafter), *choices()) == run(bench.engine(), *choices())
    assert len(calls) == 2 and "goes on without it" in caplog.text


def test_a_prompt_is_read_after_the_first_token_in_parts_and_once_for_a_chat(monkeypatch):
    bench, text = bench_of("qwen3"), "".join(random.Random(0).choices("abcdefgh ", k=400))
    engine = drafting_engine(bench, drafter := twin(bench))
    counts, first = tokens_read(drafter, monkeypatch), of_text(bench, text)
    engine.add(first)
    while not first.first_token_at:
        engine.step()
    assert not counts
    run(engine)
    assert max(counts) == small_model.READ_TOKENS and sum(counts) > len(first.prompt.token_ids)
    counts.clear()
    run(engine, of_text(bench, text + "And then?", max_tokens=20))
    assert 0 < sum(counts) < 100


def test_no_model_drafts_while_a_first_token_is_awaited(monkeypatch):
    bench = bench_of("qwen3")
    engine = drafting_engine(bench, drafter := twin(bench), max_step_tokens=16)
    counts, later = tokens_read(drafter, monkeypatch), of_text(bench, "Why so late? " * 9)
    engine.add(of_text(bench, "Hello.", max_tokens=900, temperature=1))
    while not counts:
        engine.step()
    counts.clear()
    engine.add(later)
    while not later.first_token_at:
        engine.step()
    assert not counts


@pytest.mark.parametrize("seed", range(4))
def test_a_guess_is_the_token_that_the_sampler_draws_from_the_same_logits(seed):
    rng = np.random.default_rng(seed)
    for position in range(50):
        logits = 4 * rng.standard_normal((1, 3000), np.float32)
        draw = Draw(
            temperature=rng.choice([0, 0.3, 1]),
            top_k=rng.choice([0, 5, 4000]),
            top_p=rng.choice([1, 0.8]),
            min_p=rng.choice([0, 0.1]),
            allowed=rng.integers(-(2**31), 2**31, 94, np.int32) if position % 2 else None,
            noise_key=(seed, 1, position),
        )
        (guess,) = guess_from(logits[0].copy(), draw)
        assert guess.token_id == sample(logits, [draw])[0].token_id and 0 < guess.confidence <= 1
    assert guess_from(np.full(3000, np.nan, np.float32), draw) == []


def named(bench, model):
    settings = load_settings(draft_model=str(model), threads=1)
    return open_drafter(bench.family, bench.tokenizer, bench.runner, settings)


def test_a_vocabulary_may_be_padded_or_extended_otherwise():
    bench = bench_of("qwen3")
    size = json.loads((tiny_checkpoint("qwen3") / "config.json").read_text())["vocab_size"]
    assert named(bench, tiny_checkpoint("qwen2", text={"vocab_size": size + 128}))
    assert named(bench, "none") is None


@pytest.mark.parametrize(
    ("name", "cause"), [("llama", "does not write with the vocabulary"), ("bert", "has no decoder")]
)
def test_a_model_that_cannot_draft_is_refused(name, cause):
    with pytest.raises(ConfigError, match=f"--draft-model .*{cause}"):
        named(bench_of("qwen3"), tiny_checkpoint(name))
