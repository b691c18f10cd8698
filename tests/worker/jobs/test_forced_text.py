"""A job whose answer is given, to measure its likelihood."""

import pytest

from intarsia.errors import InvalidRequest
from intarsia.jobs.builder import JobBuilder
from intarsia.jobs.results import Result
from intarsia.jobs.scoring import log_likelihoods
from intarsia.queue import JobQueue
from intarsia.settings import load_settings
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


@pytest.mark.slow
async def test_each_option_is_a_choice_with_the_likeliest_ending(fp32_stack):
    tokenizer, options = oracle.load(fp32_stack.model).tokenizer, ["Red", "Red panda", "4.904,94"]
    result = await forced(fp32_stack, options=options, n=3)
    for option, choice, score in zip(options, result.choices, log_likelihoods([result]), strict=True):
        assert choice.token_ids[:-1] == tokenizer.encode(" " + option, add_special_tokens=False)
        rows = oracle.follow(fp32_stack.model, [{"role": "user", "content": "Which?"}], choice.token_ids)
        assert rows[-1][choice.token_ids[-1]] >= rows[-1][tokenizer.convert_tokens_to_ids(".")] - 0.02
        assert score == pytest.approx(
            sum(row[i] for row, i in zip(rows, choice.token_ids, strict=True)), abs=0.05
        )


@pytest.mark.parametrize(
    "sampling",
    [
        {"forced_text": "x" * 1025},
        {"forced_text": "x", "json_schema": "{}"},
        {"options": ["x" * 1025]},
        {"options": ["a", "b"]},
        {"options": ["a"], "forced_text": "b", "n": 2},
    ],
)
def test_what_cannot_be_forced_is_refused(sampling):
    with pytest.raises(InvalidRequest) as caught:
        JobBuilder(load_settings(), "model").chat([Message(role="user")], Sampling(**sampling))
    assert caught.value.param == next(iter(sampling))
