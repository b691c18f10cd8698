"""Text files in whichever encoding they were saved."""

import logging
from collections.abc import Iterator
from pathlib import Path

from intarsia.errors import InvalidRequest

log = logging.getLogger(__name__)

MAX_LINE_LENGTH = 2**28
SAMPLE_BYTES = 2**16
# What Excel and Notepad save. Left to choose from all that it knows, chardet reads "café.jpg" as Mac Roman.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_ENCODINGS += [*(f"cp{page}" for page in range(1250, 1258)), "cp874", "cp932", "gb18030", "cp949", "cp950"]


def detect_encoding(path: Path) -> str:
    import chardet  # here, since only a text file needs it

    found = chardet.detect(
        _sample(path), max_bytes=SAMPLE_BYTES, include_encodings=_ENCODINGS, compat_names=False
    )
    if not (encoding := found["encoding"]):
        raise InvalidRequest(f"{path} does not look like text; if it is, pass --encoding")
    if not encoding.startswith("utf"):
        log.warning("%s is not UTF-8, and is read as %s; if that is wrong, pass --encoding", path, encoding)
    return encoding


def _sample(path: Path) -> bytes:
    """Leaves out lines of plain ASCII, since a large file's first accent may be in its last row."""
    sample = bytearray()
    with path.open("rb") as file:
        # Going past the limit tells chardet that the sample may end inside a character.
        while len(sample) <= SAMPLE_BYTES and (line := file.readline(SAMPLE_BYTES)):
            if not line.isascii() or 0 in line:  # UTF-16 is full of zero bytes
                sample += line
    return bytes(sample)


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """The lines of the file, each with its line ending."""
    number, is_fenced = 0, False
    try:
        for number, line in enumerate(_raw_lines(path, encoding), 1):
            if not line.isascii():
                try:
                    line.encode()
                except UnicodeEncodeError:
                    raise _undecodable(path, number, encoding) from None
            # Joined files have a byte order mark at each seam, and DOS programs end a file with Ctrl-Z.
            text = line.lstrip("\ufeff").rstrip("\x1a")
            is_fenced |= number == 1 and text.startswith("```")  # copied from a chat or a wiki
            yield "\n" if is_fenced and text.startswith("```") else text
    except UnicodeError:
        raise _undecodable(path, number + 1, encoding) from None


def _raw_lines(path: Path, encoding: str) -> Iterator[str]:
    with path.open(encoding=encoding, errors="surrogateescape", newline="") as file:
        while line := file.readline(MAX_LINE_LENGTH):
            if len(line) == MAX_LINE_LENGTH:
                raise InvalidRequest(f"{path} has a line of more than {MAX_LINE_LENGTH:,} characters")
            yield line


def _undecodable(path: Path, line: int, encoding: str) -> InvalidRequest:
    return InvalidRequest(
        f"{path}, line {line}, is not {encoding} text; save it as UTF-8, or pass --encoding"
    )
