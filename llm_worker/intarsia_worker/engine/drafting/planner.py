"""The one rule for all drafters: a guess gets a row, and a drafter a call, if that should save time.

All costs are counted in tokens: those that the streams would make in that time, at their present rate.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from statistics import fmean

from intarsia.errors import IntarsiaError
from intarsia_worker.engine.drafting.base import Computed, Draft, Drafter, Guess
from intarsia_worker.engine.drafting.lookup import MAX_GROWTH, TextDrafter
from intarsia_worker.engine.drafting.measures import Costs, Odds
from intarsia_worker.engine.generation import Generation
from intarsia_worker.runners.base import StepBatch

log = logging.getLogger(__name__)

# A model that does not pay still drafts for one stream, in this many steps out of that many.
TRIAL_STEPS, TRIAL_PERIOD = 4, 96
_LEAST_ROW_COST = 0.02  # even before the knee, a row has to be sampled
_HOPEFUL_CHANCES = (0.95, 0.85, 0.7, 0.4)  # until it has guessed


class Planner:
    def __init__(
        self, usual_length: int, is_recurrent: bool, clock: Callable[[], float] = time.perf_counter
    ) -> None:
        self.model: Drafter | None = None
        self._text = TextDrafter(usual_length)
        self._max_length = MAX_GROWTH * usual_length
        self._is_recurrent = is_recurrent
        self._clock = clock
        self._odds = Odds()
        self._step_seconds = Costs(remembered=128)
        self._call_steps = Costs(remembered=24)  # in steps of one row, which slow down as the model does
        self._chances = deque(_HOPEFUL_CHANCES, maxlen=48)  # of the model's latest guesses
        self._gains: deque[tuple[float, float]] = deque(maxlen=16)  # seconds that steps stood for, and took
        self._model_kinds: set[str] = set()
        self._idle_steps = self._rows = 0
        self._drafts: dict[Generation, Draft] = {}
        self._planned_at = self._call_seconds = self._rate = 0.0

    def plan(self, streams: list[Generation], may_ask_model: bool) -> dict[Generation, Draft]:
        self._drafts, self._call_seconds, self._rows = {}, 0.0, len(streams)
        for generation in streams:
            try:
                limit = min(self._max_length, generation.num_tokens_left - 1)
                self._drafts[generation] = Draft(generation, limit)
            except IntarsiaError:  # its grammar's, which the step will meet again
                continue
        drafts = [draft for draft in self._drafts.values() if draft.limit > 0]
        if drafts:
            self._rate = self._tokens_a_second(len(streams))
            for draft, hint in zip(drafts, self._text.guess(drafts), strict=True):
                draft.hint = hint
            if self.model and may_ask_model and self._rate:
                with self._dropping_a_faulty_model():
                    self._ask(self.model, drafts)
            for draft in drafts:
                if not draft.guesses:
                    self._extend(draft, draft.hint)
        self._planned_at = self._clock()
        return self._drafts

    def observe(self, batch: StepBatch, computed: list[Computed]) -> None:
        """Learns from the step that followed `plan`."""
        seconds, rows = self._clock() - self._planned_at, len(batch.token_ids)
        checked = [draft for each in computed if (draft := self._drafts.get(each.generation))]
        num_new = sum(map(self._learn, checked))
        if len(checked) == len(batch.past_lens):  # so no prompt shared the step
            self._step_seconds.record(rows, seconds)
            undrafted = self._step_seconds.of(len(checked)) * num_new / len(checked)
            self._gains.append((undrafted, self._step_seconds.of(rows) + self._call_seconds))
        if self.model:
            with self._dropping_a_faulty_model():
                self.model.observe(batch, computed)

    def forget(self, generation: Generation) -> None:
        self._text.forget(generation)
        if self.model:
            with self._dropping_a_faulty_model():
                self.model.forget(generation)

    @contextmanager
    def _dropping_a_faulty_model(self) -> Iterator[None]:
        """It only guesses, and changes nothing that the decoder reads, so no job need suffer."""
        try:
            yield
        except Exception:
            log.exception("the draft model failed, so this worker goes on without it")
            self.model = None

    def _tokens_a_second(self, num_streams: int) -> float:
        if not self._gains:
            return 0.0
        gain = sum(undrafted for undrafted, _ in self._gains) / sum(took for _, took in self._gains)
        return max(1, gain) * num_streams / self._step_seconds.of(num_streams)

    def _ask(self, model: Drafter, drafts: list[Draft]) -> None:
        usual_chance = fmean(self._chances)
        drafts = [d for d in drafts if not d.hint or self._odds.of(d.hint[0]) < usual_chance]
        if not drafts:
            return
        if self._call_pays(drafts):
            self._idle_steps = 0
        else:
            self._idle_steps += 1
            if self._idle_steps % TRIAL_PERIOD < TRIAL_PERIOD - TRIAL_STEPS:
                return
            self._odds.fade(self._model_kinds)
            drafts = drafts[:1]
        drafts = model.prepare(drafts)
        while drafts:
            started, asked = self._clock(), drafts
            answers = zip(asked, model.guess(asked), strict=True)
            drafts = [draft for draft, guesses in answers if self._extend(draft, guesses, is_models=True)]
            self._call_steps.record(len(asked), (self._clock() - started) / self._step_seconds.of(1))
            self._call_seconds += self._call_steps.of(len(asked)) * self._step_seconds.of(1)
            if drafts and not self._call_pays(drafts):
                return

    def _row_cost(self, count: int) -> float:
        """Of each of this many more rows in the step."""
        seconds = self._step_seconds.of(self._rows + count) - self._step_seconds.of(self._rows)
        return max(_LEAST_ROW_COST, self._rate * seconds / count)

    def _worth(self, chance: float, row_cost: float) -> float:
        """Of a row that has this chance. With recurrent state, the next step repeats it if it was right."""
        return chance - (1 + chance * self._is_recurrent) * row_cost

    def _call_pays(self, drafts: list[Draft]) -> bool:
        row = self._row_cost(len(drafts))
        worth = sum(
            max(0, self._worth(each.chance * chance, row)) for each in drafts for chance in self._chances
        )
        cost = self._rate * self._call_steps.of(len(drafts)) * self._step_seconds.of(1)
        return worth > cost * len(self._chances)

    def _extend(self, draft: Draft, guesses: Iterable[Guess], is_models: bool = False) -> bool:
        """Returns whether the draft grew, and may grow further."""
        length = len(draft.token_ids)
        for guess in guesses:
            chance = self._odds.of(guess)
            draft.guesses.append(guess)
            if is_models:
                self._chances.append(chance)
                self._model_kinds.add(guess.kind)
            if self._worth(draft.chance * chance, self._row_cost(1)) < 0 or not draft.ahead.push(
                guess.token_id
            ):
                return False
            draft.chance *= chance
            self._rows += 1
            if len(draft.token_ids) == draft.limit:
                return False
        return len(draft.token_ids) > length

    def _learn(self, draft: Draft) -> int:
        """Returns how many tokens the stream gained. A guess that got no row is judged too."""
        new = draft.generation.sequence.token_ids[draft.ahead.position :]
        for guess, token_id in zip(draft.guesses, new, strict=False):
            self._odds.record(guess, guess.token_id == token_id)
        return len(new)
