"""Tools and earlier calls as a chat template takes them, or as plain text for a template that has none."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby

from intarsia.jobs.tools import tool_json
from intarsia.v1.jobs_pb2 import Chat, Message, Part, Tool, ToolCall
from intarsia_worker.text.calls.formats import CallFormat, ToolSupport


def must_call(chat: Chat) -> bool:
    return chat.tool_choice in ("required", "function")


def callable_tools(chat: Chat, support: ToolSupport) -> dict[int, Tool]:
    """Those that the answer may call, by their index. Of two with one name, the first counts."""
    if chat.tool_choice == "none" or not (must_call(chat) or support.offers_tools):
        return {}
    first_of_name = {tool.name: index for index, tool in reversed(list(enumerate(chat.tools)))}
    names = [chat.chosen_function] if chat.tool_choice == "function" else first_of_name
    return {index: chat.tools[index] for index in sorted(first_of_name[name] for name in names)}


def fitted_to_template(chat: Chat, support: ToolSupport) -> Chat:
    """The chat with whatever the template would drop written into its messages."""
    if not chat.tools and not any(m.tool_calls or m.role == "tool" for m in chat.messages):
        return chat
    fitted = Chat()
    fitted.CopyFrom(chat)
    if not support.writes_calls:
        del fitted.messages[:]
        fitted.messages.extend(_with_calls_as_text(chat.messages, support.format))
    if support.misplaces_text_beside_calls:
        for message in fitted.messages:
            if message.tool_calls and all(part.HasField("text") for part in message.parts):
                texts = (message.reasoning, *(part.text for part in message.parts))
                message.reasoning = "\n\n".join(filter(None, texts))
                del message.parts[:]
    if support.drops_images_in_results:
        messages = list(_with_images_after_results(fitted.messages))
        del fitted.messages[:]
        fitted.messages.extend(messages)
    if not support.offers_tools or chat.tool_choice == "none":
        del fitted.tools[:]
    if not support.offers_tools and must_call(chat):
        request = _request_for_calls(callable_tools(chat, support).values(), support.format)
        if fitted.messages[-1].role == "user":
            fitted.messages[-1].parts.add(text="\n\n" + request)
        else:
            fitted.messages.add(role="user", parts=[Part(text=request)])
    return fitted


def _with_images_after_results(messages: Iterable[Message]) -> Iterator[Message]:
    """They go in a message of the user's."""
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        images: list[Part] = []
        for message in run:
            if is_result:
                images += (part for part in message.parts if part.HasField("image"))
                texts = [part for part in message.parts if not part.HasField("image")]
                yield Message(role="tool", tool_call_id=message.tool_call_id, parts=texts)
            else:
                yield message
        if images:
            yield Message(role="user", parts=images)


def _with_calls_as_text(messages: Iterable[Message], call_format: CallFormat) -> Iterator[Message]:
    names: dict[str, str] = {}
    for is_result, run in groupby(messages, lambda message: message.role == "tool"):
        if is_result:  # in one message, since many templates want turns to alternate
            results = Message(role="user")
            for message in run:
                gap, name = "\n\n" if results.parts else "", names.get(message.tool_call_id, "the function")
                results.parts.extend([Part(text=f"{gap}The result of {name}:\n"), *message.parts])
            yield results
            continue
        for message in run:
            names |= {call.id: call.name for call in message.tool_calls}
            parts = list(message.parts)
            if message.tool_calls:
                parts = [part for part in parts if part.text or not part.HasField("text")]
                parts.append(Part(text=("\n" if parts else "") + call_format.write(message.tool_calls)))
            yield Message(role=message.role, parts=parts, reasoning=message.reasoning)


def _request_for_calls(tools: Iterable[Tool], call_format: CallFormat) -> str:
    listed = "\n".join(json.dumps(tool_json(tool)["function"], ensure_ascii=False) for tool in tools)
    example = call_format.write([ToolCall(name="...", arguments="{...}")])
    return f"Functions:\n{listed}\n\nAnswer by calling a function, in the form {example}"
