"""The two forms of a KV page, which holds one head of one block of 16 tokens, and the products over each.

Attention multiplies a tile of a few queries with a split of up to `SPLIT` keys at a time. Queries, their
sums and their scores are rows of `ROW`, `ROW` and `SPLIT` floats.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from functools import reduce
from typing import Any, ClassVar

from intarsia_runtime.kernels.formats import GROUP
from intarsia_runtime.kernels.language import (
    F16,
    F32,
    I16,
    I32,
    LANES,
    Bytes,
    Floats,
    Halves,
    Ints,
    Shorts,
    Value,
    Variable,
)
from intarsia_runtime.kernels.vectors import (
    GROUP_VECTORS,
    dot_pairs,
    largest,
    mix,
    nearest,
    quantise,
    quantise_mixed,
    zeros,
)

BLOCK_SIZE = LANES
MAX_HEAD_SIZE = 512
ROW = MAX_HEAD_SIZE + LANES  # a head's values, and room for a few numbers about them
SPLIT = 512

_HALF_MAX = 65504.0
_SHORT_MAX = 32767.0  # SPLIT products of this and 127 fit in 32 bits


class Pages(ABC):
    """One KV head of one sequence. `page` finds the page that holds a position."""

    name: ClassVar[str]  # a value of the `kv_precision` setting

    def __init__(self, width: Value, page: Callable[[Value], Bytes]) -> None:
        self.code, self.width, self.page = width.code, width, page
        self.vectors = range(0, self.code.target.tile_vectors * LANES, LANES)
        self.height = 6  # of a tile: the queries that share each load of a key or value

    @staticmethod
    @abstractmethod
    def page_bytes(width: Any) -> Any: ...

    @abstractmethod
    def store(self, position: Value, key: Floats, value: Floats) -> None: ...

    @abstractmethod
    def prepare_query(self, query: Floats, scale: Value, out: Floats) -> None: ...

    @abstractmethod
    def score(self, queries: Floats, height: int, begin: Value, keys: Value, scores: Floats) -> None:
        """Scores past `keys` are left as anything."""

    def prepare_odds(self, odds: Floats, begin: Value, keys: Value) -> Value:
        """Ready one query's row for `weigh`, and return what its sums must then be multiplied by."""
        return self.code.value(1.0)

    @abstractmethod
    def weigh(self, odds: Floats, height: int, begin: Value, keys: Value, sums: Floats) -> None: ...

    @staticmethod
    @abstractmethod
    def write_result(vectors: Sequence[Value], record: Bytes, /) -> None: ...

    def _key_tiles(self, begin: Value, keys: Value) -> Iterator[tuple[Value, list[Bytes], list[Bytes]]]:
        """The first key, its tile's pages and the next tile's. Past the end, the last page comes again."""
        for key in self.code.range(0, keys, self.vectors.stop):
            pages, upcoming = (
                [self.page(begin + (start + at).at_most(keys - 1)) for at in self.vectors]
                for start in (key, key + self.vectors.stop)
            )
            yield key, pages, upcoming

    def _tile(self, height: int, element: Any) -> list[list[Variable]]:
        return [[Variable(zeros(self.code).bits_as(element)) for _ in self.vectors] for _ in range(height)]


