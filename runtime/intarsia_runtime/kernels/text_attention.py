"""Attention in fp32, for text towers. A text is too short to repay the rounding of `dense_attention`.

Queries lie along the lanes, as there, and keys and values are read where they are. A task is one head of
one run, and a segment is a text.
"""

import math

from intarsia_runtime.kernels.dense_attention import (
    COUNT,
    FIRST_KEY,
    HEAD_SIZES,
    KEYS,
    RUN_COLUMNS,
    START,
    Heads,
)
from intarsia_runtime.kernels.formats import GROUP
from intarsia_runtime.kernels.language import F32, LANES, Code, Floats, Int, Ints, Value, Variable
from intarsia_runtime.kernels.vectors import exp2, zeros

_MASKED = -1e30


def attend_in_texts(
    code: Code,
    first: Value,
    last: Value,
    part: Value,
    *,
    queries: Floats,
    keys: Floats,
    values: Floats,
    stride: Int,
    size: Int,
    runs: Ints,
    is_causal: Int,
) -> None:
    """Head `first` of run `part`. Results replace the queries."""
    run, column = runs + part * RUN_COLUMNS, first * size
    start, count, first_key = run[START], run[COUNT], run[FIRST_KEY]
    most_vectors = 2 if code.target.tile_vectors > 1 else 1
    heads = [Heads(code, size) for _ in range(most_vectors)]
    keys, values = (each + first_key * stride + column for each in (keys, values))
    for top in code.range(0, count, most_vectors * LANES):
        vectors = ((count - top + LANES - 1) // LANES).at_most(most_vectors)
        for index, each in enumerate(heads):
            with code.when(vectors > index):
                for lane in code.range(0, LANES):  # past the end, the last token is repeated
                    each.tokens[lane] = start + (top + index * LANES + lane).at_most(count - 1)
                each.load(queries + column, stride, code.pointer(Floats, code.value(0)))
        position = start + top - first_key
        seen = is_causal.differs(0).choose((position + vectors * LANES).at_most(run[KEYS]), run[KEYS])
        for known in code.specialise(vectors, most_vectors):
            strip = _Strip(heads[:known], stride)
            for key in code.range(0, seen, GROUP):
                length = (seen - key).at_most(GROUP)
                strip.score(keys + key * stride, length)
                with code.when(is_causal.differs(0)):
                    strip.hide_later(key - position, length)
                strip.weigh(values + key * stride, length, strip.soften(length))
            strip.finish()
        for index, each in enumerate(heads):
            with code.when(vectors > index):
                each.store(queries + column, stride)


class _Strip:
    """The queries of `heads`, with a running softmax. The last axis of each array is the query."""

    def __init__(self, heads: list[Heads], stride: Value) -> None:
        code = self.code = heads[0].code
        self.heads, self.size, self.stride = heads, heads[0].size, stride
        self.height, self.width = 8 if code.target.tile_vectors > 1 else 4, len(heads) * LANES
        self.vectors = range(0, self.width, LANES)
        self.scores = code.stack(Floats, GROUP * self.width)
        self.sums = code.stack(Floats, max(HEAD_SIZES) * self.width)
        self.tops = [Variable(zeros(code) + _MASKED) for _ in heads]
        self.masses = [Variable(zeros(code)) for _ in heads]
        for place in code.range(0, self.size * self.width, LANES):
            self.sums[place] = zeros(code)

    def score(self, keys: Floats, length: Value) -> None:
        """As powers of two."""
        code = self.code
        scale = code.value(math.log2(math.e)) / self.size.to(F32).math("sqrt")
        for top in code.range(0, length, self.height):
            rows = [keys + (top + row).at_most(length - 1) * self.stride for row in range(self.height)]
            tile = [[Variable(zeros(code)) for _ in self.heads] for _ in rows]
            for column in code.range(0, self.size):
                queries = [each[column] for each in self.heads]
                for row, sums in zip(rows, tile, strict=True):
                    for query, running in zip(queries, sums, strict=True):
                        running.value = query.math("fma", row[column], running.value)
            for index, sums in enumerate(tile):
                for at, running in zip(self.vectors, sums, strict=True):
                    self.scores[(top + index) * self.width + at] = running.value * scale

    def hide_later(self, lead: Value, length: Value) -> None:
        """`lead` is how far the first key lies after the first query."""
        for key in self.code.range(0, length):
            for at in self.vectors:
                place = self.scores + (key * self.width + at)
                is_later = self.code.constants(F32, [float(at + i) for i in range(LANES)]) < (lead + key).to(
                    F32
                )
                place[0] = is_later.choose(_MASKED, place.vector())

    def soften(self, length: Value) -> list[Value]:
        """Turns scores into odds, and gives the factors by which earlier sums shrink."""
        code, before = self.code, [top.value for top in self.tops]
        for key in code.range(0, length):
            for at, top in zip(self.vectors, self.tops, strict=True):
                top.value = top.value.at_least(self.scores.vector(key * self.width + at))
        decays = [_odds(old - top.value) for old, top in zip(before, self.tops, strict=True)]
        for mass, decay in zip(self.masses, decays, strict=True):
            mass.value *= decay
        for key in code.range(0, length):
            for at, top, mass in zip(self.vectors, self.tops, self.masses, strict=True):
                place = self.scores + (key * self.width + at)
                place[0] = odds = _odds(place.vector() - top.value)
                mass.value += odds
        return decays

    def weigh(self, values: Floats, length: Value, decays: list[Value]) -> None:
        for top in self.code.range(0, self.size, self.height):
            places = [
                [self.sums + ((top + i) * self.width + at) for at in self.vectors] for i in range(self.height)
            ]
            tile = [[Variable(x.vector() * by) for x, by in zip(row, decays, strict=True)] for row in places]
            for key in self.code.range(0, length):
                odds = [self.scores.vector(key * self.width + at) for at in self.vectors]
                row = values + (key * self.stride + top)
                for column, sums in enumerate(tile):
                    for each, running in zip(odds, sums, strict=True):
                        running.value = each.math("fma", row[column], running.value)
            for row_places, sums in zip(places, tile, strict=True):
                for place, running in zip(row_places, sums, strict=True):
                    place[0] = running.value

    def finish(self) -> None:
        for at, heads, mass in zip(self.vectors, self.heads, self.masses, strict=True):
            share = self.code.value(1.0) / mass.value
            for column in self.code.range(0, self.size):
                heads[column] = self.sums.vector(column * self.width + at) * share


def _odds(power: Value) -> Value:
    return exp2(power.at_least(-60.0))  # smaller odds would make slow subnormals
