"""A job's events as the items of a response, and as the stream events that build them."""

from collections.abc import Iterable, Iterator
from typing import Any

from intarsia.jobs.results import Result
from intarsia.v1.jobs_pb2 import Event, Tokens, ToolCall
from intarsia.wire.logprobs import logprob_entries
from intarsia_gateway.openai.responses.ids import item_id_of
from intarsia_gateway.openai.responses.tools import call_fields, custom_input

Json = dict[str, Any]

CUT_SHORT = ("length", "repetition")


class Output:
    """Only the last item is ever open. The same log always gives the same items and the same changes."""

    def __init__(self, job_id: str, tools: Iterable[Json] = ()) -> None:
        self.result = Result(job_id)
        self.items: list[Json] = []
        self.content_hashes: list[str] = []  # of the images that it is about
        self._call_fields = call_fields(tools)
        self._open: Json = {}
        self._custom_arguments = ""  # of an open call of a custom tool, whose input is sent when it ends
        self._unsent_logprobs: list[Json] = []

    def add(self, event: Event) -> None:
        for _ in self.changes(event):
            pass

    def changes(self, event: Event) -> Iterator[Json]:
        """Adds the event. A change refers to items that are still growing, so serialise it at once."""
        self.result.add(event)
        if event.HasField("tokens"):
            yield from self._add_tokens(event.tokens)
        elif event.HasField("started"):
            self.content_hashes = list(event.started.content_hashes)
        elif event.HasField("final"):
            yield from self._close("incomplete")

    def _add_tokens(self, tokens: Tokens) -> Iterator[Json]:
        self._unsent_logprobs += logprob_entries(tokens.logprobs[tokens.reasoning_tokens :])
        if tokens.reasoning:
            yield from self._add_reasoning(tokens.reasoning)
        if tokens.text:
            yield from self._add_text(tokens.text)
        for piece in tokens.tool_calls:
            yield from self._add_call_piece(piece)
        if reason := tokens.finish_reason:
            has_answer = any(item["type"] != "reasoning" for item in self.items)
            if reason not in CUT_SHORT and not has_answer:  # clients expect a message, if only an empty one
                yield from self._add_text("")
            yield from self._close("incomplete" if reason in CUT_SHORT else "completed")

    def _add_reasoning(self, text: str) -> Iterator[Json]:
        if self._open.get("type") != "reasoning":
            yield from self._begin("rs", type="reasoning", summary=[], content=[])
            yield self._add_part(type="reasoning_text", text="")
        self._open["content"][0]["text"] += text
        yield self._change("reasoning_text.delta", content_index=0, delta=text)

    def _add_text(self, text: str) -> Iterator[Json]:
        if self._open.get("type") != "message":
            yield from self._begin("msg", type="message", role="assistant", content=[])
            yield self._add_part(type="output_text", text="", annotations=[], logprobs=[])
        part, logprobs = self._open["content"][0], self._unsent_logprobs
        part["text"] += text
        part["logprobs"] += logprobs
        self._unsent_logprobs = []
        yield self._change("output_text.delta", content_index=0, delta=text, logprobs=logprobs)

    def _add_call_piece(self, piece: ToolCall) -> Iterator[Json]:
        if "call_id" not in self._open:
            fields = self._call_fields.get(piece.name, {"type": "function_call", "name": piece.name})
            prefix, key = ("fc", "arguments") if fields["type"] == "function_call" else ("ctc", "input")
            yield from self._begin(prefix, **fields, call_id=piece.id, **{key: ""})
        if "input" in self._open:
            self._custom_arguments += piece.arguments
        elif piece.arguments:
            self._open["arguments"] += piece.arguments
            yield self._change("function_call_arguments.delta", delta=piece.arguments)
        if piece.is_complete:
            yield from self._close("completed")

    def _begin(self, id_prefix: str, **fields: Any) -> Iterator[Json]:
        yield from self._close("completed")
        index = len(self.items)
        self._open = {"id": item_id_of(self.result.id, id_prefix, index), "status": "in_progress", **fields}
        self.items.append(self._open)
        yield {"type": "response.output_item.added", "output_index": index, "item": self._open}

    def _add_part(self, **part: Any) -> Json:
        self._open["content"].append(part)
        return self._change("content_part.added", content_index=0, part=part)

    def _close(self, status: str) -> Iterator[Json]:
        if not (item := self._open):
            return
        item["status"] = status
        if item["type"] == "custom_tool_call":
            item["input"], self._custom_arguments = custom_input(self._custom_arguments), ""
            yield self._change("custom_tool_call_input.delta", delta=item["input"])
            if status == "completed":
                yield self._change("custom_tool_call_input.done", input=item["input"])
        elif item["type"] != "function_call":
            part = item["content"][0]
            whole = {name: part[name] for name in ("text", "logprobs") if name in part}
            yield self._change(f"{part['type']}.done", content_index=0, **whole)
            yield self._change("content_part.done", content_index=0, part=part)
        elif status == "completed":  # clients parse the arguments when they see this
            yield self._change("function_call_arguments.done", name=item["name"], arguments=item["arguments"])
        self._open = {}
        yield {"type": "response.output_item.done", "output_index": len(self.items) - 1, "item": item}

    def _change(self, name: str, /, **fields: Any) -> Json:
        place = {"item_id": self._open["id"], "output_index": len(self.items) - 1}
        return {"type": f"response.{name}", **place, **fields}
