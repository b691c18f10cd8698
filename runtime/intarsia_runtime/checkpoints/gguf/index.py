"""Where each of a checkpoint's tensors lies in GGUF files, and what undoes the converter's changes to it."""

from typing import Literal, NamedTuple


class Stored(NamedTuple):
    path: str
    offset: int
    size: int  # in bytes
    kind: str  # such as Q4_K
    shape: tuple[int, ...]  # as NumPy orders it

    def split(self, *lengths: int) -> list["Stored"]:
        """Along its first axis."""
        stride, pieces, start = self.size // self.shape[0], [], 0
        for length in lengths:
            place = {"offset": self.offset + start * stride, "size": length * stride}
            pieces.append(self._replace(**place, shape=(length, *self.shape[1:])))  # type: ignore[arg-type]
            start += length
        return pieces


class Swap(NamedTuple):
    """From `start` on, `axis` is read as [any number, first, second, size], and the middle two swap."""

    axis: int
    start: int
    first: int
    second: int
    size: int


class Entry(NamedTuple):
    pieces: list[Stored]
    axis: int = 0  # along which the pieces are joined
    swap: Swap | None = None
    undo: Literal["", "plus one", "minus exp"] = ""
