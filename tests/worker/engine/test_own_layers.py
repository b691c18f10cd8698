"""A checkpoint's draft layers beside Transformers'. Wrong ones would change no answer, and only be slow."""

import copy
import shutil
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache
from queue import SimpleQueue
from unittest.mock import patch

import numpy as np
import pytest
import torch
from numpy.linalg import norm
from safetensors.torch import load_file, save_file

from intarsia.errors import ConfigError
from intarsia.settings import load_settings
from intarsia.telemetry.metrics import Metrics
from intarsia.v1.common_pb2 import DETAIL_HIGH
from intarsia.v1.jobs_pb2 import Sampling
from intarsia.v1.vision_pb2 import ImageLayout
from intarsia_runtime.kernels.targets import host_targets
from intarsia_runtime.models.siblings import sibling_of
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_worker.engine.drafting.base import Guess
from intarsia_worker.engine.drafting.choice import open_drafter
from intarsia_worker.engine.drafting.lookup import TextDrafter
from intarsia_worker.engine.drafting.own_layers import RECENT_TOKENS, OwnLayersDrafter
from intarsia_worker.engine.drafting.planner import Planner
from intarsia_worker.engine.drafting.sibling import bring_in
from intarsia_worker.engine.generation import Generation
from intarsia_worker.engine.prompt import Prompt
from intarsia_worker.engine.sequence import Slot
from intarsia_worker.engine.stepper import Stepper
from intarsia_worker.runners import open_runner
from testbed.building import building_in_process
from testbed.tiny_models import tiny_checkpoint
from tests.runtime.models.helpers import open_model, picture, tiny_family, turn
from tests.support import oracle
from tests.support.dequantised import round_trip
from tests.support.oracle_drafts import AssistantOracle, MtpOracle

pytestmark = pytest.mark.skipif(not host_targets(), reason="this CPU cannot run the native kernels")

NAMES = ("qwen3_5_mtp", "qwen3_5_moe_mtp", "gemma4", "gemma4_moe")
GUESS_FROM = "intarsia_worker.engine.drafting.own_layers.guess_from"
ANSWER_TOKENS = 40
MOST_GUESSES = 4
WRONG_AT = (0, 2, 3)  # of every ten positions, so that drafts fail after none, one and all of their guesses


@dataclass(eq=False)
class Question:
    inputs: dict  # Transformers'
    prompt: Prompt
    answer: list


@contextmanager
def always_drafting():
    """With the model alone, whatever the clock says."""
    no_hints = patch.object(TextDrafter, "guess", lambda _, drafts: [[] for _ in drafts])
    with patch.multiple(Planner, _worth=lambda *_: 1, _call_pays=lambda _, drafts: drafts), no_hints:
        yield


class Scripted(OwnLayersDrafter):
    """Guesses from the known answer, and keeps the logits by (question, known tokens, drafted tokens)."""

    def __init__(self, runner, questions):
        super().__init__(runner)
        self.logits, self._questions = {}, questions

    def guess(self, drafts):
        rows = []
        with patch(GUESS_FROM, lambda row, _: rows.append(row)):
            super().guess(drafts)
        guesses = []
        for draft, row in zip(drafts, rows, strict=True):
            question, count = self._questions[draft.generation], len(draft.generation.sequence.token_ids)
            self.logits[question, count, tuple(draft.token_ids)] = row.copy()
            index = count + len(draft.token_ids) - len(question.prompt.token_ids)
            token_id = 40 + index if index % 10 in WRONG_AT else question.answer[index]
            guesses.append([Guess(token_id, 1)] * (len(draft.token_ids) < MOST_GUESSES))
        return guesses


