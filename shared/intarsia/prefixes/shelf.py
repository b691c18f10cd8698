"""What a place for prefixes must do. It keeps named bytes, and knows nothing of what they mean."""

from collections.abc import Sequence
from typing import Protocol

LEAST_TOKENS = 512  # a shorter prefix is neither saved nor looked for
# Of two entries of one prefix the later counts as this much older, so a prefix is dropped from its end.
STAMP_STEP_SECONDS = 1e-3


class Shelf(Protocol):
    """Each entry has a stamp: the Unix time at which the latest request that holds its tokens was accepted.

    Expiry, eviction and deletions all go by it. Any method may raise OSError.
    """

    name: str
    max_bytes: int
    deleted_at: float  # as its `Sweeper` last heard. An entry with an earlier stamp must not be written

    async def present(self, names: Sequence[str]) -> set[str]: ...

    async def read(self, name: str) -> bytes | None: ...

    async def renew(self, stamps: dict[str, float]) -> set[str]:
        """Raises the stamps of those that are present, and returns their names."""

    async def make_room(self, num_bytes: int, stamp: float) -> int:
        """Drops entries that are older than `stamp`. Returns how many of the bytes now fit."""

    async def write(self, name: str, value: memoryview, stamp: float) -> bool:
        """Whether it was kept."""

    async def discard(self, name: str) -> None: ...

    async def sweep(self, before: float) -> None:
        """Drops every entry with an earlier stamp."""
