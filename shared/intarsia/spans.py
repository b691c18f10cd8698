"""The token-span codec: how an image's URL travels inside a token stream.

A span is `start`, the URL's UTF-8 bytes as ids, any number of `start + 2` pads, then `start + 1`.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from intarsia.errors import InvalidRequest


@dataclass(frozen=True)
class Span:
    begin: int  # index of the opening id
    end: int  # index just past the closing id
    url: str


def encode_span(url: str, start_id: int, slots: int = 0) -> list[int]:
    """The span of `url`, padded so that at least `slots` ids lie between the tags."""
    body = url.encode()
    return [start_id, *body, *[start_id + 2] * (slots - len(body)), start_id + 1]


def find_spans(token_ids: Sequence[int], start_id: int) -> list[Span]:
    """Every span in the stream, or InvalidRequest for the first malformed one."""
    end_id, pad_id = start_id + 1, start_id + 2
    spans: list[Span] = []
    begin: int | None = None
    for index, token_id in enumerate(token_ids):
        if token_id == start_id:
            if begin is not None:
                raise _malformed(begin, f"has another span nested in it at token {index}")
            begin = index
        elif begin is None:
            if token_id in (end_id, pad_id):
                raise InvalidRequest(f"token {index} closes or pads an image span, but none is open")
        elif token_id == end_id:
            spans.append(Span(begin, index + 1, _url(list(token_ids[begin + 1 : index]), pad_id, begin)))
            begin = None
    if begin is not None:
        raise _malformed(begin, "is never closed")
    return spans


def _url(body: list[int], pad_id: int, begin: int) -> str:
    while body and body[-1] == pad_id:
        body.pop()
    if not body:
        raise _malformed(begin, "is empty")
    try:
        return bytes(body).decode()
    except UnicodeDecodeError:
        raise _malformed(begin, "holds a URL that is not UTF-8") from None
    except ValueError:
        raise _malformed(begin, "holds an id that is neither a byte nor a trailing pad") from None


def _malformed(begin: int, fault: str) -> InvalidRequest:
    return InvalidRequest(f"the image span at token {begin} {fault}")
