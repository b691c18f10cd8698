"""Works out the shape of a job's answer from its chat, its prompt and the model's template."""

from collections.abc import Sequence

from intarsia.v1.jobs_pb2 import Chat, Job
from intarsia_runtime.tokenizers.base import Tokenizer
from intarsia_worker.text.answer_shape import AnswerShape, Thinking
from intarsia_worker.text.calls.arguments import arguments_of
from intarsia_worker.text.calls.prompting import callable_tools, must_call
from intarsia_worker.text.tags import Tags
from intarsia_worker.text.template import ChatTemplate

MAX_CALLS = 64  # in one answer

_TAIL_TOKENS = 16  # of a prompt; enough for either tag and the white space after it


def answer_shape(
    job: Job, prompt_ids: Sequence[int], tokenizer: Tokenizer, template: ChatTemplate
) -> AnswerShape:
    """Slow for many tools, since it checks each one's schema."""
    chat, call_format, ignored = job.chat, template.tool_support.format, template.ignored_fields(job.chat)
    tools = callable_tools(chat, template.tool_support)
    if (
        job.sampling.json_schema
        and not must_call(chat)
        and (chat.continue_final_message or not call_format.tag)
    ):
        tools = {}  # the JSON has begun, or nothing would tell a call from it
    if chat.tools and not tools and chat.tool_choice != "none":
        ignored.append("tools")
    functions = {}
    for index, tool in tools.items():
        functions[tool.name] = arguments = arguments_of(tool, call_format.notation, index)
        ignored += [f"tools[{index}].function.parameters"] if arguments.is_loosened else []
    if must_call(chat) and job.sampling.json_schema:
        ignored.append("response_format")
    thought_tags = template.thought_tags
    is_single = chat.forbids_parallel_calls or chat.tool_choice == "function" or call_format.between is None
    return AnswerShape(
        job_id=job.id,
        tags=Tags(
            tokenizer, [thought_tags.opening, thought_tags.closing, *(call_format.texts if functions else ())]
        ),
        thinking=_thinking(chat, prompt_ids, tokenizer, template),
        thought_tags=thought_tags,
        json_schema=job.sampling.json_schema,
        call_format=call_format,
        functions=functions,
        must_call=must_call(chat),
        max_calls=1 if is_single else MAX_CALLS,
        bars_calls=chat.tool_choice == "none" and bool(call_format.tag),
        ignored_fields=ignored,
    )


def strips_first_space(job: Job, prompt_ids: Sequence[int], tokenizer: Tokenizer) -> bool:
    """Whether a space that opens the answer is SentencePiece's, or only parts it from "Assistant:"."""
    if job.chat.continue_final_message or job.HasField("raw"):
        return False
    follows_space = tokenizer.token_bytes(prompt_ids[-1])[-1:].isspace()
    return tokenizer.strips_first_space or (job.HasField("chat") and not follows_space)


def _thinking(
    chat: Chat, prompt_ids: Sequence[int], tokenizer: Tokenizer, template: ChatTemplate
) -> Thinking:
    opening, closing = template.thought_tags.opening, template.thought_tags.closing
    if not template.knows_thoughts and opening not in tokenizer.control_tokens:
        return Thinking.NEVER
    if chat.continue_final_message:
        begun = "".join(part.text for part in chat.messages[-1].parts).lstrip()
        return Thinking.BEGUN if begun.startswith(opening) and closing not in begun else Thinking.NEVER
    tail = b"".join(map(tokenizer.spelling, prompt_ids[-_TAIL_TOKENS:])).rstrip()
    if tail.endswith(opening.encode()):
        return Thinking.BEGUN
    return (
        Thinking.OPTIONAL if template.thinks and not tail.endswith(closing.encode()) else Thinking.UNEXPECTED
    )
