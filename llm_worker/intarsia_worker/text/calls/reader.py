"""Reads an answer's calls as pieces of OpenAI's shape. A grammar has held the text to the format."""

import json
from collections.abc import Callable, Mapping
from itertools import count
from os.path import commonprefix

from intarsia.v1.jobs_pb2 import ToolCall
from intarsia_worker.text.calls.bare_keys import QUOTE
from intarsia_worker.text.calls.formats import CallFormat, Notation
from intarsia_worker.text.calls.parameters import (
    AFTER_KEY,
    ANY_PARAMETER,
    END_PARAMETER,
    PARAMETER,
    Parameter,
)
from intarsia_worker.text.scanner import Reading, Scanner
from intarsia_worker.text.tags import Tags


class CallReader:
    """A call's first piece has its `{`, and its `}` waits for the call's end: nothing between them parses."""

    def __init__(
        self,
        scanner: Scanner,
        call_format: CallFormat,
        tags: Tags,
        parameters: Mapping[str, Mapping[str, Parameter]],
        call_id: Callable[[int], str],
        send: Callable[[ToolCall], None],
    ) -> None:
        self.is_between_calls = False  # the last call that was begun is complete
        self._scanner, self._format, self._tags = scanner, call_format, tags
        self._parameters, self._call_id, self._send = parameters, call_id, send
        self._index = 0

    def read(self) -> Reading[None]:
        """From just after the format's opening, to the end of the answer."""
        scanner, call_format, symbols = self._scanner, self._format, self._tags.with_symbols
        between, tail = symbols(call_format.between or call_format.tail), symbols(call_format.tail)
        call_end = commonprefix([between, tail])  # noqa: RUF071 (these are no paths)
        lead = symbols(call_format.head).removeprefix(symbols(call_format.opening))
        for self._index in count():
            if lead:
                yield from scanner.take_until(lead)
            self.is_between_calls = False
            name = yield from scanner.take_until(symbols(call_format.middle))
            self._send(ToolCall(index=self._index, id=self._call_id(self._index), name=name, arguments="{"))
            if call_format.notation is Notation.ELEMENTS:
                yield from self._read_parameters(self._parameters.get(name, {}))
            elif call_format.notation is Notation.BARE_KEYS:
                yield from self._read_bare_keys()
            else:
                yield from self._read_object()
            yield from scanner.take(len(call_end))
            self._send(ToolCall(index=self._index, arguments="}", is_complete=True))
            self.is_between_calls = True
            if call_format.between is None:
                return
            lead = between.removeprefix(call_end)

    def _read_object(self) -> Reading[None]:
        yield from self._scanner.take_until("{")
        depth, is_in_string = 1, False
        while True:
            character = yield from self._scanner.take(1)
            if is_in_string and character == "\\":
                character += yield from self._scanner.take(1)
            elif character == '"':
                is_in_string = not is_in_string
            elif not is_in_string:
                depth += (character == "{") - (character == "}")
            if not depth:
                return
            self._send_arguments(character)

    def _read_bare_keys(self) -> Reading[None]:
        scanner, quote = self._scanner, self._tags.with_symbols(QUOTE)
        brackets, expects_key = ["{"], True  # those that are open
        while True:
            if (yield from scanner.accept(quote)):
                self._send_arguments('"')
                yield from scanner.relay_until(quote, self._send_escaped)
                self._send_arguments('"')
            character = yield from scanner.take(1)
            if expects_key and character != "}":
                key = character + (yield from scanner.take_until(":"))
                self._send_arguments(f"{json.dumps(key, ensure_ascii=False)}: ")
                expects_key = False
                continue
            if character in "{[":
                brackets.append(character)
            elif character in "}]":
                brackets.pop()
            if not brackets:
                return
            expects_key = character in "{," and brackets[-1] == "{"
            self._send_arguments(", " if character == "," else character)

    def _read_parameters(self, parameters: Mapping[str, Parameter]) -> Reading[None]:
        scanner, comma = self._scanner, ""
        while (yield from scanner.accept(PARAMETER)):
            key = yield from scanner.take_until(AFTER_KEY)
            self._send_arguments(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
            parameter, comma = parameters.get(key, ANY_PARAMETER), ", "
            if parameter.is_text:
                self._send_arguments('"')
                yield from scanner.relay_until(END_PARAMETER, self._send_escaped)
                self._send_arguments('"')
            else:
                self._send_arguments(parameter.as_json((yield from scanner.take_until(END_PARAMETER))))

    def _send_escaped(self, text: str) -> None:
        self._send_arguments(json.dumps(text, ensure_ascii=False)[1:-1])

    def _send_arguments(self, text: str) -> None:
        if text:
            self._send(ToolCall(index=self._index, arguments=text))
