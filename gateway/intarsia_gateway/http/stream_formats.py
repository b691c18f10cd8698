"""What a dialect provides in order to stream a job, and the framing of server-sent events (SSE)."""

from abc import ABC, abstractmethod
from typing import Any

from pydantic_core import to_json

from intarsia.errors import IntarsiaError
from intarsia.v1.jobs_pb2 import Event


class StreamEncoder(ABC):
    """Turns one job's events into the bytes of a stream, framing included."""

    content_type: bytes
    keep_alive: bytes  # sent while the job is silent, so it must be something that clients skip

    def opening(self) -> bytes:
        """The first bytes of a stream that opens before its job has begun."""
        return self.keep_alive

    @abstractmethod
    def encode(self, number: int, event: Event) -> bytes | None:
        """None sends nothing. Raising an IntarsiaError ends the reply with that error."""

    def ending(self) -> bytes:
        """The last bytes of a stream that reached the job's final event."""
        return b""

    @abstractmethod
    def failure(self, error: IntarsiaError) -> bytes:
        """The last bytes of a stream that failed after its status was sent."""


class SseEncoder(StreamEncoder):
    content_type = b"text/event-stream; charset=utf-8"
    # No blank line follows: after an event with an id, some clients take one for an empty event.
    keep_alive = b": keep-alive\n"


def named_sse_event(event: dict[str, Any]) -> bytes:
    """Named by its `type`."""
    return b"event: %b\n%b" % (event["type"].encode(), sse_event(to_json(event)))


def sse_event(data: bytes, number: int | None = None) -> bytes:
    """`data` is one line. A client that reconnects sends the last `number` back as Last-Event-ID."""
    return b"data: %b\n\n" % data if number is None else b"id: %d\ndata: %b\n\n" % (number, data)
