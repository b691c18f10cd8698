"""Text files: in any form of Unicode, or in an encoding that the user names."""

from collections.abc import Iterator
from pathlib import Path

from intarsia.errors import InvalidRequest

MAX_LINE_LENGTH = 2**28
SAMPLE_BYTES = 2**16
# No code page is guessed: a few accents fit several, and "Noël" in cp1252 is as good a "Noėl" in cp1257.
_ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


def detect_encoding(path: Path) -> str:
    import chardet  # here, since only a text file needs it

    with path.open("rb") as file:
        start = file.read(SAMPLE_BYTES)
    found = chardet.detect(start, include_encodings=_ENCODINGS, no_match_encoding="utf-8", compat_names=False)
    if not (encoding := found["encoding"]):
        raise InvalidRequest(f"{path} does not look like text; if it is, pass --encoding")
    return encoding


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
        f"{path}, line {line}, is not {encoding} text. Save it as UTF-8, or name its encoding: "
        "Excel's plain CSV needs --encoding cp1252 in Western Europe and the Americas"
    )
