"""The entries that a prefix is cut into: their names, and their bytes.

An entry is a header (a checksum, and the seconds that a token took to compute), its blocks, and any state.
The checksum covers the name, so bytes under a wrong name count as damaged.
"""

import hashlib
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_128

from intarsia_runtime.models.base import DecoderFamily
from intarsia_runtime.sources import code_digest
from intarsia_worker.runners.base import Runner
from intarsia_worker.runners.pools import Bytes, Pool

FORMAT_VERSION = 1  # part of every name, so another version's entries are misses
ENTRY_TOKENS = 64
HEADER_BYTES = 64
_CHECKSUM_BYTES = 16
_OTHER_CODE = ("intarsia_worker.engine.splice", "intarsia_worker.runners.openvino.export")
_SECONDS = struct.Struct("<d")


@dataclass(frozen=True)
class Entry:
    name: str
    first: int  # of a prompt's blocks
    end: int
    has_state: bool  # the recurrent state after its last token
    num_bytes: int


class Entries:
    """A run of blocks ends at each multiple of ENTRY_TOKENS. A snapshot has the blocks after the last."""

    def __init__(self, family: DecoderFamily, runner: Runner, pool: Pool) -> None:
        code = code_digest([type(family).__module__, type(runner).__module__, *_OTHER_CODE])
        model = (family.checkpoint.fingerprint, family.decoder)
        layout = (runner.block_size, pool.block_bytes, pool.state_bytes)
        identity = (FORMAT_VERSION, code, np.__version__, model, runner.name, runner.precision, layout)
        self._identity = hashlib.sha256(repr((identity, pool.identity)).encode()).hexdigest()[:32]
        self._pool = pool
        self.block_size = runner.block_size
        self.run_blocks = ENTRY_TOKENS // runner.block_size

    def runs(self, keys: Sequence[bytes]) -> list[Entry]:
        """`keys` are a prompt's blocks', each of which stands for all that comes before it too."""
        step = self.run_blocks
        return [self._entry(keys, end - step, end, False) for end in range(step, len(keys) + 1, step)]

    def snapshots(self, keys: Sequence[bytes], ends: Iterable[int]) -> list[Entry]:
        return [self._entry(keys, end - end % self.run_blocks, end, True) for end in ends]

    def tokens_in(self, entry: Entry) -> int:
        return (entry.end - entry.first) * self.block_size

    def _entry(self, keys: Sequence[bytes], first: int, end: int, has_state: bool) -> Entry:
        name = f"{self._identity}-{keys[end - 1].hex()}{'-state' * has_state}"
        size = HEADER_BYTES + (end - first) * self._pool.block_bytes + has_state * self._pool.state_bytes
        return Entry(name, first, end, has_state, size)


def seal(entry: Entry, value: Bytes, token_seconds: float) -> None:
    """Fills in the header."""
    value[:HEADER_BYTES] = 0
    _SECONDS.pack_into(value.data, _CHECKSUM_BYTES, token_seconds)
    value.data[:_CHECKSUM_BYTES] = _checksum(entry, value.data)


def unseal(entry: Entry, value: bytes) -> float | None:
    """The seconds that a token took, or None if it is damaged."""
    if len(value) != entry.num_bytes or value[:_CHECKSUM_BYTES] != _checksum(entry, memoryview(value)):
        return None
    return float(_SECONDS.unpack_from(value, _CHECKSUM_BYTES)[0])


def _checksum(entry: Entry, value: memoryview) -> bytes:
    digest = xxh3_128(entry.name.encode())
    digest.update(value[_CHECKSUM_BYTES:])
    return digest.digest()
