"""A checkpoint whose own drafter guesses well, through the HTTP API, with a seed and a kill."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from intarsia_runtime.kernels.targets import host_targets
from testbed.tiny_models import tiny_checkpoint
from tests.gateway.calls import chat, openai_client, unfinished_job, user
from tests.reliability.rig import Rig
from tests.runtime.models.helpers import open_model

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not host_targets(), reason="this CPU cannot run the native kernels"),
]

TOKENS = 200


@pytest.mark.parametrize(
    ("name", "assistant"), [("qwen3_5_agreeing_mtp", None), ("gemma4_agreeing", "gemma4_agreeing_assistant")]
)
def test_a_drafted_answer_is_the_undrafted_one_through_a_kill(name, assistant):
    model, flags = (
        tiny_checkpoint(name),
        {"draft_model": str(tiny_checkpoint(assistant))} if assistant else {},
    )
    request = chat(
        messages=[user("Describe a cat.")], max_tokens=TOKENS, temperature=1, seed=7, logprobs=True
    )
    request["logit_bias"] = dict.fromkeys(open_model(model).stop_token_ids, -100)
    request["extra_body"] = {"no_repeat_ngram_size": 3}  # so that no guess from earlier text is right
    with Rig(model, gateways=1, encoders=0, **flags) as rig, openai_client(rig.gateways[0]) as client:
        (victim,) = rig.workers
        victim.set_fault(action="freeze", tokens=TOKENS // 2, eager=True)
        with ThreadPoolExecutor(1) as thread:
            reply = thread.submit(client.chat.completions.create, **request)
            job = unfinished_job(rig, rig.model)
            rig.wait_for_tokens(job, TOKENS // 2 - 16)
            spare = rig.add("worker")
            spare.set_fault(action="freeze", tokens=2 * TOKENS, eager=True)
            victim.kill()
            drafted = reply.result()
        assert rig.finisher(job) == spare.pid
        rig.wait_for_metric("intarsia_accepted_draft_tokens_total", TOKENS // 4)
        spare.kill()
        rig.add("worker", speculative_tokens=0)
        assert drafted.choices == client.chat.completions.create(**request).choices
    assert drafted.usage.completion_tokens == TOKENS
