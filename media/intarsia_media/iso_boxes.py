"""The boxes that MP4, MOV, AVIF and HEIC files are made of."""

import struct
from collections.abc import Iterator


def boxes(data: memoryview) -> Iterator[tuple[bytes, memoryview, bool]]:
    """Each one's type, its content, and whether all of that is there."""
    at = 0
    while at + 8 <= len(data):
        (size, kind), start = struct.unpack_from(">I4s", data, at), at + 8
        if size == 1:
            size, start = int.from_bytes(data[start : start + 8]), start + 8
        end = at + size if size else len(data)
        if end < start:
            return
        yield kind, data[start:end], end <= len(data)
        at = end
