"""A chat template: what it can do, and a chat as its text. Users' text passes through it in disguise."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from jinja2 import TemplateError, meta

from intarsia.errors import ConfigError, InvalidRequest
from intarsia.jobs.request_validation import MAX_NAME_LENGTH
from intarsia.jobs.tools import call_json, tool_json
from intarsia.v1.common_pb2 import ImageSource
from intarsia.v1.jobs_pb2 import Chat, Message, Part
from intarsia_runtime.checkpoints.vocabulary import special_token_texts
from intarsia_runtime.models.base import DecoderFamily
from intarsia_runtime.tokenizers.base import ControlToken
from intarsia_worker.text.arrangements import TemplateMessage, arrangements, first_dropped
from intarsia_worker.text.calls.formats import find_tool_support
from intarsia_worker.text.calls.prompting import fitted_to_template
from intarsia_worker.text.jinja_dialect import TooMuchWork, compiled, render
from intarsia_worker.text.thoughts import (
    EFFORTS,
    nearest_effort,
    thought_tags_of,
    with_thought_apart,
)

# No valid text holds a lone surrogate, so these cannot collide with anything that a user sends.
_FIRST_DISGUISE = 0xD800
TOKEN_BREAK = "\udfff"  # a template's `token_break`: no token spans it
_CONTINUE_HERE = "\udffe"

MAX_IGNORED_VARIABLES = 64  # that are named
# A chat may take a template this many steps, more for each of its bytes, and never more than the last.
_BASE_STEPS, _STEPS_PER_BYTE, MAX_STEPS = 100_000, 100, 4_000_000
_SWITCHES = ("enable_thinking", "thinking")


class ChatTemplate:
    def __init__(self, family: DecoderFamily, control_tokens: Mapping[str, ControlToken]) -> None:
        self._family = family
        try:
            self._template, syntax = compiled(source := family.chat_template())
            read_names = meta.find_undeclared_variables(syntax)
        except TemplateError as error:
            place = family.checkpoint.template_file or family.checkpoint.folder
            raise ConfigError(f"the chat template in {place} is broken: {error}") from None
        self._variables = special_token_texts(family.checkpoint) | {"token_break": TOKEN_BREAK}
        # Those that a request may set.
        self._free_names = read_names - {"messages", "add_generation_prompt", "tools", *self._variables}
        # Disguising every character that can begin a mark also covers one that is split across parts.
        marks = (family.image_marker, family.video_marker, *control_tokens)
        openers = sorted({mark[0] for mark in marks if mark} - {TOKEN_BREAK})
        self._disguises = [(opener, chr(_FIRST_DISGUISE + index)) for index, opener in enumerate(openers)]

        self.thought_tags = thought_tags_of(source)
        self.thinks, self.knows_thoughts = False, self.thought_tags.are_in(source)
        self._efforts: Sequence[str] = EFFORTS
        self._takes_parts = family.sees_images and (self._shows_text(True) or not self._shows_text(False))
        # Some that take parts from a user want a string as the system message, as Gemma 4's first ones do.
        self._system_takes_parts = self._takes_parts and self._shows_system_parts()
        self._video_part = {"type": "video" if family.video_marker else "image"}
        video = Message(role="user", parts=[Part(image=ImageSource(is_video=True))])
        if family.video_marker and family.video_marker not in self._probe(Chat(messages=[video])):
            self._video_part = {"type": "text", "text": family.video_marker}  # as for SmolVLM2's own template
        self._probe_thinking()
        end_tokens = [text for text, token in control_tokens.items() if token.id in family.stop_token_ids]
        self.tool_support = find_tool_support(self._probe, end_tokens)

    def render(self, chat: Chat) -> tuple[Sequence[Message], str]:
        """The first arrangement of the messages that the template takes whole, and its text for `reveal`."""
        if not chat.messages:
            raise InvalidRequest("the chat has no messages", "messages")
        chat = fitted_to_template(chat, self.tool_support)
        given, variables = list(chat.messages), self._variables_of(chat)
        if self._takes_thoughts:
            num_ended = len(given) - chat.continue_final_message
            given[:num_ended] = map(with_thought_apart, given[:num_ended])
        apply, errors = partial(self._apply_template, variables, size=chat.ByteSize()), []
        for messages in arrangements(given):
            inputs = [self._as_template_input(message) for message in messages]
            try:
                text = _continued(inputs, apply) if chat.continue_final_message else apply(inputs)
                if (index := first_dropped(inputs, apply)) is not None:
                    reason = f"the model's chat template leaves out text of message {index + 1}"
                    raise InvalidRequest(f"{reason}, whose role is {messages[index].role}", "messages")
            except InvalidRequest as error:
                if isinstance(error.__cause__, TooMuchWork):
                    raise
                errors.append(error)
                continue
            is_thinking_off = self.thinks and not variables.get("enable_thinking", True)
            return messages, self.thought_tags.closed(text) if is_thinking_off and variables[
                "add_generation_prompt"
            ] else text
        raise errors[0]

    def ignored_fields(self, chat: Chat) -> list[str]:
        given = json.loads(chat.chat_template_kwargs or "{}")
        unused = [name for name in given if not self._heeds(name)]
        if "reasoning_effort" in given and self._variables_of(chat).get("reasoning_effort") is None:
            unused = list(dict.fromkeys([*unused, "reasoning_effort"]))
        ignored = [
            f"chat_template_kwargs.{name[:MAX_NAME_LENGTH]}" for name in unused[:MAX_IGNORED_VARIABLES]
        ]
        if (effort := chat.reasoning_effort) not in ("", "none") and not (
            effort in self._efforts if self._heeds("reasoning_effort") else self.thinks
        ):
            ignored.append("reasoning_effort")
        return ignored

    def _probe_thinking(self) -> None:
        """By what the template writes, since many mention the tags only to cut thoughts from a history."""
        question = Message(role="user", parts=[Part(text="Hello")])

        def prompt(*messages: Message, **variables: Any) -> str:
            chat = Chat(messages=[question, *messages], chat_template_kwargs=json.dumps(variables))
            return self._probe(chat)

        on, off = (prompt(**dict.fromkeys(_SWITCHES, is_on)) for is_on in (True, False))
        if self._heeds("reasoning_effort"):
            prompts = {
                level: prompt(enable_thinking=level != "none", reasoning_effort=level) for level in EFFORTS
            }
            self._efforts = [level for level in EFFORTS if prompts[level]]
            on = next((text for text in prompts.values() if self.thought_tags.are_opened(text, text)), on)
        self.thinks = self.knows_thoughts and self.thought_tags.are_opened(on, off)
        self._takes_thoughts = self.thinks
        if self.knows_thoughts and not self.thinks:
            disguises, self._disguises = self._disguises, []
            answer = Message(role="assistant", parts=[Part(text="<think>probe</think>Yes")])
            self._takes_thoughts = "<think>probe</think>Yes" not in prompt(answer, question)
            self._disguises = disguises

    def _heeds(self, variable: str) -> bool:
        return variable in self._free_names or (self.thinks and variable == "enable_thinking")

    def _probe(self, chat: Chat) -> str:
        try:
            return self._apply_template(
                self._variables_of(chat), [*map(self._as_template_input, chat.messages)]
            )
        except InvalidRequest:
            return ""

    def _shows_text(self, as_parts: bool) -> bool:
        """A template that expects a string fails on parts, or prints them as Python's objects."""
        self._takes_parts = as_parts
        text = self._probe(Chat(messages=[Message(role="user", parts=[Part(text="probe")])]))
        return "probe" in text and "'probe'" not in text

    def _shows_system_parts(self) -> bool:
        turns = [
            {"role": role, "content": [{"type": "text", "text": role + "probe"}]}
            for role in ("system", "user")
        ]
        try:
            return "'systemprobe'" not in self._apply_template(self._variables_of(Chat()), [*turns])
        except InvalidRequest:
            return False

    def _variables_of(self, chat: Chat) -> dict[str, Any]:
        given: dict[str, Any] = {}
        if effort := chat.reasoning_effort:
            given = dict.fromkeys(_SWITCHES, effort != "none") | {"reasoning_effort": effort}
        given |= json.loads(chat.chat_template_kwargs or "{}")
        if (level := given.get("reasoning_effort")) in EFFORTS:
            del given["reasoning_effort"]
            if nearest := nearest_effort(level, self._efforts):
                given["reasoning_effort"] = nearest
        variables = {name: value for name, value in given.items() if self._heeds(name)}
        variables["tools"] = [*map(tool_json, chat.tools)] or None
        opens_turn = not (chat.continue_final_message or chat.omits_generation_prompt)
        return {**self._hide_within(variables), **self._variables, "add_generation_prompt": opens_turn}

    def _apply_template(
        self, variables: dict[str, Any], messages: list[TemplateMessage], size: int = 0
    ) -> str:
        """`size` is the chat's, in bytes."""
        steps = min(_BASE_STEPS + _STEPS_PER_BYTE * size, MAX_STEPS)
        try:
            return render(self._template, {**variables, "messages": messages}, steps)
        except TooMuchWork as error:
            reason = f"the model's chat template takes over {steps} steps, or writes too much, for this chat"
            raise InvalidRequest(reason, "messages") from error
        except Exception as error:  # a template is a program, and can fail in any way
            reason = " ".join(self.reveal(str(error)).split())[:300]
            raise InvalidRequest(
                f"the model's chat template refused the chat: {reason}", "messages"
            ) from None

    def _as_template_input(self, message: Message) -> TemplateMessage:
        turn = {"role": self._hide(message.role), "content": self._content(message)}
        if message.tool_calls:
            calls = [*map(call_json, message.tool_calls)]
            for call in calls:  # templates take the arguments as an object
                call["function"]["arguments"] = json.loads(call["function"]["arguments"].strip() or "{}")
            turn["tool_calls"] = self._hide_within(calls)
        if message.tool_call_id:
            turn["tool_call_id"] = self._hide(message.tool_call_id)
        if message.reasoning:
            turn["reasoning_content"] = self._hide(message.reasoning)
        return turn

    def _content(self, message: Message) -> str | list[dict[str, str]]:
        parts = message.parts
        if not (self._system_takes_parts if message.role == "system" else self._takes_parts):
            return "\n".join(map(self._as_text, parts))
        if message.tool_calls and not any(part.text or part.HasField("image") for part in parts):
            return []  # templates ask whether any text comes before the calls
        return [*map(self._as_template_part, parts)] or [{"type": "text", "text": ""}]

    def _as_template_part(self, part: Part) -> dict[str, str]:
        if part.HasField("image"):
            return self._video_part if part.image.is_video else {"type": "image"}
        return {"type": "text", "text": self._hide(part.text)}

    def _as_text(self, part: Part) -> str:
        if part.HasField("image"):
            return (part.image.is_video and self._family.video_marker) or self._family.image_marker
        return self._hide(part.text)

    def _hide(self, text: str) -> str:
        for opener, disguise in self._disguises:
            text = text.replace(opener, disguise)
        return text

    def _hide_within(self, value: Any) -> Any:
        """Every string of a JSON value, keys too."""
        if isinstance(value, dict):
            return {self._hide(key): self._hide_within(item) for key, item in value.items()}
        if isinstance(value, list):
            return [*map(self._hide_within, value)]
        return self._hide(value) if isinstance(value, str) else value

    def reveal(self, text: str) -> str:
        for opener, disguise in self._disguises:
            text = text.replace(disguise, opener)
        return text


def _continued(messages: list[TemplateMessage], apply: Callable[[list[TemplateMessage]], str]) -> str:
    """The chat's text as far as the end of its last message's, without what the template closes it with."""
    *earlier, last = messages
    content, ending = last["content"], _CONTINUE_HERE + " "
    if isinstance(content, str):
        content += ending
    elif content and "text" in content[-1]:
        content = [*content[:-1], {"type": "text", "text": content[-1]["text"] + ending}]
    else:
        content = [*content, {"type": "text", "text": ending}]
    text, found, rest = apply([*earlier, {**last, "content": content}]).partition(_CONTINUE_HERE)
    if not found or last.get("tool_calls"):
        raise InvalidRequest("the last message cannot be continued", "continue_final_message")
    # If the space is gone, the template trims messages, and would have trimmed this one.
    return text if rest.startswith(" ") else text.rstrip()
