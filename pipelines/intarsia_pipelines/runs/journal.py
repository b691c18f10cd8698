"""The SQLite file beside the output that lets a run resume. Users keep it, so its format is versioned."""

import hashlib
import json
import secrets
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

from intarsia.errors import ConfigError, UnknownFormat
from intarsia_pipelines.runs.rows import Row

APPLICATION_ID = int.from_bytes(b"INTB")
FORMAT_VERSION = 1

_CREATE = f"""
BEGIN;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE facts (name TEXT PRIMARY KEY, json TEXT NOT NULL);
CREATE TABLE answers (
    row_key TEXT, question INTEGER,
    text TEXT, finish_reason TEXT, error TEXT, openai_line TEXT, file_stamp TEXT, file_hash TEXT,
    PRIMARY KEY (row_key, question)
);
COMMIT;
"""
# The input is read anew by each run, into a table that goes when the run does.
_STAGE = """
CREATE TEMP TABLE input (position INTEGER PRIMARY KEY, digest TEXT, copy INTEGER, json TEXT);
CREATE INDEX temp.copies ON input (digest, copy);
"""


@dataclass(frozen=True)
class Answer:
    text: str = ""
    finish_reason: str = ""
    error: str = ""
    openai_line: str = ""
    file_stamp: str = ""  # of the local file that was sent
    file_hash: str = ""  # of that, or of the one that a URL gave


@dataclass(frozen=True)
class Entry:
    position: int  # from 1
    key: str  # follows from the row's content, so it survives edits to other rows
    row: Row
    answers: dict[int, Answer]  # by question, from 0


class Journal:
    def __init__(self, database: sqlite3.Connection) -> None:
        self._database = database
        self.num_rows = 0

    def get(self, name: str, default: Any = None) -> Any:
        found = self._database.execute("SELECT json FROM facts WHERE name = ?", (name,)).fetchone()
        return json.loads(found[0]) if found else default

    def set(self, name: str, value: Any) -> None:
        self._database.execute("REPLACE INTO facts VALUES (?, ?)", (name, json.dumps(value)))

    def start_round(self) -> None:
        """Jobs are keyed by round. Within one, a resumed run finds the jobs that it left on a fleet."""
        self.set("round", secrets.token_hex(16))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        self._database.execute("BEGIN")
        with self._database:
            yield

    def stage(self, rows: Iterable[Row]) -> str:
        """Takes this run's input, and returns its digest."""
        whole = hashlib.sha256()
        self._database.executescript(_STAGE)
        with self.transaction():
            for row in rows:
                text, digest = _spelt(row)
                whole.update(digest.encode())
                self.num_rows += 1
                self._database.execute(
                    "INSERT INTO input VALUES (:position, :digest, "
                    "(SELECT coalesce(max(copy), 0) + 1 FROM input WHERE digest = :digest), :json)",
                    {"position": self.num_rows, "digest": digest, "json": text},
                )
        return whole.hexdigest()

    def entries(self, positions: range | None = None) -> Iterator[Entry]:
        """In input order. No cursor stays open, so the caller may write meanwhile."""
        execute = self._database.execute
        for position in range(1, self.num_rows + 1) if positions is None else positions:
            query = "SELECT digest || '-' || copy, json FROM input WHERE position = ?"
            [(key, text)] = execute(query, (position,)).fetchall()
            found = execute("SELECT * FROM answers WHERE row_key = ? ORDER BY question", (key,))
            answers = {question: Answer(*rest) for _, question, *rest in found}
            yield Entry(position, key, Row(*json.loads(text)), answers)

    def record(self, key: str, question: int, answer: Answer) -> None:
        # A file's name need not be UTF-8, and errors quote it.
        texts = (text.encode(errors="backslashreplace").decode() for text in astuple(answer))
        self._database.execute(
            "REPLACE INTO answers VALUES (?, ?, ?, ?, ?, ?, ?, ?)", (key, question, *texts)
        )

    @property
    def has_answers(self) -> bool:
        return bool(self._database.execute("SELECT 1 FROM answers LIMIT 1").fetchall())

    def forget_row(self, key: str) -> None:
        self._database.execute("DELETE FROM answers WHERE row_key = ?", (key,))

    def knows(self, row: Row) -> bool:
        """Whether its first copy has an answer, staged or not."""
        query = "SELECT 1 FROM answers WHERE row_key = ?"
        return bool(self._database.execute(query, (first_key(row),)).fetchall())

    def scrub(self) -> None:
        """Leaves nothing that was forgotten in the file's free pages, or in its write-ahead log."""
        self._database.executescript("VACUUM; PRAGMA wal_checkpoint(TRUNCATE);")

    def forget_failed(self, and_cut: bool) -> None:
        query = "DELETE FROM answers WHERE error != '' OR (? AND finish_reason = 'length')"
        self._database.execute(query, (and_cut,))

    def forget_unstaged(self) -> None:
        query = "DELETE FROM answers WHERE row_key NOT IN (SELECT digest || '-' || copy FROM input)"
        self._database.execute(query)

    def forget_all(self) -> None:
        self._database.execute("DELETE FROM answers")


def first_key(row: Row) -> str:
    """The key of its first copy."""
    return f"{_spelt(row)[1]}-1"


def _spelt(row: Row) -> tuple[str, str]:
    """As JSON, and the digest of that."""
    text = json.dumps([row.cells, row.image, row.page, row.request, row.error])
    return text, hashlib.sha256(text.encode()).hexdigest()[:32]


def journal_path(out: Path) -> Path:
    return out.with_name(f"{out.name}.journal")


@contextmanager
def open_journal(path: Path) -> Iterator[Journal]:
    """Held by one run, whose threads take turns. A new journal that got no answer is removed again."""
    is_new = not path.exists()
    try:
        with closing(
            sqlite3.connect(path, timeout=0, isolation_level=None, check_same_thread=False)
        ) as database:
            _prepare(database, path)
            journal = Journal(database)
            try:
                yield journal
            finally:
                if is_new and not journal.has_answers and not journal.get("outputs"):
                    database.close()
                    path.unlink(missing_ok=True)
    except sqlite3.DatabaseError as error:
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith("SQLITE_BUSY"):
            raise ConfigError(f"another `intarsia batch` or `intarsia convert` is using {path}") from None
        if name.startswith(("SQLITE_NOTADB", "SQLITE_CORRUPT")):
            raise _not_a_journal(path) from None
        raise ConfigError(f"cannot write {path}, or a temporary file: {error}") from None


def _prepare(database: sqlite3.Connection, path: Path) -> None:
    # With an exclusive lock the write-ahead log needs no shared memory, which network drives lack.
    database.execute("PRAGMA locking_mode = EXCLUSIVE")
    application, version, num_tables = (
        database.execute(query).fetchall()[0][0]
        for query in ("PRAGMA application_id", "PRAGMA user_version", "SELECT count(*) FROM sqlite_master")
    )
    if num_tables and application != APPLICATION_ID:
        raise _not_a_journal(path)
    if num_tables and version != FORMAT_VERSION:
        raise UnknownFormat(f"{path} has format {version}, and this release reads {FORMAT_VERSION}; upgrade")
    database.executescript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA temp_store = FILE;"
        "BEGIN EXCLUSIVE; COMMIT;"
    )
    if not num_tables:
        database.executescript(_CREATE)


def _not_a_journal(path: Path) -> UnknownFormat:
    return UnknownFormat(f"{path} is damaged, or is not a batch journal; move it away to start again")
