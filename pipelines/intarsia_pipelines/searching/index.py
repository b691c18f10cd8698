"""The SQLite file that keeps what one model made of the user's files, in whichever folder.

A file's content is known by its hash, so one that is moved or copied is not read by the model again.
Each change is one transaction, so a run may be killed at any time, and several may share the file.
"""

import hashlib
import os
import sqlite3
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from intarsia.errors import ConfigError, UnknownFormat

APPLICATION_ID = int.from_bytes(b"INTS")
FORMAT_VERSION = 1
# After its last file has gone. That may only be a drive that is not mounted, or a move to another folder.
KEPT_SECONDS = 30 * 86400
BUSY_SECONDS = 60

_CREATE = f"""
PRAGMA page_size = 16384;
PRAGMA journal_mode = WAL;
BEGIN;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT_VERSION};
CREATE TABLE maker (fingerprint TEXT NOT NULL);
INSERT INTO maker VALUES ('');
CREATE TABLE contents (id INTEGER PRIMARY KEY AUTOINCREMENT, hash BLOB UNIQUE, error TEXT, left_at INTEGER);
CREATE INDEX failed ON contents (id) WHERE error != '';
CREATE INDEX leaving ON contents (left_at) WHERE left_at IS NOT NULL;
CREATE TABLE files (
    path BLOB PRIMARY KEY, stamp TEXT, content INTEGER REFERENCES contents ON DELETE CASCADE
) WITHOUT ROWID;
CREATE INDEX files_of ON files (content);
CREATE TABLE items (content INTEGER REFERENCES contents ON DELETE CASCADE, page INTEGER, data BLOB);
CREATE INDEX items_of ON items (content, page);
CREATE TABLE verdicts (
    one INTEGER REFERENCES contents ON DELETE CASCADE, other INTEGER, is_same INTEGER,
    PRIMARY KEY (one, other)
) WITHOUT ROWID;
CREATE TRIGGER file_left AFTER DELETE ON files
BEGIN UPDATE contents SET left_at = strftime('%s') WHERE id = old.content; END;
CREATE TRIGGER file_came AFTER INSERT ON files
BEGIN UPDATE contents SET left_at = NULL WHERE id = new.content AND left_at IS NOT NULL; END;
COMMIT;
"""
_OPEN = """
PRAGMA synchronous = NORMAL;
PRAGMA foreign_keys = ON;
PRAGMA temp_store = FILE;
PRAGMA cache_size = -16384;
CREATE TEMP TABLE seen (path BLOB, stamp TEXT);
CREATE TEMP TABLE pending (path BLOB, stamp TEXT);
"""
_IN_FOLDER = "path > ? AND path < ?"


@dataclass(frozen=True)
class Content:
    items: dict[int, bytes] = field(default_factory=dict)  # by page, which is 0 for a single picture
    error: str = ""  # of the file, or of some of its pages