class HalfPages(Pages):
    """Keys as [width, 16] and then values as [16, width], in fp16. Products are in fp32."""

    name = "f16"

    @staticmethod
    def page_bytes(width: Any) -> Any:
        return width * (2 * BLOCK_SIZE * 2)

    def store(self, position: Value, key: Floats, value: Floats) -> None:
        page, slot = self.page(position).cast(Halves), position % BLOCK_SIZE
        for at in self.code.range(0, self.width, LANES):
            keys, values = (
                row.vector(at).at_least(-_HALF_MAX).at_most(_HALF_MAX).to(F16) for row in (key, value)
            )
            page[(BLOCK_SIZE + slot) * self.width + at] = values
            for lane in range(LANES):
                page[(at + lane) * BLOCK_SIZE + slot] = keys.lane(lane)

    def prepare_query(self, query: Floats, scale: Value, out: Floats) -> None:
        for at in self.code.range(0, self.width, LANES):
            out[at] = query.vector(at) * scale

    def score(self, queries: Floats, height: int, begin: Value, keys: Value, scores: Floats) -> None:
        for key, pages, upcoming in self._key_tiles(begin, keys):
            tile = self._tile(height, F32)
            for depth in self.code.range(0, self.width, 2):
                for page, next_page in zip(pages, upcoming, strict=True):
                    (page.cast(Halves) + (self.width + depth) * BLOCK_SIZE).prefetch()  # the values
                    (next_page.cast(Halves) + depth * BLOCK_SIZE).prefetch()
                for at in (depth, depth + 1):
                    halves = [page.cast(Halves).vector(at * BLOCK_SIZE) for page in pages]
                    self._add_products(tile, queries + at, ROW, halves)
            _store_tile(tile, scores + key, SPLIT)

    def weigh(self, odds: Floats, height: int, begin: Value, keys: Value, sums: Floats) -> None:
        for start in self.code.range(0, self.width, self.vectors.stop):
            tile = self._tile(height, F32)
            for key in self.code.range(0, keys, BLOCK_SIZE):
                values = self.page(begin + key).cast(Halves) + self.width * BLOCK_SIZE + start
                for slot in self.code.range(0, (keys - key).at_most(BLOCK_SIZE)):
                    halves = [values.vector(slot * self.width + at) for at in self.vectors]
                    self._add_products(tile, odds + key + slot, SPLIT, halves)
            _store_tile(tile, sums + start, ROW)

    write_result = staticmethod(quantise)

    @staticmethod
    def _add_products(tile: list[list[Variable]], factors: Floats, stride: int, halves: list[Value]) -> None:
        vectors = [vector.to(F32) for vector in halves]
        for index, row in enumerate(tile):
            for vector, sums in zip(vectors, row, strict=True):
                sums.value = vector.math("fma", factors[index * stride], sums.value)


