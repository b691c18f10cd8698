"""With Qwen3.5's published template, a next turn finds the earlier answer computed, and answers the same."""

import asyncio
import json

import pytest

from intarsia_worker.engine import forecasts
from intarsia_worker.engine.scheduler import FORECAST_BLOCKS
from intarsia_worker.jobs.next_turn import next_turn
from testbed.tiny_models import tiny_checkpoint
from tests.support.tool_models import published_template, tool
from tests.worker.engine.by_hand import running_engine, until
from tests.worker.text.answers import job_of, text_side

BLOCK = 16
FORECAST = ("forecast_tokens", (), None)
QUESTION = [{"role": "user", "content": "What is the weather like, and what should I wear today?"}]
TEXT = "It is a sunny day, so wear something light and take a hat with you. " * 3 + "Enjoy it."
THOUGHT = "The user asks about the weather, so let me think about it for a while.\n</think>\n\n"
CALL = f"<tool_call>\n<function=note>\n<parameter=text>\n{TEXT}\n</parameter>\n</function>\n</tool_call>"
TOOLS = [tool("note", text={"type": "string"})]


@pytest.fixture(autouse=True)
def _no_quiet_time(monkeypatch):
    monkeypatch.setattr(forecasts, "QUIET_SECONDS", 0.01)


@pytest.fixture
def side():
    return text_side(published_template("qwen3.5-0.8b/chat_template.jinja"))


async def first_turn(engine, side, written, **fields):
    """Returns the answer's tokens and parts, and what is expected to follow."""
    prompt, answer_ids = engine.prompt(side.prompt_ids(QUESTION, **fields)), side.ids(written)
    await engine.ask(prompt, answer_ids, new_tokens=1, answer_recurs="tools" in fields)
    answer = side.read(side.plan(QUESTION, **fields)[0], written)
    chat = job_of(QUESTION, **fields).chat
    return prompt, answer, next_turn(chat, answer, prompt.token_ids, prompt, side.renderer)


def history(answer, returns_thought):
    turn = {"role": "assistant", "content": answer.text}
    turn |= {"reasoning_content": answer.reasoning} if returns_thought else {}
    if not answer.tool_calls:
        return [*QUESTION, turn, {"role": "user", "content": "Why?"}]
    (call,) = answer.tool_calls
    assert json.loads(call.arguments) == {"text": TEXT}
    function = {"name": call.name, "arguments": call.arguments}
    turn["tool_calls"] = [{"id": call.id, "type": "function", "function": function}]
    return [*QUESTION, turn, {"role": "tool", "tool_call_id": call.id, "content": "done"}]


@pytest.mark.parametrize(
    ("thinks", "calls", "returns_thought", "needs_idle_time"),
    [
        (False, False, False, True),
        (True, False, False, True),
        (True, False, True, True),
        (False, True, False, False),
        (True, True, True, False),
        (True, True, False, True),
    ],
)
async def test_a_next_turn_starts_after_the_answer(side, thinks, calls, returns_thought, needs_idle_time):
    fields = {"reasoning_effort": "low" if thinks else "none"} | ({"tools": TOOLS} if calls else {})
    written = THOUGHT * thinks + (CALL if calls else TEXT)
    async with running_engine(tiny_checkpoint("qwen3_5")) as engine:
        prompt, answer, expected = await first_turn(engine, side, written, **fields)
        if needs_idle_time:
            engine.expect(prompt, expected)
            await until(lambda: engine._metrics._unsent.get(FORECAST) and not engine._forecasts._waiting)
        second = side.prompt_ids(history(answer, returns_thought), **fields)
        reply = await engine.ask(second)
        assert engine._stepper.state_pool.num_free >= engine._stepper.state_pool.num_blocks - 1
    *_, answer_end, _ = (index for index, token in enumerate(second) if token == side.end_id)
    assert reply.cached > answer_end - BLOCK > len(prompt.token_ids) + 2 * BLOCK
    async with running_engine(tiny_checkpoint("qwen3_5")) as fresh:
        assert (await fresh.ask(second)).tokens == reply.tokens


async def test_a_forecast_gives_way_to_any_request_and_goes_on_afterwards(monkeypatch):
    async with running_engine(tiny_checkpoint("qwen3_5")) as engine:
        steps, run = [], engine._stepper.runner.step

        def note(batch, draws):
            steps.append(batch.token_ids.tolist())
            return run(batch, draws)

        monkeypatch.setattr(engine._stepper.runner, "step", note)
        other = asyncio.create_task(engine.ask([8] * 5, new_tokens=20))
        await asyncio.sleep(0)
        engine.expect(engine.prompt([7] * 5), [7] * 101)
        await other
        await until(lambda: steps[-1][0] == 7 and not engine._forecasts._waiting)
        assert steps[-3:] == [[7] * FORECAST_BLOCKS * BLOCK] * 3
        assert [7] * FORECAST_BLOCKS * BLOCK not in steps[:-3]
        assert (await engine.ask([7] * 120)).cached == 96
        assert len(engine._stepper.state_pool._evictable) == 2  # the forecast's last, and this prompt's
