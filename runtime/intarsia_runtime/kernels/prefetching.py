"""Asking for weights before they are read, in the order in which each kind of CPU fetches them fastest."""

from intarsia_runtime.kernels.language import Bytes

_PAGE_BYTES = 4096
_LINE_BYTES = 64
_STREAMS = 4
PREFETCH_BYTES = _STREAMS * _LINE_BYTES
# A Zen 3 reads four streams a third faster than one, but only if each lasts several pages.
_LONG_STREAM_BYTES = 4 * _PAGE_BYTES


def prefetch_ahead(read: Bytes, size: int = PREFETCH_BYTES) -> None:
    """Ask for `size` bytes that lie ahead of `read`: two pages on, or else in four streams."""
    target = read.code.target
    if target.reads_in_order and not target.is_cramped:
        for at in range(0, size + -size % PREFETCH_BYTES, _LINE_BYTES):
            (read + (2 * _PAGE_BYTES + at)).prefetch()
        return
    stream = _LONG_STREAM_BYTES if target.reads_in_order else _PAGE_BYTES
    window = _STREAMS * stream
    inside = read.address() % window
    ahead = read + (inside // _STREAMS - inside + window)
    for at in range(0, -(-size // _STREAMS), _LINE_BYTES):
        for start in range(0, window, stream):
            (ahead + (start + at)).prefetch()
