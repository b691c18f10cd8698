"""Whether a file's end is missing. FFmpeg takes such an end for the video's own."""

from intarsia_media.iso_boxes import boxes

_SEGMENT, _CLUSTER, _BLOCKS = 0x18538067, 0x1F43B675, (0xA0, 0xA3)


def is_cut_short(data: bytes, container: str) -> bool:
    if container == "mov":  # phones append data of their own, which is no box
        return any(
            kind in (b"mdat", b"moof") and not is_whole for kind, _, is_whole in boxes(memoryview(data))
        )
    try:
        return _is_gif_cut(data) if container == "gif" else _is_matroska_cut(data)
    except IndexError:  # inside a header
        return True


def _is_matroska_cut(data: bytes) -> bool:
    """A recording made as a stream states no size for its segment or clusters, so their parts are walked."""
    at, end = 0, len(data)
    while at < end:
        if not data[at]:  # a download that was never finished, in a file of the full size
            return not data[at:end].strip(b"\0") and end - at > 4096
        size_at = at + 9 - data[at].bit_length()
        width = 9 - data[size_at].bit_length()
        kind, unknown = int.from_bytes(data[at:size_at]), 2 ** (7 * width) - 1
        size, at = int.from_bytes(data[size_at : size_at + width]) & unknown, size_at + width
        if size == unknown:
            continue
        if at + size > len(data):
            return kind in (_SEGMENT, _CLUSTER, *_BLOCKS)
        if kind == _SEGMENT:
            end = at + size
        else:
            at += size
    return False


def _is_gif_cut(data: bytes) -> bool:
    """Some programs leave out only the last byte, which loses nothing."""

    def palette_bytes(flags: int) -> int:
        return 6 << (flags & 7) if flags & 0x80 else 0

    at = 13 + palette_bytes(data[10])
    while at < len(data) and data[at] in b"!,":
        at += 2 if data[at] == ord("!") else 11 + palette_bytes(data[at + 9])
        while data[at]:
            at += data[at] + 1
        at += 1
    return False
