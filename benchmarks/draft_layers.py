"""What a checkpoint's own drafter costs, and how often it must be right to pay.

python -m benchmarks.draft_layers MODEL [--draft-model ASSISTANT] [--precision int4]

Random weights guess nothing right. So each guess is computed, and then replaced by the right token with a
given chance. The engine's own rule decides how far to draft. Guesses from earlier text are off.
"""

import argparse
import random
import time
from collections import defaultdict
from statistics import median
from unittest.mock import patch

from intarsia.settings import load_settings
from intarsia.telemetry.metrics import Metrics
from intarsia.v1.jobs_pb2 import Sampling
from intarsia_runtime.models import load_with_decoder
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_worker.engine.drafting.base import Guess
from intarsia_worker.engine.drafting.choice import open_drafter
from intarsia_worker.engine.drafting.lookup import TextDrafter
from intarsia_worker.engine.drafting.own_layers import OwnLayersDrafter
from intarsia_worker.engine.generation import Generation
from intarsia_worker.engine.prompt import Prompt
from intarsia_worker.engine.stepper import Stepper
from intarsia_worker.runners import open_runner

TEMPERATURE = 0.1  # makes random logits about as peaked as a trained model's
UNDRAFTED = "undrafted"


class Scripted(OwnLayersDrafter):
    """At a chance of 0 it still claims to be nearly sure, as a drafter that is broken might."""

    def __init__(self, runner, chance, reach):
        super().__init__(runner)
        self._reach = lambda generations: reach
        self.answer, self.seconds = [], []
        self._chance, self._random = chance, random.Random(0)

    def guess(self, drafts):
        started = time.perf_counter()
        super().guess(drafts)
        self.seconds.append(time.perf_counter() - started)
        (draft,) = drafts
        right = self.answer[len(draft.generation.sequence.token_ids) + len(draft.token_ids)]
        return [[Guess(right ^ (self._random.random() >= self._chance), self._chance or 0.9)]]


class Contender:
    """An engine with a pool of its own. The weights are mapped, so all contenders share them."""

    def __init__(self, family, tokenizer, settings, chance, reach=None):
        runner = open_runner(family, settings)
        self.engine = Stepper(runner, family.decoder, settings, Metrics())
        if chance != UNDRAFTED:
            if not open_drafter(family, tokenizer, runner, settings):
                raise SystemExit("this model has no draft layers; give its assistant as --draft-model")
            self.engine.planner.model = Scripted(runner, chance, reach)
        self.first_seconds, self.seconds, self.guesses = [], [], []


def compare(family, tokenizer, contenders, options):
    """Each round has a new prompt. Returns the seconds of steps with no prompt in them, by their rows."""
    steps = defaultdict(list)
    for seed in range(options.rounds):
        token_ids = random.Random(seed).choices(range(300), k=options.prompt_tokens)
        prompt = Prompt(token_ids, [], family.rotary(len(token_ids), []))
        sampling = Sampling(max_tokens=options.tokens + 1, temperature=TEMPERATURE, seed=seed)
        answer = None
        for each in contenders.values():
            engine, drafter = each.engine, each.engine.planner.model
            if drafter:
                drafter.answer = answer
            engine.add(generation := Generation(prompt, sampling, tokenizer, max_total_tokens=10**6))
            started = time.perf_counter()
            while not generation.first_token_at:
                engine.step()
            each.first_seconds.append((first := time.perf_counter()) - started)
            with timing_steps(engine.runner, steps if drafter else defaultdict(list)):
                while engine.step():
                    pass
            each.seconds.append(time.perf_counter() - first)
            each.guesses.append(len(drafter.seconds) - sum(each.guesses) if drafter else 0)
            answer = answer or generation.sequence.token_ids
            assert generation.sequence.token_ids == answer
    return steps


def timing_steps(runner, seconds):
    def timed(batch, draws, step=runner.step):
        started = time.perf_counter()
        sampled = step(batch, draws)
        seconds[len(batch.token_ids)].append(time.perf_counter() - started)
        return sampled

    return patch.object(runner, "step", timed)


def report(contenders, steps, options):
    plain = contenders.pop(UNDRAFTED)
    guess = median(seconds for each in contenders.values() for seconds in each.engine.planner.model.seconds)
    rows = {count: median(steps[count]) for count in sorted(steps) if len(steps[count]) >= 5}
    rate = options.tokens / median(plain.seconds)
    print(f"Undrafted, in {plain.engine.runner.precision}: {rate:.1f} tokens a second")
    print(f"A guess: {1000 * guess:.2f} ms, {guess / rows[1]:.1%} of a step of one row")
    print(
        "A step, in ms by its rows:", ", ".join(f"{n}: {1000 * seconds:.1f}" for n, seconds in rows.items())
    )
    firsts = [
        a / b
        for each in contenders.values()
        for a, b in zip(each.first_seconds, plain.first_seconds, strict=True)
    ]
    print(f"First token: {median(firsts):.3f} times the undrafted {median(plain.first_seconds):.2f} s")
    print("\n| Right guesses | Speed | Least, most | Guesses in each round |\n|---|---|---|---|")
    for chance, each in contenders.items():
        ratios = [a / b for a, b in zip(plain.seconds, each.seconds, strict=True)]
        guesses = ", ".join(map(str, each.guesses))
        print(f"| {chance:.0%} | {median(ratios):.2f} | {min(ratios):.2f}, {max(ratios):.2f} | {guesses} |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--draft-model", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--chances", type=float, nargs="+", default=[0, 0.4, 0.6, 0.8])
    parser.add_argument(
        "--reach", type=int, help="the highest id of recent words; random weights use all ids"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--prompt-tokens", type=int, default=64)
    options = parser.parse_args()
    given = {name: getattr(options, name) for name in ("model", "draft_model", "precision")}
    settings = load_settings(**given, backend="native", kv_cache_mb=512)
    family = load_with_decoder(settings)
    tokenizer = load_tokenizer(family)
    plain = settings.model_copy(update={"speculative_tokens": 0})
    contenders = {UNDRAFTED: Contender(family, tokenizer, plain, UNDRAFTED)}
    contenders |= {
        chance: Contender(family, tokenizer, settings, chance, options.reach) for chance in options.chances
    }
    if options.rounds:  # with none, it only builds the artifacts
        with patch.object(TextDrafter, "guess", lambda _, drafts: [[] for _ in drafts]):
            report(contenders, compare(family, tokenizer, contenders, options), options)


if __name__ == "__main__":
    main()
