"""Divides one choice's tokens into reasoning, text and calls, as they come."""

import codecs
from functools import partial

from intarsia.v1.jobs_pb2 import Tokens, ToolCall
from intarsia_worker.text.answer_shape import AnswerShape, Thinking
from intarsia_worker.text.calls.reader import CallReader
from intarsia_worker.text.detokenizer import Detokenizer
from intarsia_worker.text.scanner import Reading, Scanner


class AnswerParser:
    """Only the text passes through `detokenizer`, so a stop string ends neither a thought nor a call."""

    def __init__(self, shape: AnswerShape, choice: int, detokenizer: Detokenizer) -> None:
        self._shape, self._detokenizer = shape, detokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._scanner = Scanner()
        self._is_thinking = shape.thinking is Thinking.BEGUN
        self._is_calling = False
        self._calls = CallReader(
            self._scanner,
            shape.call_format,
            shape.tags,
            {name: arguments.parameters for name, arguments in shape.functions.items()},
            partial(shape.call_id, choice),
            self._send_call,
        )
        self._reading = self._read()
        self._out = Tokens()

    def push(self, token_id: int, token_bytes: bytes, finish_reason: str, out: Tokens) -> str:
        """Adds what the token releases to `out`. Returns the finish reason, which calls may change."""
        self._out, scanner, was_thinking = out, self._scanner, self._is_thinking
        scanner.has_ended = bool(finish_reason)
        if symbol := self._shape.tags.symbol_of_id.get(token_id):
            scanner.unread += self._decoder.decode(b"", True) + symbol
        else:
            scanner.unread += self._decoder.decode(token_bytes, scanner.has_ended)
        next(self._reading, None)
        out.reasoning_tokens += was_thinking or self._is_thinking
        if scanner.has_ended and not self._is_calling:
            self._send_text("", is_last=True)
        if finish_reason == "stop" and self._is_calling:  # a token that the request stops at can cut a call
            return "tool_calls" if self._calls.is_between_calls else "length"
        return finish_reason

    def _read(self) -> Reading[None]:
        shape, scanner, symbols = self._shape, self._scanner, self._shape.tags.with_symbols
        if self._is_thinking or (
            shape.thinking is not Thinking.NEVER
            and (yield from scanner.accept(symbols(shape.thought_tags.opening)))
        ):
            self._is_thinking = True
            yield from scanner.skip_space()
            yield from scanner.relay_until(
                symbols(shape.thought_tags.closing), self._send_reasoning, trims=True
            )
            self._is_thinking = False
            yield from scanner.skip_space()
        opening = symbols(shape.call_format.opening)
        if shape.must_call:
            self._is_calling = True
            yield from scanner.take_until(opening)
        elif shape.calls_may_follow_text:
            yield from scanner.relay_until(opening, self._send_text, trims=True)
            self._send_text("", is_last=True)
            if (empty_list := shape.call_format.empty_list) and (
                yield from scanner.accept(symbols(empty_list))
            ):
                return
        elif not (shape.functions and (yield from scanner.accept(opening))):
            yield from scanner.relay_rest(self._send_text)
        if not self._detokenizer.has_stopped:
            self._is_calling = True
            yield from self._calls.read()

    def _send_reasoning(self, text: str) -> None:
        self._out.reasoning += self._shape.tags.spelt_out(text)

    def _send_text(self, text: str, is_last: bool = False) -> None:
        if not self._detokenizer.has_stopped:
            self._out.text += self._detokenizer.push(self._shape.tags.spelt_out(text).encode(), is_last)

    def _send_call(self, piece: ToolCall) -> None:
        pieces = self._out.tool_calls
        if pieces and pieces[-1].index == piece.index:
            pieces[-1].arguments += piece.arguments
            pieces[-1].is_complete = piece.is_complete
        else:
            pieces.append(piece)
