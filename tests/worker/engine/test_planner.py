"""The rule for a draft's length, on a made-up machine whose costs and drafter are known."""

import random
from types import SimpleNamespace

import pytest

from intarsia.v1.jobs_pb2 import Sampling
from intarsia_worker.engine.drafting.base import Computed, Drafter, Guess
from intarsia_worker.engine.drafting.measures import Costs
from intarsia_worker.engine.drafting.planner import Planner
from intarsia_worker.engine.generation import Generation

CONFIDENCES = [0.3, 0.6, 0.9, 0.98, 0.98]
TOKENIZER = SimpleNamespace(control_tokens={}, token_bytes=lambda _: b"a")


class Machine(Drafter):
    """Each token is its own position. A step costs 1, and `row` for each row after the first."""

    def __init__(self, streams=1, row=0.05, call=0.08, rightness=1.0):
        self.row, self.call, self.rightness = row, call, rightness
        self.now, self.rng = 0.0, random.Random(0)
        self.planner = Planner(4, False, lambda: self.now)
        self.planner.model = self
        prompt = SimpleNamespace(token_ids=[0], slots=[], salt=b"")
        self.streams = [
            Generation(prompt, Sampling(), TOKENIZER, max_total_tokens=10**5) for _ in range(streams)
        ]

    def guess(self, drafts):
        self.now += self.call * (1 + (len(drafts) - 1) / 4)
        for draft in drafts:
            confidence = self.rng.choice(CONFIDENCES)
            is_right = self.rng.random() < confidence * self.rightness
            yield [Guess(draft.draw.noise_key[2] * is_right, confidence)]

    def speed_up(self, steps=400):
        began, num_tokens = self.now, 0
        for _ in range(steps):
            drafts = self.planner.plan(self.streams, may_ask_model=True).values()
            rows = sum(len(draft.ahead.draws) for draft in drafts)
            self.now += 1 + self.row * (rows - 1)
            for draft in drafts:
                count, position = [*draft.token_ids, 0].index(0) + 1, draft.ahead.position
                draft.generation.replay(range(position, position + count))
                num_tokens += count
            batch = SimpleNamespace(token_ids=range(rows), past_lens=self.streams)
            self.planner.observe(batch, [Computed(stream, 0, 0, 0) for stream in self.streams])
        streams = len(self.streams)
        return num_tokens / streams * (1 + self.row * (streams - 1)) / (self.now - began)


def test_the_first_step_past_the_knee_shows_what_rows_cost():
    costs = Costs(remembered=128)
    for rows in [1, 2, 3, 4] * 4:
        costs.record(rows, 40)
    costs.record(16, 200)
    assert costs.of(16) > 180 and costs.of(3) < 45


def best_fixed_rule(row=0.05, call=0.08):
    """The speed-up of the best rule that goes on while a draft's chance is above some number."""

    def speed_up(least):
        rng, num_tokens, seconds = random.Random(0), 0, 0
        for _ in range(4000):
            chance, num_tokens, seconds = 1, num_tokens + 1, seconds + 1
            while chance > least:
                chance *= rng.choice(CONFIDENCES)
                num_tokens, seconds = num_tokens + chance, seconds + call + row
        return num_tokens / seconds

    return max(speed_up(tenths / 10) for tenths in range(1, 10))


def test_a_good_drafter_gains_what_a_rule_tuned_for_it_would():
    assert Machine().speed_up(1000) > 0.95 * best_fixed_rule() > 1.8


@pytest.mark.parametrize(
    "facts", [{"rightness": 0}, {"call": 1.5}, {"row": 0.5, "streams": 8}, {"row": 0.5, "call": 0.5}], ids=str
)
def test_a_drafter_that_loses_is_stopped(facts):
    machine = Machine(**facts)
    machine.speed_up(100)
    assert machine.speed_up() > 0.96


@pytest.mark.parametrize("facts", [{"rightness": 0}, {"call": 1.5}], ids=str)
def test_it_comes_back_when_it_would_pay_again(facts):
    machine = Machine(**facts)
    machine.speed_up()
    machine.rightness, machine.call = 1, 0.08
    machine.speed_up()
    assert machine.speed_up() > 0.9 * best_fixed_rule()


@pytest.mark.parametrize("seed", range(10))
def test_drafting_never_costs_much(seed):
    rng = random.Random(seed)
    machine = Machine(rng.randint(1, 8), rng.uniform(0, 0.5), rng.uniform(0, 0.8), rng.random())
    assert machine.speed_up(300) > 0.93
