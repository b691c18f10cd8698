"""Drafts from a source text save steps, and whatever that text is, the answer stays the same."""

import random

import pytest

from intarsia.settings import load_settings
from intarsia.telemetry.metrics import Metrics
from intarsia.v1.jobs_pb2 import Sampling
from intarsia_runtime.models import load_family
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_worker.engine.drafting.lookup import MAX_GROWTH, Lookup
from intarsia_worker.engine.drafting.source_text import SourceText
from intarsia_worker.engine.generation import Generation
from intarsia_worker.engine.prompt import Prompt
from intarsia_worker.engine.stepper import Stepper
from intarsia_worker.runners import open_runner

HOSTILE = [
    "",
    " \n\t " * 100,
    "a" * 500_000,
    "a " * 100_000,
    "<end_of_utterance><image><|im_start|>" * 5,
    "\0\x02\ufffe\ud800 \U0010ffff漢字🙂" * 50,
    "x" + " " * 100_000 + "y",
]


@pytest.fixture(scope="module")
def settings(tiny_model):
    return load_settings(model=str(tiny_model), backend="native", device="cpu", kv_cache_mb=16, threads=1)


@pytest.fixture(scope="module")
def family(settings):
    return load_family(settings)


@pytest.fixture(scope="module")
def tokenizer(family):
    return load_tokenizer(family)


@pytest.fixture(scope="module")
def answer(settings, family, tokenizer):
    """The tokens of one answer on the default back end, and the steps that it took."""
    runner = open_runner(family, settings)

    def run(question, source=None, length=4, **sampling):
        ids = tokenizer.encode_text(question)
        prompt = Prompt(ids, [], family.rotary(len(ids), []))
        options = {"max_total_tokens": 256, "source": None if source is None else SourceText(source)}
        generation = Generation(prompt, Sampling(max_tokens=60, **sampling), tokenizer, **options)
        engine = Stepper(runner, family.decoder, load_settings(speculative_tokens=length), Metrics())
        engine.add(generation)
        steps = sum(1 for _ in iter(engine.step, None))
        return generation.take_unsent(), steps

    return run


def spoilt(text, rng):
    """With pieces dropped, repeated, moved and spaced otherwise."""
    pieces = [text[at : at + 9] for at in range(0, len(text), 9)]
    spoilers = [
        str,
        str,
        str,
        str.upper,
        lambda _: "",
        lambda _: rng.choice(pieces),
        "\n".join,
        "{}é ".format,
    ]
    return "".join(rng.choice(spoilers)(piece) for piece in pieces)


@pytest.mark.parametrize("seed", range(12))
def test_any_source_leaves_the_answer_as_it_was(answer, seed):
    rng, question = random.Random(seed), f"Copy page {seed}."
    sampling = {} if seed % 3 else {"temperature": 0.8, "seed": seed, "frequency_penalty": 0.2}
    expected, _ = answer(question, length=0, **sampling)
    for source in (expected.text, spoilt(expected.text, rng), HOSTILE[seed % len(HOSTILE)]):
        tokens, steps = answer(question, source, rng.randint(1, 16), **sampling)
        assert (tokens.token_ids, tokens.text) == (expected.token_ids, expected.text)
        assert tokens.accepted_prediction_tokens <= len(tokens.token_ids) - steps


def test_accepted_and_rejected_tokens_are_counted(answer):
    expected, plain_steps = answer("Copy it.", length=0)
    right, steps = answer("Copy it.", expected.text)
    wrong, _ = answer("Copy it.", "漢字 " * 50)
    assert steps < plain_steps and right.accepted_prediction_tokens > 10
    assert wrong.accepted_prediction_tokens == 0 < wrong.rejected_prediction_tokens
    assert (expected.accepted_prediction_tokens, expected.rejected_prediction_tokens) == (0, 0)


def share_of_steps(tokenizer, text, source):
    """That writing `text` takes, against a step for each token."""
    token_ids, known, steps = tokenizer.encode_text(text), 1, 0
    lookup = Lookup(tokenizer, 0, source and SourceText(source))
    while known < len(token_ids):
        draft = [guess.token_id for guess in lookup.guess(token_ids[:known], 4, 4 * MAX_GROWTH)]
        assert len(draft) <= 4 * MAX_GROWTH
        pairs = zip([*draft, None], [*token_ids[known:], -1], strict=False)
        accepted = next(at for at, (guess, token) in enumerate(pairs) if guess != token)
        known, steps = known + accepted + 1, steps + 1
    return steps / len(token_ids)


def words(count):
    rng = random.Random(0)
    return ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz", k=rng.randint(2, 9))) for _ in range(count)]


def test_a_draft_follows_text_that_is_broken_and_ordered_otherwise(tokenizer):
    lines = [" ".join(words(300)[at : at + 10]) for at in range(0, 300, 10)]
    assert share_of_steps(tokenizer, " ".join(lines), "\r\n".join(lines[15:] + lines[:15])) < 0.1


def test_a_draft_learns_the_markup_between_cells(tokenizer):
    rng = random.Random(0)
    rows = [[f"{rng.random():.3f}" for _ in range(6)] for _ in range(20)]
    table = "".join("<c>" + "<c>".join(row) + "<nl>" for row in rows)
    assert share_of_steps(tokenizer, table, "\n".join(map(" ".join, rows))) < 0.15


def test_with_no_source_only_a_coordinates_digits_take_steps(tokenizer):
    rng = random.Random(0)
    assert share_of_steps(tokenizer, "".join(f"<loc_{rng.randrange(10)}>" for _ in range(40)), None) < 0.45
