"""How the prompt of a chat's next turn will begin.

A template need not write an earlier answer as the model did: Qwen3.5's leaves out the thought before it, even
an empty one. All that follows then has other keys and values, so the answer's own are of no use.
"""

from collections.abc import Sequence

from intarsia.errors import IntarsiaError
from intarsia.jobs.results import Choice
from intarsia.v1.jobs_pb2 import Chat, Job, Message, Part
from intarsia_worker.engine.prompt import Prompt
from intarsia_worker.engine.sequence import common_length
from intarsia_worker.text.renderer import PromptRenderer

LEAST_ANSWER_TOKENS = 16  # a shorter answer fills no block


def may_go_on(job: Job, choices: Sequence[Choice]) -> bool:
    """Whether this looks like a turn of a chat, as opposed to an extraction or a measurement."""
    sampling, chat = job.sampling, job.chat
    return (
        job.HasField("chat")
        and not (chat.continue_final_message or chat.omits_generation_prompt)
        and not (sampling.json_schema or sampling.forced_text or sampling.options)
        and [len(choice.token_ids) >= LEAST_ANSWER_TOKENS for choice in choices] == [True]
    )


def next_turn(
    chat: Chat, answer: Choice, stream: list[int], prompt: Prompt, renderer: PromptRenderer
) -> list[int]:
    """Empty if it cannot be told. `stream` is the chat as it was rendered, with a span for each image."""
    try:
        one, other = (renderer.render(_continued(chat, answer, reply))[0] for reply in "a0")
    except IntarsiaError:
        return []
    common = common_length(stream, one)
    dropped, added = stream[common:], one[common : common_length(one, other)]
    kept = len(prompt.token_ids) - len(dropped)
    if prompt.token_ids[kept:] != dropped or (prompt.slots and kept < prompt.slots[-1].end):
        return []  # it differs before an image
    return prompt.token_ids[:kept] + added


def _continued(chat: Chat, answer: Choice, reply: str) -> Chat:
    """Without the answer's thought, as most clients send it. With it, the answer's own blocks serve."""
    longer, parts = Chat(), [Part(text=reply)]
    longer.CopyFrom(chat)
    longer.messages.add(role="assistant", parts=[Part(text=answer.text)], tool_calls=answer.tool_calls)
    results = [Message(role="tool", parts=parts, tool_call_id=call.id) for call in answer.tool_calls]
    longer.messages.extend(results or [Message(role="user", parts=parts)])
    return longer
