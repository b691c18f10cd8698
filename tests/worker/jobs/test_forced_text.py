"""A job whose answer is given, to measure its likelihood."""

import pytest

from intarsia.errors import InvalidRequest
from intarsia.jobs.builder import JobBuilder
from intarsia.jobs.results import Result
from intarsia.queue import JobQueue
from intarsia.transport.connections import queue_redis
from intarsia.v1.jobs_pb2 import Message, Part, Sampling
from tests.support import oracle


async def forced(stack, **sampling):
    job = JobBuilder(stack.settings, stack.model).chat(
        [Message(role="user", parts=[Part(text="Which?")])], Sampling(logprobs=0, **sampling)
    )
    async with queue_redis(stack.settings) as redis:
        queue = JobQueue(redis, stack.settings)
        events = [event async for _, event in queue.follow(await queue.submit(job))]
        await queue.close()
    return Result.from_events(job.job.id, events)


@pytest.mark.slow
async def test_its_tokens_and_their_likelihood_are_those_of_transformers(fp32_stack):
    tokenizer = oracle.load(fp32_stack.model).tokenizer
    for text in ("Red panda.", 'A "café"\\\n猫.'):
        [choice] = (await forced(fp32_stack, forced_text=text)).choices
        assert (choice.text, choice.finish_reason) == (text, "stop")
        assert choice.token_ids == tokenizer.encode(" " + text, add_special_tokens=False)
        rows = oracle.follow(fp32_stack.model, [{"role": "user", "content": "Which?"}], choice.token_ids)
        expected = [row[token_id] for row, token_id in zip(rows, choice.token_ids, strict=True)]
        assert [token.chosen.logprob for token in choice.logprobs] == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("sampling", [{"forced_text": "x" * 1025}, {"forced_text": "x", "json_schema": "{}"}])
async def test_what_cannot_be_forced_is_refused(tiny_stack, sampling):
    error = (await forced(tiny_stack, **sampling)).error
    assert (type(error), error.param) == (InvalidRequest, "forced_text")