class Index:
    """Its view of one folder. A name is a path from that folder, as bytes, since it need not be UTF-8."""

    def __init__(self, database: sqlite3.Connection, folder: Path) -> None:
        self._database, self._execute = database, database.execute
        self._prefix = os.fsencode(folder.resolve()).rstrip(b"/") + b"/"
        self._bounds = self._prefix, self._prefix[:-1] + b"0"  # the character after "/"
        self._name = f"substr(path, {len(self._prefix) + 1})"
        self._fingerprint = ""

    def adopt(self, fingerprint: str) -> bool:
        """Whether it held what other weights made, which is then gone."""
        self._fingerprint, earlier = fingerprint, self._maker()
        if earlier != fingerprint:
            with self._transaction():
                self._execute(
                    "DELETE FROM contents WHERE (SELECT fingerprint FROM maker) != ?", [fingerprint]
                )
                self._execute("UPDATE maker SET fingerprint = ?", [fingerprint])
        return earlier not in ("", fingerprint)

    def see(self, files: Iterable[tuple[bytes, str]]) -> None:
        """Takes some of the names that the folder has now, each with its stamp."""
        with self._transaction("DEFERRED"):
            rows = ((self._prefix + name, stamp) for name, stamp in files)
            self._database.executemany("INSERT INTO seen VALUES (?, ?)", rows)

    def reconcile(self, retry_failed: bool) -> int:
        """Forgets the files that changed or went, and counts those that are `pending`."""
        if retry_failed:
            failed = f"SELECT content FROM files WHERE {_IN_FOLDER}"
            self._execute(f"DELETE FROM contents WHERE error != '' AND id IN ({failed})", self._bounds)
        with self._transaction("DEFERRED"):
            self._execute("DELETE FROM pending")
            num_pending = self._execute(
                "INSERT INTO pending SELECT * FROM seen WHERE NOT EXISTS "
                "(SELECT 1 FROM files WHERE path = seen.path AND stamp = seen.stamp) ORDER BY path"
            ).rowcount
            [(num_seen,)] = self._execute("SELECT count(*) FROM seen")
            [(num_known,)] = self._execute(f"SELECT count(*) FROM files WHERE {_IN_FOLDER}", self._bounds)
        if num_known > num_seen - num_pending:
            gone = "path IN (SELECT path FROM pending) OR path NOT IN (SELECT path FROM seen)"
            self._execute(f"DELETE FROM files WHERE {_IN_FOLDER} AND ({gone})", self._bounds)
        return num_pending

    def pending(self) -> Iterator[tuple[bytes, str]]:
        """No cursor stays open, so the caller may write meanwhile."""
        query, last = f"SELECT rowid, {self._name}, stamp FROM pending WHERE rowid > ? LIMIT 256", 0
        while rows := self._execute(query, [last]).fetchall():
            last = rows[-1][0]
            yield from (row[1:] for row in rows)

    def link(self, name: bytes, stamp: str, digest: bytes) -> bool:
        """False if no content has that hash yet."""
        query = "REPLACE INTO files SELECT ?, ?, id FROM contents WHERE hash = ?"
        return self._execute(query, (self._prefix + name, stamp, digest)).rowcount > 0

    def add(self, name: bytes, stamp: str, digest: bytes, content: Content) -> None:
        with self._transaction():
            if self._maker() != self._fingerprint:
                raise ConfigError("another search has taken the index over, for other weights of the model")
            if self.link(name, stamp, digest):  # a copy was quicker
                return
            error = content.error.encode(errors="backslashreplace").decode()
            new = self._execute("INSERT INTO contents (hash, error) VALUES (?, ?)", (digest, error)).lastrowid
            rows = ((new, page, data) for page, data in content.items.items())
            self._database.executemany("INSERT INTO items VALUES (?, ?, ?)", rows)
            self.link(name, stamp, digest)

    def purge(self) -> None:
        unused = "left_at < ? AND NOT EXISTS (SELECT 1 FROM files WHERE content = id)"
        self._execute(f"DELETE FROM contents WHERE {unused}", [time.time() - KEPT_SECONDS])

    def failures(self) -> Iterator[tuple[bytes, str]]:
        tables = "contents INDEXED BY failed CROSS JOIN files INDEXED BY files_of ON content = id"
        query = f"SELECT {self._name}, error FROM {tables} WHERE error != '' AND {_IN_FOLDER} ORDER BY path"
        return self._execute(query, self._bounds)

    def items(self) -> Iterator[tuple[bytes, int, bytes]]:
        """Each name with a page and its data, in the order of the names."""
        tables = "files CROSS JOIN items USING (content)"
        query = f"SELECT {self._name}, page, data FROM {tables} WHERE {_IN_FOLDER} ORDER BY path"
        return self._execute(query, self._bounds)

    def contents(self) -> Iterator[tuple[bytes, int, bytes | None]]:
        """Each sound file's name with its content's id, and its data if it is a single picture."""
        tables = "files CROSS JOIN contents ON id = files.content LEFT JOIN items ON items.content = id"
        query = f"SELECT {self._name}, id, data FROM {tables} WHERE error = '' AND {_IN_FOLDER} ORDER BY path"
        return self._execute(query, self._bounds)

    def verdict(self, pair: Sequence[int]) -> bool | None:
        """Whether two contents were found to be one picture."""
        found = self._execute("SELECT is_same FROM verdicts WHERE one = ? AND other = ?", pair).fetchall()
        return bool(found[0][0]) if found else None

    def note_verdict(self, pair: Sequence[int], is_same: bool) -> None:
        self._execute("REPLACE INTO verdicts VALUES (?, ?, ?)", (*pair, is_same))

    def _maker(self) -> str:
        return str(self._execute("SELECT fingerprint FROM maker").fetchall()[0][0])

    @contextmanager
    def _transaction(self, kind: str = "IMMEDIATE") -> Iterator[None]:
        self._execute(f"BEGIN {kind}")
        with self._database:
            yield


def index_path(data_dir: Path, model: str) -> Path:
    readable = "".join(c if c.isalnum() and c.isascii() else "-" for c in Path(model).name)[:60]
    return data_dir / "search" / f"{readable}-{hashlib.sha256(os.fsencode(model)).hexdigest()[:12]}.sqlite"


@contextmanager
def open_index(path: Path, folder: Path) -> Iterator[Index]:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)  # it names the user's files
    try:
        with closing(sqlite3.connect(path, BUSY_SECONDS, isolation_level=None)) as database:
            with FileLock(path.with_name("lock")):  # SQLite would not wait for another run that makes it
                _prepare(database, path)
            yield Index(database, folder)
    except sqlite3.DatabaseError as error:
        if getattr(error, "sqlite_errorname", "").startswith(("SQLITE_NOTADB", "SQLITE_CORRUPT")):
            raise _not_an_index(path) from None
        raise ConfigError(
            f"cannot write the index {path} (--data-dir), or a temporary file: {error}"
        ) from None


def _prepare(database: sqlite3.Connection, path: Path) -> None:
    application, version, num_tables = (
        database.execute(query).fetchall()[0][0]
        for query in ("PRAGMA application_id", "PRAGMA user_version", "SELECT count(*) FROM sqlite_master")
    )
    if not num_tables:
        database.executescript(_CREATE)
    elif application != APPLICATION_ID:
        raise _not_an_index(path)
    elif version != FORMAT_VERSION:
        raise UnknownFormat(f"{path} has format {version}, and this release reads {FORMAT_VERSION}; upgrade")
    database.executescript(_OPEN)


def _not_an_index(path: Path) -> UnknownFormat:
    return UnknownFormat(f"the index {path} is damaged; delete it, and the next search makes it again")
