import random
from collections import Counter

import pytest

from intarsia.v1.jobs_pb2 import Sampling
from intarsia_worker.engine.penalties import Penalties


def test_each_stage_keeps_the_penalties_of_its_own_tokens():
    sampling = Sampling(
        presence_penalty=0.5, frequency_penalty=-0.25, repetition_penalty=2, logit_bias={3: 7, 99: -1}
    )
    answer, stages = random.Random(0).choices(range(8), k=30), [Penalties.at_start(sampling, [1, 50, 1])]
    for token_id in answer:
        stages.append(stages[-1].after(token_id))
    for length, stage in enumerate(stages):
        expected = dict(sampling.logit_bias)
        for token_id, times in Counter(answer[:length]).items():
            expected[token_id] = expected.get(token_id, 0) - 0.5 + 0.25 * times
        assert sorted(stage.bias_ids) == sorted(expected)
        assert dict(zip(stage.bias_ids.tolist(), stage.bias_values, strict=True)) == pytest.approx(expected)
        assert sorted(stage.repeated_ids) == sorted({1, 50, *answer[:length]})


def test_a_window_keeps_only_the_last_tokens():
    tokens = random.Random(0).choices(range(9), k=30)
    stage = Penalties.at_start(Sampling(repetition_penalty=2, repetition_window=4), tokens[:6])
    for length in range(6, 30):
        assert sorted(stage.repeated_ids) == sorted(set(tokens[length - 4 : length]))
        stage = stage.after(tokens[length])
