"""How a model writes calls. A chat template shows that in the way it writes earlier ones."""

import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from intarsia.v1.common_pb2 import ImageSource
from intarsia.v1.jobs_pb2 import Chat, Message, Part, Tool, ToolCall
from intarsia_worker.text.calls.bare_keys import QUOTE
from intarsia_worker.text.calls.parameters import AFTER_KEY, END_PARAMETER, PARAMETER

_LEADING_TAG = re.compile(r"<[^<>\s]+>|\[[A-Z_]+\]")


class Notation(Enum):
    """Of a call's arguments."""

    JSON = auto()
    ELEMENTS = auto()  # as in `parameters`
    BARE_KEYS = auto()  # as in `bare_keys`; the opening brace is the format's middle


@dataclass(frozen=True)
class CallFormat:
    """Two calls are written as: head NAME middle ARGUMENTS between NAME middle ARGUMENTS tail."""

    head: str
    middle: str
    between: str | None  # None: an answer has room for one call
    tail: str
    notation: Notation = Notation.JSON

    @property
    def tag(self) -> str:
        """What announces calls, even after text. Without one, only an answer's beginning can be a call."""
        match = _LEADING_TAG.match(self.head)
        return match[0] if match else ""

    @property
    def opening(self) -> str:
        """Once the model has written this, it is making a call."""
        return self.tag or self.head

    @property
    def empty_list(self) -> str:
        """What follows the tag to say that no call is needed, in a format whose calls are a list."""
        is_list = self.tag and self.head.startswith(self.tag + "[") and "]" in self.tail
        return "[" + self.tail[self.tail.index("]") :] if is_list else ""

    @property
    def texts(self) -> list[str]:
        quote = QUOTE if self.notation is Notation.BARE_KEYS else ""
        return [self.head, self.middle, self.between or "", self.tail, quote]

    def write(self, calls: Sequence[ToolCall]) -> str:
        written = (call.name + self.middle + (call.arguments.strip() or "{}") for call in calls)
        return self.head + (self.between or self.tail + self.head).join(written) + self.tail


_NAME, _ARGUMENTS = '{"name": "', '", "arguments": '
# For a model whose template has no tools: an object to a line.
PLAIN = CallFormat(_NAME, _ARGUMENTS, "}\n" + _NAME, "}")
# For templates that ask for calls, but cannot write earlier ones.
_TAGGED = CallFormat(
    f"<tool_call>\n{_NAME}", _ARGUMENTS, f"}}\n</tool_call>\n<tool_call>\n{_NAME}", "}\n</tool_call>"
)
_LISTED = CallFormat(f"<tool_call>[{_NAME}", _ARGUMENTS, "}, " + _NAME, "}]</tool_call>")


@dataclass(frozen=True)
class ToolSupport:
    """What a chat template does with tools."""

    format: CallFormat = PLAIN
    offers_tools: bool = False  # it shows them to the model, which can then choose
    writes_calls: bool = False  # it can write earlier calls and their results
    # Gemma 4's writes such text after the results and ends the turn, which leaves the model nowhere to go on.
    misplaces_text_beside_calls: bool = False
    drops_images_in_results: bool = False


_PROBE_NAMES, _PROBE_ID, _PROBE_TEXT = ("probe_one", "probe_two"), "probe0id0", "Probe text"
_PROBE_SCHEMA = {"type": "object", "properties": {"probe_key": {"type": "string", "description": "A word."}}}
_PROBE_ARGUMENTS = json.dumps({"probe_key": "probe_value"})
_PROBE_NOTATIONS = {
    _PROBE_ARGUMENTS: Notation.JSON,
    f"{PARAMETER}probe_key{AFTER_KEY}probe_value{END_PARAMETER}": Notation.ELEMENTS,
    f"probe_key:{QUOTE}probe_value{QUOTE}}}": Notation.BARE_KEYS,
}


def find_tool_support(render: Callable[[Chat], str], end_tokens: Iterable[str]) -> ToolSupport:
    """`render` gives "" for a chat that the template refuses. `end_tokens` end the model's turn."""
    tools = [
        Tool(name=name, description="A probe.", parameters=json.dumps(_PROBE_SCHEMA)) for name in _PROBE_NAMES
    ]
    question = Message(role="user", parts=[Part(text="Hello")])

    def answered(text: str = "", names: Sequence[str] = ()) -> str:
        calls = [ToolCall(id=_PROBE_ID, name=name, arguments=_PROBE_ARGUMENTS) for name in names]
        answer = Message(role="assistant", parts=[Part(text=text)], tool_calls=calls)
        return render(Chat(messages=[question, answer], tools=tools, omits_generation_prompt=True))

    def with_result(*parts: Part) -> str:
        call = ToolCall(id=_PROBE_ID, name=_PROBE_NAMES[0], arguments=_PROBE_ARGUMENTS)
        answer = Message(role="assistant", parts=[Part(text=_PROBE_TEXT)], tool_calls=[call])
        result = Message(role="tool", tool_call_id=_PROBE_ID, parts=[Part(text="Probe result"), *parts])
        return render(Chat(messages=[question, answer, result], tools=tools))

    prompt = render(Chat(messages=[question], tools=tools))
    if _PROBE_NAMES[0] not in prompt:
        return ToolSupport()
    before, _, after = answered(_PROBE_TEXT).partition(_PROBE_TEXT)
    for names in (_PROBE_NAMES, _PROBE_NAMES[:1]):
        written = answered(names=names).removeprefix(before.rstrip()).removesuffix(after)
        for token in end_tokens:
            written = written.partition(token)[0]
        if found := _format_of(written.strip(), names):
            plain, with_image = with_result(), with_result(Part(image=ImageSource()))
            return ToolSupport(
                found,
                offers_tools=True,
                writes_calls=True,
                misplaces_text_beside_calls=_PROBE_TEXT in plain.partition("Probe result")[2],
                drops_images_in_results=with_image in (plain, ""),
            )
    if "<tool_call>" in prompt:
        return ToolSupport(_LISTED if "<tool_call>[" in prompt else _TAGGED, offers_tools=True)
    return ToolSupport()


def _format_of(written: str, names: Sequence[str]) -> CallFormat | None:
    arguments = f"(?P<arguments>{'|'.join(map(re.escape, _PROBE_NOTATIONS))})"
    second = f"(?P<between>.+){names[1]}(?P=middle)(?P=arguments)" if names[1:] else ""
    pattern = f"(?P<head>.+){names[0]}(?P<middle>.+){arguments}{second}(?P<tail>.*)"
    match = re.fullmatch(pattern, written, re.DOTALL)
    if not match or written.count("probe") != 3 * len(names):  # an id or a name may be written again
        return None
    between, notation = match.groupdict().get("between"), _PROBE_NOTATIONS[match["arguments"]]
    return CallFormat(match["head"], match["middle"], between, match["tail"], notation)
