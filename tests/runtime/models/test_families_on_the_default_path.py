"""Each family, through real processes with the default back ends and precision, stays near its oracle.

Int8 may pick another of two nearly equal tokens, after which greedy answers cannot be compared. So the oracle
reads the stack's own answer, and the two are compared at every token. It has the kernels' rounded weights.
"""

import numpy as np
import pytest

from intarsia_runtime.kernels.targets import host_targets
from testbed.stack import Stack
from testbed.tiny_models import FAMILIES, tiny_checkpoint
from tests.runtime.models.helpers import answer_of, picture, submit, turn
from tests.support import oracle
from tests.support.dequantised import in_int8

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not host_targets(), reason="this CPU cannot run the native kernels"),
]

# Between log probabilities of one token. models/README.md has these. Qwen3.5 on AVX2 has 0.08 and 0.30.
MEAN_DISTANCE, WORST_DISTANCE = 0.11, 0.45
TOKENS = 48
WIDE, TALL = picture(200, 130), picture(100, 310, 1)


def chat(first, second):
    return [turn("See ", first, "and", second), turn("a cat", role="assistant"), turn("Why?")]


def distances(model, messages, answer):
    token_ids, logprobs = answer
    expected = oracle.follow(model, messages, token_ids)
    return np.abs(expected[np.arange(len(token_ids)), token_ids] - logprobs)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_answer_is_near_the_oracles_and_far_from_that_for_swapped_images(family):
    model = tiny_checkpoint(family)
    with Stack(model, max_step_tokens=13) as stack, stack.client() as client:
        result = client.wait(submit(client, chat(TALL, WIDE), TOKENS), timeout=300)
    assert (result.timeline.backend, result.timeline.encoder) == ("native", "native")

    rounded = in_int8(oracle.load(model))
    near = distances(rounded, chat(TALL, WIDE), answer_of(result))
    far = distances(rounded, chat(WIDE, TALL), answer_of(result))
    assert len(near) == TOKENS
    assert near.mean() < min(MEAN_DISTANCE, far.mean() / 4)
    assert near.max() < WORST_DISTANCE
