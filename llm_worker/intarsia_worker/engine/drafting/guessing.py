"""A guess from a drafter's logits, drawn with the noise that the decoder will use."""

import numpy as np

from intarsia.tensors import FloatArray
from intarsia_worker.engine.drafting.base import Guess
from intarsia_worker.engine.sampler import GROUP_SIZE, Draw, adjust, clocks, least_weight

_LEAST_EXPONENT = -10  # a token that is less likely than this hardly ever wins


def guess_from(row: FloatArray, draw: Draw, kind: str = "model") -> list[Guess]:
    """One guess, or none if no logit is finite. `row` has the decoder's vocabulary, and is overwritten.

    Its confidence is the winner's share of the race, which says more than its probability does.
    """
    adjust(row, draw)
    best = int(row.argmax())
    if not np.isfinite(top := float(row[best])):
        return []
    temperature = max(draw.temperature, 1e-3) if draw.temperature else 1.0
    ids = np.flatnonzero(row >= top + _LEAST_EXPONENT * temperature)
    weights = np.exp((row[ids] - top) / np.float32(temperature))
    if not draw.temperature:
        return [Guess(best, 1 / float(weights.sum()), kind)]
    weights[weights < least_weight(weights, draw)] = 0
    group_times, token_times = clocks(draw.noise_key, len(row))
    groups = ids // GROUP_SIZE
    among_groups = np.bincount(groups, weights, len(group_times)) / group_times
    inside = groups == among_groups.argmax()
    ids = ids[inside]
    among_tokens = weights[inside] / token_times[ids % GROUP_SIZE]
    share = among_groups.max() / among_groups.sum() * among_tokens.max() / among_tokens.sum()
    return [Guess(int(ids[among_tokens.argmax()]), float(share), f"sampled {kind}")]
