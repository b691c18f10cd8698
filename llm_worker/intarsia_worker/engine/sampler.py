"""Picks tokens from logits. The noise is a function of (seed, choice, position), so any worker agrees."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from intarsia.tensors import FloatArray, IntArray

# A token is drawn by two races of exponential clocks: among groups of this many ids, then inside
# the winning group. That is exact and needs a few hundred random numbers rather than one for each
# id; and unlike a search in cumulative sums, rounding in the logits almost never changes the winner.
GROUP_SIZE = 256

# Subnormal weights make `exp` ten times slower. One of e**-80 wins no race against the shortest time.
_LEAST_EXPONENT, _SHORTEST_TIME = -80, 1e-10

_PROBE_COLUMNS = 1024


@dataclass(frozen=True, slots=True)
class Draw:
    """How to pick one token. The fields apply in this order."""

    num_logprobs: int | None = None  # alternatives to report, from the unchanged logits
    repeated_ids: IntArray | None = None  # distinct; logits move towards -inf by `repetition_penalty`
    repetition_penalty: float = 1.0
    bias_ids: IntArray | None = None  # distinct; `bias_values` are added
    bias_values: FloatArray | None = None
    allowed: IntArray | None = None  # bit `id % 32` of word `id // 32` is set for each id allowed
    temperature: float = 0.0  # 0 is greedy, and the rest is unused
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    noise_key: tuple[int, int, int] = (0, 0, 0)  # seed, choice, position


@dataclass(frozen=True, slots=True)
class Sampled:
    token_id: int  # -1 if the logits were not finite
    logprob: float = 0.0
    top: list[tuple[int, float]] = field(default_factory=list)


def sample(logits: FloatArray, draws: Sequence[Draw]) -> list[Sampled]:
    """One token for each row of [draws, vocabulary] logits, which are overwritten."""
    return [_sample_row(row, draw) for row, draw in zip(logits, draws, strict=True)]


def clocks(noise_key: tuple[int, int, int], vocab_size: int) -> tuple[FloatArray, FloatArray]:
    """Exponential times for the race among groups, and for the race inside one."""
    seed, choice, position = noise_key
    generator = np.random.Generator(np.random.Philox(key=seed % 2**64, counter=[0, 0, choice, position]))
    times = generator.standard_exponential(GROUP_SIZE - (-vocab_size // GROUP_SIZE), dtype=np.float32)
    np.maximum(times, np.float32(_SHORTEST_TIME), out=times)
    return times[GROUP_SIZE:], times[:GROUP_SIZE]


def _sample_row(row: FloatArray, draw: Draw) -> Sampled:
    logprobs = None if draw.num_logprobs is None else _log_softmax(row)
    adjust(row, draw)
    token_id = int(row.argmax())
    if not np.isfinite(row[token_id]):
        return Sampled(-1)
    if draw.temperature > 0:
        with np.errstate(over="ignore"):
            row -= row[token_id]
            row /= np.float32(max(draw.temperature, 1e-30))
        weights = np.exp(row.clip(_LEAST_EXPONENT, 0, out=row), out=row)
        token_id = _race(weights, least_weight(weights, draw), draw.noise_key)
    if logprobs is None:
        return Sampled(token_id)
    return Sampled(token_id, float(logprobs[token_id]), _top(logprobs, draw.num_logprobs or 0))


def _log_softmax(row: FloatArray) -> FloatArray:
    shifted: FloatArray = row - row.max()
    shifted -= np.log(np.exp(shifted).sum())
    return shifted


def adjust(row: FloatArray, draw: Draw) -> None:
    if draw.repeated_ids is not None:
        seen = row[draw.repeated_ids]
        penalty = draw.repetition_penalty
        row[draw.repeated_ids] = np.where(seen < 0, seen * penalty, seen / penalty)
    if draw.bias_ids is not None and draw.bias_values is not None:
        row[draw.bias_ids] += draw.bias_values
    if draw.allowed is not None:
        bits = np.unpackbits(draw.allowed.view(np.uint8), count=len(row), bitorder="little")
        row[bits == 0] = -np.inf


def least_weight(weights: FloatArray, draw: Draw) -> float:
    """Top-k, top-p and min-p each keep the tokens above some weight. The largest weight is 1."""
    least = _kth_largest(weights, draw.top_k) if 0 < draw.top_k < len(weights) else 0.0
    if draw.top_p < 1:
        least = _nucleus_floor(weights[weights >= least] if least else weights, draw.top_p)
    return max(least, draw.min_p)


def _kth_largest(values: FloatArray, k: int) -> float:
    """Partitioning a whole vocabulary is slow, and far slower once most of it is equal."""
    columns = min(max(k, _PROBE_COLUMNS), len(values))
    maxima = values[: len(values) - len(values) % columns].reshape(-1, columns).max(axis=0)
    bound = np.sort(maxima)[-k]  # at least k values reach it
    above = values[values > bound]
    return float(np.sort(above)[-k] if len(above) >= k else bound)


def _nucleus_floor(weights: FloatArray, top_p: float) -> float:
    """The least weight in the smallest set of tokens that holds `top_p` of the mass."""
    total = float(weights.sum())
    # All the tokens below this weight hold less than the mass left out, so they need no sorting.
    negligible = (1 - top_p) * total / len(weights)
    descending = np.sort(weights[weights >= negligible])[::-1]
    last = int(np.searchsorted(np.cumsum(descending, dtype=np.float64), top_p * total))
    return float(descending[min(last, len(descending) - 1)])


def _race(weights: FloatArray, least: float, noise_key: tuple[int, int, int]) -> int:
    """Among the tokens that weigh at least `least`."""
    group_times, token_times = clocks(noise_key, len(weights))
    if least:
        kept = np.flatnonzero(weights >= least)
        group_weights = np.bincount(kept // GROUP_SIZE, weights[kept], len(group_times))
    else:
        group_weights = np.add.reduceat(weights, np.arange(0, len(weights), GROUP_SIZE))
    first = int((group_weights / group_times).argmax()) * GROUP_SIZE
    members = weights[first : first + GROUP_SIZE]
    return first + int(np.where(members >= least, members / token_times[: len(members)], 0).argmax())


def _top(logprobs: FloatArray, count: int) -> list[tuple[int, float]]:
    if count == 0:
        return []
    ids = np.flatnonzero(logprobs >= _kth_largest(logprobs, count))
    ids = ids[np.argsort(-logprobs[ids], kind="stable")[:count]]
    return list(zip(ids.tolist(), logprobs[ids].tolist(), strict=True))
