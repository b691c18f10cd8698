"""Puts results in the order of their calls. Few templates write ids, so a model pairs them by position."""

from collections import defaultdict, deque
from collections.abc import Iterable

from intarsia.v1.jobs_pb2 import Message, Part, ToolCall

NO_RESULT = "(This call has no result.)"
_LATE = "The result of the earlier call "
_MAX_QUOTED = 200  # characters of a late result's arguments


def paired(messages: Iterable[Message]) -> list[Message]:
    """A round is an assistant's messages and all that follows them, until it speaks again."""
    rounds: list[tuple[list[Message], list[Message]]] = [([], [])]
    for message in messages:
        if message.role == "assistant" and rounds[-1][1]:
            rounds.append(([], []))
        rounds[-1][message.role != "assistant"].append(message)
    arranged: list[Message] = []
    earlier: dict[str, ToolCall] = {}
    for answers, replies in rounds:
        calls = [call for answer in answers for call in answer.tool_calls]
        arranged += answers + _in_order(calls, replies, earlier)
        earlier |= {call.id: call for call in calls}
    return arranged


def _in_order(calls: list[ToolCall], replies: list[Message], earlier: dict[str, ToolCall]) -> list[Message]:
    """The results keep the places that results had. One with an unknown id answers the first open call."""
    if not (results := [reply for reply in replies if reply.role == "tool"]):
        return replies
    open_calls: defaultdict[str, deque[int]] = defaultdict(deque)
    for place, call in enumerate(calls):
        open_calls[call.id].append(place)
    by_id = {call.id: call for call in calls}
    placed: dict[int, Message] = {}
    unknown, further = deque[Message](), []
    for result in results:
        if places := open_calls.get(result.tool_call_id):
            placed[places.popleft()] = result
        elif places is not None:  # a call's second result
            further.append(_labelled(result, by_id[result.tool_call_id]))
        elif result.tool_call_id in earlier:
            further.append(_labelled(result, earlier[result.tool_call_id]))
        else:
            unknown.append(result)
    ordered = deque[Message]()
    for place, call in enumerate(calls):
        if place in placed or unknown:
            ordered.append(placed.pop(place) if place in placed else unknown.popleft())
        elif placed or further:  # or the next result would be read as this call's
            ordered.append(Message(role="tool", tool_call_id=call.id, parts=[Part(text=NO_RESULT)]))
    ordered += [*unknown, *further]
    arranged: list[Message] = []
    for reply in replies:
        if reply is results[-1]:
            arranged += ordered
        else:
            arranged.append(ordered.popleft() if reply.role == "tool" else reply)
    return arranged


def _labelled(result: Message, call: ToolCall) -> Message:
    """For a result whose position cannot say which call it answers."""
    if result.parts and result.parts[0].text.startswith(_LATE):  # as in a stored conversation
        return result
    label = Part(text=f"{_LATE}{call.name}({call.arguments[:_MAX_QUOTED]}):\n")
    return Message(role="tool", tool_call_id=result.tool_call_id, parts=[label, *result.parts])