class Bench:
    def __init__(self, name, model=None):
        self.family = open_model(model or tiny_checkpoint(name))
        self.reference = oracle.load(tiny_checkpoint(name))
        self.tokenizer, network = load_tokenizer(self.family), copy.deepcopy(self.reference.network)
        settings = load_settings(backend="native", precision="int8", kv_cache_mb=48, threads=1)
        with building_in_process():
            self.runner = open_runner(self.family, settings)
            if name.startswith("gemma"):
                folder = tiny_checkpoint(f"{name}_assistant")
                self.runner.add_draft_layers(open_model(folder).layers_for(self.family))
                self.oracle = AssistantOracle(network, folder)
            else:
                self.oracle = MtpOracle(network)
        # With the same rounded weights, the limit can lie below what a position that is one off does.
        for layer in torch.nn.ModuleList(
            [network.get_decoder(), network.lm_head, self.oracle.drafter]
        ).modules():
            if isinstance(layer, torch.nn.Linear):
                weight = layer.weight.detach().numpy()
                weight[:] = round_trip(weight)

    @cache  # noqa: B019
    def question(self, text, with_image=True):
        image = picture(192, 128) if with_image else None
        inputs = dict(self.reference.inputs([turn("Look.", *[image] * with_image, text)]))
        if not with_image:  # so short that each key counts
            inputs = {name: tensor[:, -3:] for name, tensor in inputs.items()}
        token_ids, slots, layouts = inputs["input_ids"][0].tolist(), [], []
        if with_image:
            embedding = self.reference.embed(image)
            slots = [Slot(token_ids.index(self.reference.network.config.image_token_id), len(embedding), "a")]
            rows, columns = self.family.plan_image(*image.size, DETAIL_HIGH, 0).grid
            layouts = [
                ImageLayout(grid_rows=rows, grid_columns=columns, pieces=[{"position": slots[0].position}])
            ]
        prompt = Prompt(token_ids, slots, self.family.rotary(len(token_ids), layouts))
        for slot in slots:
            prompt.fill(slot, embedding)
        question = Question(inputs, prompt, [])
        (question.answer,) = self.answer(self.engine(speculative_tokens=0), question)
        return question

    def engine(self, pool_tokens=2048, **settings):
        self.runner.num_blocks = pool_tokens // self.runner.block_size
        engine = Stepper(self.runner, self.family.decoder, load_settings(**settings), Metrics())
        engine.questions = {}
        engine.planner.model = Scripted(self.runner, engine.questions)
        return engine

    def answer(self, engine, *questions):
        sampling = Sampling(max_tokens=ANSWER_TOKENS, temperature=1.5, seed=3)
        engine.generations = [
            Generation(q.prompt, sampling, self.tokenizer, max_total_tokens=512) for q in questions
        ]
        engine.questions.update(zip(engine.generations, questions, strict=True))
        for generation in engine.generations:
            engine.add(generation)
        with always_drafting():
            while engine.step() is not None:
                pass
        return [generation.sequence.token_ids[-ANSWER_TOKENS:] for generation in engine.generations]

    def drafts(self, engine, *questions):
        """The logits of each guess. The answers are the undrafted ones."""
        engine.planner.model.logits = {}
        assert self.answer(engine, *questions) == [question.answer for question in questions]
        return engine.planner.model.logits

    def error(self, question):
        """The median among first guesses, or among second ones and so on: the largest of those."""
        logits, errors, same_clusters = self.drafts(self.engine(), question), defaultdict(list), []
        self.oracle.follow(question.inputs, question.answer)
        for count, draft in {count: draft for _, count, draft in logits}.items():
            for depth, expected in enumerate(self.oracle.logits(count, draft)):
                found = logits[question, count, draft[:depth]]
                scored = np.isfinite(found)
                if not scored.all():
                    same_clusters.append((scored == (chosen := expected > expected.min())).all())
                    scored &= chosen
                errors[depth].append(norm((found - expected)[scored]) / norm(expected[scored]))
        # At a near-tie, rounding may choose another expert or cluster, and so a few guesses are further off.
        assert sum(same_clusters) >= 0.7 * len(same_clusters)
        assert sorted(errors) == list(range(MOST_GUESSES + 1))
        return np.max([np.median(each) for each in errors.values()])


@pytest.fixture(scope="module", params=NAMES)
def bench(request):
    return Bench(request.param)


@pytest.mark.parametrize("with_image", [True, False])
def test_chained_guesses_have_the_logits_of_transformers(bench, with_image):
    assert bench.error(bench.question("What is this?", with_image)) < 0.06


def test_no_bit_of_a_guess_depends_on_chunks_neighbours_prefix_hits_or_preemption(bench):
    questions = [bench.question(text) for text in ("What is this?", "Describe the colour of this picture.")]
    expected = {}
    for question in questions:
        expected |= bench.drafts(bench.engine(), question)

    def assert_same(found):
        common = found.keys() & expected.keys()
        for question in {question for question, _, _ in found}:
            assert sum(key[0] is question for key in common) > 20
        for key in common:
            np.testing.assert_array_equal(found[key], expected[key])

    for step_tokens in (16, 23):
        assert_same(bench.drafts(bench.engine(max_step_tokens=step_tokens), *questions))

    engine = bench.engine()
    bench.drafts(engine, questions[0])
    assert_same(bench.drafts(engine, questions[1]))
    assert engine.generations[0].sequence.num_cached_tokens

    engine = bench.engine(pool_tokens=len(questions[1].prompt.token_ids) + 80)
    assert_same(bench.drafts(engine, *questions))
    assert engine.scheduler.num_preemptions


def drafter_of(model, **more):
    family = open_model(model)
    settings = load_settings(kv_cache_mb=16, threads=1, device="cpu", **more)
    with building_in_process():
        runner = open_runner(family, settings)
        return open_drafter(family, load_tokenizer(family), runner, settings), runner


def changed_copy(name, folder, **tensors):
    shutil.copytree(tiny_checkpoint(name), folder)
    for shard in folder.glob("*.safetensors"):
        save_file({key: tensors.get(key, own).clone() for key, own in load_file(shard).items()}, shard)
    return folder


