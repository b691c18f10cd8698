"""Which tile goes through the tower next. No tensors, no Redis and no clock."""

from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

Tile = TypeVar("Tile", bound=Hashable)

LIVE_TURNS = 7  # tiles of live calls for each one of a waiting batch call
SHORT_TURNS = 3  # tiles of shorter calls for each one of the oldest call


class TileQueue(Generic[Tile]):
    """Live calls before batch calls and short before long, though those passed over keep a share.

    A call's tiles leave in the order they came. A tile that several calls want leaves once.
    """

    def __init__(self) -> None:
        # Live, then batch. Dictionaries stand in for ordered sets.
        self._lanes: tuple[dict[Hashable, dict[Tile, None]], ...] = ({}, {})
        self._wanted_by: dict[Tile, set[tuple[bool, Hashable]]] = {}
        self._background_passed_over = 0
        self._oldest_passed_over = [0, 0]

    def __len__(self) -> int:
        return len(self._wanted_by)

    def __contains__(self, tile: Tile) -> bool:
        return tile in self._wanted_by

    def add(self, tile: Tile, call: Hashable, is_background: bool) -> None:
        self._lanes[is_background].setdefault(call, {})[tile] = None
        self._wanted_by.setdefault(tile, set()).add((is_background, call))

    def withdraw(self, call: Hashable, is_background: bool) -> None:
        for tile in self._lanes[is_background].pop(call, ()):
            self._wanted_by[tile].remove((is_background, call))
            if not self._wanted_by[tile]:
                del self._wanted_by[tile]

    def take(self, limit: int, kind: Callable[[Tile], object]) -> list[Tile]:
        """The next tiles, as many as are of one kind, up to `limit`."""
        taken: list[Tile] = []
        while self._wanted_by and len(taken) < limit:
            live, batch = self._lanes
            is_background = bool(batch) and (not live or self._background_passed_over >= LIVE_TURNS)
            lane = self._lanes[is_background]
            tiles = oldest = next(iter(lane.values()))
            if self._oldest_passed_over[is_background] < SHORT_TURNS:
                tiles = min(lane.values(), key=len)
            tile = next(iter(tiles))
            if taken and kind(tile) != kind(taken[0]):
                break
            self._background_passed_over = (
                self._background_passed_over + 1 if batch and not is_background else 0
            )
            self._oldest_passed_over[is_background] = (
                0 if tiles is oldest else self._oldest_passed_over[is_background] + 1
            )
            self._remove(tile)
            taken.append(tile)
        return taken

    def _remove(self, tile: Tile) -> None:
        for is_background, call in self._wanted_by.pop(tile):
            lane = self._lanes[is_background]
            del lane[call][tile]
            if not lane[call]:
                del lane[call]
