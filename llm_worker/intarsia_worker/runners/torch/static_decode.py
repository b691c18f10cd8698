"""Small steps through buffers of fixed shape and address, so that a device can replay them as graphs."""

import bisect
import logging
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from intarsia.errors import describe
from intarsia_runtime.devices import DeviceProfile
from intarsia_worker.runners.base import NO_SLOT, StepBatch
from intarsia_worker.runners.torch.delta_rule import EXTRA_SLOTS, StatePlan, slot_indexes
from intarsia_worker.runners.torch.model import PagedModel, rotation_of
from intarsia_worker.runners.torch.paging import BLOCK_SIZE, Paging, block_table, stage, token_places, upload
from intarsia_worker.runners.torch.portable_attention import PortableAttention

log = logging.getLogger(__name__)

MOST_ROWS = 256
_SHORTEST_CONTEXT = 256
# Each row of a chunk reads its context again. Past this many keys, that outweighs the launches saved.
MOST_REREAD_KEYS = 2**17


def row_buckets(most_rows: int) -> list[int]:
    most_rows = min(most_rows, MOST_ROWS)
    return [rows for rows in (1, 2, 4, 8, 16, *range(32, MOST_ROWS, 32)) if rows < most_rows] + [most_rows]


class StaticDecode:
    """Each token is a row with its own block table, so drafted tokens take this path too.

    Rows past the step's last write to `spare_block`, which no sequence owns. Where the profile has
    no graphs, the same function runs eagerly. With recurrent state, each row is a sequence of its own.
    """

    def __init__(
        self,
        model: PagedModel,
        profile: DeviceProfile,
        most_rows: int,
        longest_context: int,
        spare_block: int,
    ) -> None:
        self._model, self._profile, self._spare_block = model, profile, spare_block
        self._buckets = row_buckets(most_rows)
        self._replays: dict[tuple[int, int], Callable[[], object]] = {}
        self._graph_pool = profile.torch_api.graph_pool_handle() if profile.has_graphs else None
        spec, rows, device = model.decoder.spec, self._buckets[-1], model.device
        width = -(-longest_context // BLOCK_SIZE)
        self._longest_context = width * BLOCK_SIZE
        self._tokens = torch.zeros(3, rows, dtype=torch.int32, device=device)  # ids, slots, past lengths
        self._tokens[1] = spare_block * BLOCK_SIZE
        self._table = torch.full((rows, width), spare_block, dtype=torch.int32, device=device)
        self._starts = torch.arange(rows + 1, dtype=torch.int32, device=device)
        self._state_slots = torch.zeros(2, rows, dtype=torch.int64, device=device)  # sources, saves
        self._rotation = torch.zeros(rows, spec.rotary_size // 2 + 1, device=device)
        self._logits = model.embedding.new_empty(rows, spec.num_outputs)
        if profile.has_graphs:
            for bucket in reversed(self._buckets):  # the largest first: the others then reuse its memory
                self._replay(bucket, self._context_bucket(1))

    @property
    def has_graphs(self) -> bool:
        return self._graph_pool is not None

    def accepts(self, batch: StepBatch) -> bool:
        chunks = np.diff(batch.token_starts)
        return (
            len(batch.token_ids) <= self._buckets[-1]
            and int(((chunks - 1) * (batch.past_lens + chunks)).sum()) <= MOST_REREAD_KEYS
            and not len(batch.splice_rows)
            and not (self._model.state_spans and chunks.max() > 1)
            and int(np.diff(batch.block_starts).max()) * BLOCK_SIZE <= self._longest_context
        )

    def logits(self, batch: StepBatch) -> Tensor:
        count, device = len(batch.token_ids), self._model.device
        rows = self._buckets[bisect.bisect_left(self._buckets, count)]
        sequences, indexes, slots = token_places(batch)
        tokens = np.zeros(self._tokens.shape, np.int32)
        tokens[1] = self._spare_block * BLOCK_SIZE
        tokens[:, :count] = batch.token_ids, slots, indexes
        owned = block_table(batch)[sequences]
        table = np.full((rows, owned.shape[1]), self._spare_block, np.int32)
        table[:count] = owned
        self._tokens.copy_(stage(tokens, device), non_blocking=True)
        self._table[:rows, : table.shape[1]] = upload(table, device)
        self._rotation[:count].copy_(stage(rotation_of(batch), device), non_blocking=True)
        replay = self._replay(rows, self._context_bucket(int(indexes.max()) + 1))
        if self._model.state_spans:
            assert batch.states
            moves = np.full(self._state_slots.shape, NO_SLOT, np.int32)
            moves[:, :count] = batch.states.sources, batch.states.saves
            self._state_slots.copy_(stage(slot_indexes(moves, self._model.states), device), non_blocking=True)
        replay()
        if len(batch.logit_rows) == count:
            return self._logits[:count]
        return self._logits.index_select(0, upload(batch.logit_rows, device))

    def _context_bucket(self, context: int) -> int:
        if self._model.attention is not PortableAttention:  # the kernel reads each length on the device
            return self._longest_context
        return min(max(_SHORTEST_CONTEXT, 1 << (context - 1).bit_length()), self._longest_context)

    def _replay(self, rows: int, context: int) -> Callable[[], object]:
        if (rows, context) not in self._replays:
            self._replays[rows, context] = self._capture(lambda: self._forward(rows, context))
        return self._replays[rows, context]

    def _forward(self, rows: int, context: int) -> None:
        ids, slots, past_lens = self._tokens[:, :rows]
        paging = Paging(
            slots, self._table[:rows], past_lens, self._starts[: rows + 1], [1] * rows, [context] * rows
        )
        model = self._model
        plan = (
            StatePlan(self._starts[:rows].long(), *self._state_slots[:, :rows]) if model.state_spans else None
        )
        hidden = model.hidden_states(model.decoder.embed(ids), self._rotation[:rows], paging, plan, ids)
        self._logits[:rows] = model.decoder.logits(hidden)

    def _capture(self, forward: Callable[[], None]) -> Callable[[], object]:
        if self._graph_pool is None:
            return forward
        api = self._profile.torch_api
        self._state_slots.fill_(len(self._model.states) - EXTRA_SLOTS)  # no state may take a token twice
        forward()  # compiles kernels, which a capture may not; writing the same slots twice is harmless
        try:
            graph = self._profile.new_graph()
            with api.graph(graph, pool=self._graph_pool):
                forward()
        except RuntimeError as error:
            log.warning(
                "%s cannot capture graphs, so decoding is eager: %s", self._profile.name, describe(error)
            )
            self._graph_pool = None
            return forward
        replay: Callable[[], object] = graph.replay
        return replay
