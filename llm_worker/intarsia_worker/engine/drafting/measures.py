"""What the planner has seen lately: what rows cost, and how often guesses come true."""

import math
from collections import defaultdict, deque
from collections.abc import Collection
from statistics import median_low

from intarsia_worker.engine.drafting.base import Guess

_USUAL_ROW_SHARE = 0.08  # of a call with one row, until calls with more have been timed
_USUAL_WEIGHT = 4
_CALLS_PER_FIT = 8

_CONFIDENCE_WEIGHT = 4  # a drafter's own word counts as this many guesses
_REMEMBERED_GUESSES = 64  # of each kind and confidence
_LEAST_DOUBT = 1 / 64


class Costs:
    """A call's cost by its rows, from the latest calls. Medians keep a stall from bending it.

    It is level while a call waits for memory, and rises from a knee on, where arithmetic takes longer.
    """

    def __init__(self, remembered: int) -> None:
        self._level = self._slope = 0.0
        self._knee, self._most_rows = 1, 0
        self._calls: deque[tuple[int, float]] = deque(maxlen=remembered)
        self._count = 0

    def of(self, rows: int) -> float:
        return self._level + self._slope * max(0, rows - self._knee)

    def record(self, rows: int, cost: float) -> None:
        self._calls.append((rows, cost))
        self._count += 1
        if rows > self._most_rows or self._count < _CALLS_PER_FIT or self._count % _CALLS_PER_FIT == 0:
            self._fit()

    def _fit(self) -> None:
        by_rows = defaultdict(list)
        for rows, cost in self._calls:
            by_rows[rows].append(cost)
        points = [(rows, median_low(costs), len(costs)) for rows, costs in by_rows.items()]
        fits = (_fit_from(knee, points) for knee in {1, *sorted(by_rows)[:-1]})
        _, self._knee, self._level, self._slope = min(fits)
        self._most_rows = max(by_rows)


def _fit_from(knee: int, points: list[tuple[int, float, int]]) -> tuple[float, int, float, float]:
    """The error, the knee, the level and the slope, given each number of rows with its cost and count."""
    points = [(max(0, rows - knee), cost, count) for rows, cost, count in points]
    total = sum(count for _, _, count in points)
    mean_rows = sum(rows * count for rows, _, count in points) / total
    mean_cost = sum(cost * count for _, cost, count in points) / total
    usual = _USUAL_ROW_SHARE * mean_cost / (1 + _USUAL_ROW_SHARE * mean_rows)
    rise = sum((rows - mean_rows) * (cost - mean_cost) * count for rows, cost, count in points)
    run = sum((rows - mean_rows) ** 2 * count for rows, _, count in points)
    slope = (rise + _USUAL_WEIGHT * usual) / (run + _USUAL_WEIGHT)
    # Whatever noise says, a row past the knee is not free, and costs at most half of a call.
    slope = min(max(slope, usual / 8), mean_cost / (mean_rows + 2))
    level = mean_cost - mean_rows * slope
    return sum((level + slope * rows - cost) ** 2 * count for rows, cost, count in points), knee, level, slope


class Odds:
    """How often guesses of each kind and confidence came true, given that those before them did."""

    def __init__(self) -> None:
        self._outcomes: dict[tuple[str, int], deque[bool]] = defaultdict(
            lambda: deque(maxlen=_REMEMBERED_GUESSES)
        )

    def of(self, guess: Guess) -> float:
        outcomes = self._outcomes[_class_of(guess)]
        return (sum(outcomes) + _CONFIDENCE_WEIGHT * guess.confidence) / (len(outcomes) + _CONFIDENCE_WEIGHT)

    def record(self, guess: Guess, was_right: bool) -> None:
        self._outcomes[_class_of(guess)].append(was_right)

    def fade(self, kinds: Collection[str]) -> None:
        """So that a few new guesses can outweigh the old ones."""
        for (kind, _), outcomes in self._outcomes.items():
            while kind in kinds and len(outcomes) > 2 * _CONFIDENCE_WEIGHT:
                outcomes.popleft()


def _class_of(guess: Guess) -> tuple[str, int]:
    confidence = min(max(guess.confidence, 4 * _LEAST_DOUBT), 1 - _LEAST_DOUBT)
    return guess.kind, round(math.log2(confidence / (1 - confidence)))