class BytePages(Pages):
    """Keys as [width / 2, 16, 2] and values as [8, width, 2] in int8, then a float scale for each of both.

    They are mixed as activations are. Queries and odds are rounded to 16 bits, and products are in integers.
    """

    name = "u8"

    def __init__(self, width: Value, page: Callable[[Value], Bytes]) -> None:
        super().__init__(width, page)
        self.height = self.code.target.tile_rows

    @staticmethod
    def page_bytes(width: Any) -> Any:
        return (width + 4) * (2 * BLOCK_SIZE)

    def _scales(self, page: Bytes) -> Floats:
        return (page + self.width * (2 * BLOCK_SIZE)).cast(Floats)

    def _mix(self, row: Floats, most: float) -> tuple[Floats, Value, Value]:
        """A mixed copy of the row, the factor that takes its largest value to `most`, and the inverse."""
        mixed, peak = self.code.stack(Floats, MAX_HEAD_SIZE), Variable(zeros(self.code))
        for start in self.code.range(0, self.width, GROUP):
            vectors = mix([row.vector(start + at) for at in GROUP_VECTORS])
            for at, vector in zip(GROUP_VECTORS, vectors, strict=True):
                mixed[start + at] = vector
            sizes = reduce(Value.at_least, [vector.math("fabs") for vector in vectors])
            peak.value = (sizes <= peak.value).choose(peak.value, sizes + peak.value * 0.0)  # keeps a NaN
        top = largest(peak.value).at_least(1e-30)
        return mixed, self.code.value(most) / top, top * (1 / most)

    def store(self, position: Value, key: Floats, value: Floats) -> None:
        page, slot = self.page(position), position % BLOCK_SIZE
        keys, key_factor, self._scales(page)[slot] = self._mix(key, 127.0)
        values, value_factor, self._scales(page)[BLOCK_SIZE + slot] = self._mix(value, 127.0)
        pairs = page + (BLOCK_SIZE + slot // 2 * 2) * self.width + slot % 2
        for at in self.code.range(0, self.width, LANES):
            key_levels = nearest(keys.vector(at), key_factor)
            value_levels = nearest(values.vector(at), value_factor)
            for lane in range(LANES):
                page[(at + lane // 2 * 2) * BLOCK_SIZE + slot * 2 + lane % 2] = key_levels.lane(lane)
                pairs[(at + lane) * 2] = value_levels.lane(lane)

    def prepare_query(self, query: Floats, scale: Value, out: Floats) -> None:
        mixed, factor, unit = self._mix(query, _SHORT_MAX)
        for at in self.code.range(0, self.width, LANES):
            out.cast(Shorts)[at] = nearest(mixed.vector(at), factor)
        out[MAX_HEAD_SIZE] = unit * scale * (1 / GROUP)  # mixing lengthens each side by the root of GROUP

    def score(self, queries: Floats, height: int, begin: Value, keys: Value, scores: Floats) -> None:
        for key, pages, upcoming in self._key_tiles(begin, keys):
            tile = self._tile(height, I32)
            for page in upcoming:
                self._scales(page).prefetch()
                (self._scales(page) + BLOCK_SIZE).prefetch()
            for depth in self.code.range(0, self.width, 4):
                for page, next_page in zip(pages, upcoming, strict=True):
                    (page + (self.width + depth) * BLOCK_SIZE).prefetch()  # the values
                    (next_page + depth * BLOCK_SIZE).prefetch()
                for place in (depth, depth + 2):
                    pairs = [page + place * BLOCK_SIZE for page in pages]
                    self._add_products(tile, queries.cast(Shorts) + place, ROW, pairs)
            for index, row in enumerate(tile):
                for at, page, sums in zip(self.vectors, pages, row, strict=True):
                    scales = self._scales(page).vector() * queries[index * ROW + MAX_HEAD_SIZE]
                    scores[index * SPLIT + key + at] = sums.value.to(F32) * scales

    def prepare_odds(self, odds: Floats, begin: Value, keys: Value) -> Value:
        """Takes in the values' scales, and rounds the row in place."""
        peak = Variable(zeros(self.code))
        for at in self.code.range(0, keys, LANES):
            # A slot that the query cannot see may have any scale, even NaN.
            scaled = odds.vector(at) * self._scales(self.page(begin + at)).vector(BLOCK_SIZE)
            odds[at] = scaled = (odds.vector(at) > 0.0).choose(scaled, 0.0)
            peak.value = peak.value.at_least(scaled)
        top = largest(peak.value).at_least(1e-30)
        factor = self.code.value(_SHORT_MAX) / top
        for at in self.code.range(0, keys, LANES):
            odds.cast(Shorts)[at] = nearest(odds.vector(at), factor)
        return top * (1 / _SHORT_MAX)

    def weigh(self, odds: Floats, height: int, begin: Value, keys: Value, sums: Floats) -> None:
        for start in self.code.range(0, self.width, self.vectors.stop):
            tile = self._tile(height, I32)
            for key in self.code.range(0, keys, BLOCK_SIZE):
                values = self.page(begin + key) + self.width * BLOCK_SIZE + start * 2
                for slot in self.code.range(0, BLOCK_SIZE, 2):
                    pairs = [values + slot * self.width + at * 2 for at in self.vectors]
                    self._add_products(tile, odds.cast(Shorts) + key + slot, SPLIT, pairs)
            _store_tile(tile, sums + start, ROW)

    write_result = staticmethod(quantise_mixed)  # the values were mixed already

    @staticmethod
    def _add_products(tile: list[list[Variable]], factors: Shorts, stride: int, pairs: list[Bytes]) -> None:
        vectors = [pair.vector(0, 2 * LANES).to(I16) for pair in pairs]
        for index, row in enumerate(tile):
            pair = (factors.cast(Ints) + index * stride).vector(lanes=1).pick([0] * LANES)
            for vector, sums in zip(vectors, row, strict=True):
                sums.value = dot_pairs(sums.value, vector, pair.bits_as(I16, 2 * LANES))


def _store_tile(tile: list[list[Variable]], out: Floats, stride: int) -> None:
    for index, row in enumerate(tile):
        for column, sums in enumerate(row):
            out[index * stride + column * LANES] = sums.value