@pytest.mark.parametrize(("earlier", "latest", "reach"), [(300, 70, 128), (5, 191, 192), (5, 192, 256)])
def test_the_head_is_read_as_far_as_the_latest_words_reach(earlier, latest, reach):
    family = open_model(model := tiny_checkpoint("qwen3_5_mtp"))
    (drafter, runner), tokenizer, rows = drafter_of(model), load_tokenizer(family), []
    controls = [token.id for token in tokenizer.control_tokens.values()]
    token_ids = [earlier, *[5] * RECENT_TOKENS, latest, *controls]
    prompt = Prompt(token_ids, [], family.rotary(len(token_ids), []))
    for each in (drafter, OwnLayersDrafter(runner)):
        engine = Stepper(runner, family.decoder, load_settings(), Metrics())
        engine.planner.model = each
        engine.add(
            Generation(prompt, Sampling(max_tokens=4, logit_bias={9: 100}), tokenizer, max_total_tokens=512)
        )
        with always_drafting(), patch(GUESS_FROM, lambda row, _: rows.append(row.copy()) or []):
            list(iter(engine.step, None))
    short, whole = rows
    np.testing.assert_array_equal(short[:reach], whole[:reach])
    assert np.isneginf(short[reach:]).all() and np.isfinite(whole).all()


@pytest.mark.parametrize("off", [{"draft_model": "none"}, {"speculative_tokens": 0}, {"backend": "torch"}])
def test_layers_that_are_not_used_take_no_room(off):
    drafter, runner = drafter_of(tiny_checkpoint("qwen3_5_mtp"), **off)
    assert (drafter, runner.num_blocks) == (None, drafter_of(tiny_checkpoint("qwen3_5"), **off)[1].num_blocks)


def test_a_model_whose_own_layer_is_broken_goes_on_without_it(tmp_path, caplog):
    model = changed_copy("qwen3_5_mtp", tmp_path / "model", **{"mtp.fc.weight": torch.zeros(8, 8)})
    assert drafter_of(model)[0] is None
    assert "does not draft with its own mtp layer" in caplog.text and "(8, 4)" in caplog.text


@pytest.mark.parametrize(
    ("model", "assistant", "more", "cause"),
    [
        ("gemma3", "gemma4", {}, "only for Gemma 4"),
        ("gemma4", "gemma4_moe", {}, "does not fit the model's keys"),
        ("gemma4", "gemma4", {"backend": "torch"}, "only on the native back end"),
    ],
)
def test_an_assistant_that_cannot_draft_is_refused(model, assistant, more, cause):
    with pytest.raises(ConfigError, match=f"--draft-model .*{cause}"):
        drafter_of(tiny_checkpoint(model), draft_model=str(tiny_checkpoint(f"{assistant}_assistant")), **more)


@pytest.mark.parametrize(
    ("name", "width", "vocab_size", "size"),
    [
        ("gemma4", 1536, 262144, "E2B"),
        ("gemma4_moe", 2816, 262144, "26B-A4B"),
        ("gemma4", 1536, 65536, None),
        ("gemma3", 5376, 262144, None),
    ],
)
def test_an_assistant_is_known_by_the_decoders_shape(name, width, vocab_size, size):
    family = tiny_family(name)
    found = sibling_of(
        replace(family.decoder, hidden_size=width, vocab_size=vocab_size), load_tokenizer(family)
    )
    assert (found and found.model) == (size and f"google/gemma-4-{size}-it-assistant")


async def test_a_cached_assistant_joins_in_the_middle_of_an_answer_and_guesses_right(tmp_path, monkeypatch):
    repository, revision = tmp_path / "models--google--tiny-assistant", "0" * 40
    shutil.copytree(tiny_checkpoint("gemma4_agreeing_assistant"), repository / "snapshots" / revision)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(revision)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    family = open_model(model := tiny_checkpoint("gemma4_agreeing"))
    runner, tokenizer, settings = (
        drafter_of(model)[1],
        load_tokenizer(family),
        load_settings(model=str(model)),
    )
    engine, arrived = Stepper(runner, family.decoder, settings, Metrics()), SimpleQueue()
    sampling = Sampling(max_tokens=100, temperature=1, seed=3)
    plain, drafted = (
        Generation(Prompt([5, 6, 7], [], family.rotary(3, [])), sampling, tokenizer, max_total_tokens=512)
        for _ in range(2)
    )
    with always_drafting(), building_in_process():
        engine.add(plain)
        assert sum(1 for _ in iter(engine.step, None)) == 100
        engine.add(drafted)
        for _ in range(20):
            engine.step()
        await bring_in("google/tiny-assistant", family, runner, settings, [drafted.sequence], arrived.put)
        engine.planner.model = arrived.get(timeout=120)
        assert sum(1 for _ in iter(engine.step, None)) < 50
    assert drafted.sequence.token_ids == plain.sequence.token_ids
