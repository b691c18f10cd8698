"""Text files in whichever encoding they were saved."""

import codecs
import logging
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from intarsia.errors import InvalidRequest
from intarsia_cli.batch.rows import FILE_SUFFIXES, Source, suffix_of

log = logging.getLogger(__name__)

MAX_LINE_LENGTH = 2**28
SAMPLE_LINES = 200
_BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_WINDOWS_PAGES = ["cp1252", "cp1250", "cp1251", *(f"cp{n}" for n in range(1253, 1258)), "cp874"]
_WINDOWS_PAGES += ["cp932", "gb18030", "cp949", "cp950"]
_OTHER_PAGES = ["mac_roman", "cp850"]
# What another script gives when read as Western European: runs of accents, or signs inside words.
_NOT_WESTERN = re.compile(r"[^\0-\x7f]{4}|[^\W\d][ƒ†‡ˆ‰˜¡-¦¨¬¯±³¶¸¹¼-¿÷][^\W\d]|[a-z][À-ÞŒŠŽŸ]")


def detect_encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4096)
    for mark, encoding in _BYTE_ORDER_MARKS.items():
        if start.startswith(mark):
            return encoding
    if start.count(0) > len(start) / 8:
        return "utf-16-be" if start[::2].count(0) > start[1::2].count(0) else "utf-16-le"
    num_utf8 = num_other = 0
    sample: list[bytes] = []
    for line in _raw_lines(path, "latin-1"):
        if not line.isascii():
            data = line.encode("latin-1")
            try:
                data.decode()
                num_utf8 += 1
            except UnicodeDecodeError:
                num_other += 1
                sample += [data[:4096]] if len(sample) < SAMPLE_LINES else []
    if num_utf8 >= num_other:  # reading names any line that is not
        return "utf-8"
    encoding = _code_page(sample, path.parent)
    log.warning("%s is not UTF-8, and is read as %s; if that is wrong, pass --encoding", path, encoding)
    return encoding


def read_lines(path: Path, encoding: str) -> Iterator[str]:
    """Each with its ending."""
    number, is_fenced = 0, False
    try:
        for number, line in enumerate(_raw_lines(path, encoding), 1):
            if not line.isascii():
                try:
                    line.encode()
                except UnicodeEncodeError:
                    raise _undecodable(path, number, encoding) from None
            # Joined files have a mark at each seam, and DOS programs end a file with Ctrl-Z.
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


def _code_page(sample: list[bytes], folder: Path) -> str:
    """The page in which the file names exist, or failing that the one whose text looks most natural."""
    readings = {}
    for page in _WINDOWS_PAGES + _OTHER_PAGES:
        with suppress(UnicodeDecodeError):
            readings[page] = b"".join(sample).decode(page)
    found = {page: _count_files(text, folder) for page, text in readings.items()}
    best = [page for page in readings if found[page] == max(found.values())]
    if len(best) == 1 or (best[0] == "cp1252" and not _NOT_WESTERN.search(readings["cp1252"])):
        return best[0]
    from charset_normalizer import from_bytes

    match = from_bytes(b"".join(sample), cp_isolation=best).best()
    return match.encoding if match else best[0]


def _count_files(text: str, folder: Path) -> int:
    cells = (cell.strip() for cell in re.split(r'[,;|\t\r\n"]', text) if not cell.isascii())
    places = (Source((), folder).locate(cell) for cell in cells if suffix_of(cell) in FILE_SUFFIXES)
    with suppress(OSError):
        return sum(isinstance(place, Path) and place.exists() for place in places)
    return 0
