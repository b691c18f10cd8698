"""--draft-model through the HTTP API: the answers are those of a worker that drafts nothing."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed.tiny_models import tiny_checkpoint
from tests.gateway.calls import chat, openai_client, unfinished_job, user
from tests.reliability.rig import Rig
from tests.support.tool_models import tool

pytestmark = pytest.mark.slow

SCHEMA = {"type": "array", "items": {"enum": ["red apple", "green pear"]}, "minItems": 6, "maxItems": 6}
SAMPLED = {"temperature": 1, "seed": 7, "max_tokens": 150, "logprobs": True}
REQUESTS = (
    {"temperature": 0, "max_tokens": 60, "frequency_penalty": 0.5},
    SAMPLED | {"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}},
    SAMPLED | {"tools": [tool("weather", city={"enum": ["Zürich", "Rome"]})], "tool_choice": "required"},
    SAMPLED | {"n": 2},
)


def said(reply):
    """Without the calls' ids, which follow from the job's."""
    return [
        (each.message.content, [call.function for call in each.message.tool_calls or ()], each.logprobs)
        for each in reply.choices
    ]


def test_answers_are_the_undrafted_ones_even_across_a_kill():
    model = str(tiny_checkpoint("qwen3"))
    with (
        Rig(model, encoders=0, gateways=1, speculative_tokens=0) as rig,
        openai_client(rig.gateways[0]) as client,
        ThreadPoolExecutor(1) as thread,
    ):

        def ask(options):
            return said(client.chat.completions.create(**chat(messages=[user("What?")], **options)))

        expected = [ask(options) for options in REQUESTS]
        rig.workers[0].kill()
        victim = rig.add("worker", speculative_tokens=4, draft_model=model)
        assert f"drafting with {model}" in victim.log()
        victim.set_fault(eager=True)
        assert [ask(options) for options in REQUESTS] == expected
        rig.wait_for_metric("intarsia_accepted_draft_tokens_total", 1)

        victim.set_fault(action="freeze", tokens=40)
        reply = thread.submit(ask, REQUESTS[-1])
        job = unfinished_job(rig, rig.model)
        victim.wait_for_strikes()
        spare = rig.add("worker", speculative_tokens=4, draft_model=model)
        spare.set_fault(eager=True)
        victim.kill()
        assert reply.result() == expected[-1] and rig.finisher(job) == spare.pid
