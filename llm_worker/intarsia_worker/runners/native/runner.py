"""The decoder on Intarsia's own CPU kernels: one native call for each step."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from intarsia.errors import ConfigError
from intarsia.settings import Settings
from intarsia.tensors import FloatArray, IntArray
from intarsia_runtime.backends import Hopeless
from intarsia_runtime.checkpoints.decoder_weights import LAYER_TABLE
from intarsia_runtime.cpu import allowed_cores
from intarsia_runtime.kernels.attention import PAGED, TASK_QUERIES, partial_floats
from intarsia_runtime.kernels.formats import padded
from intarsia_runtime.kernels.library import load_library
from intarsia_runtime.kernels.memory import Scratch, allocate
from intarsia_runtime.kernels.pages import BLOCK_SIZE, MAX_HEAD_SIZE, SPLIT
from intarsia_runtime.kernels.program import Team
from intarsia_runtime.kernels.targets import Target, best_target
from intarsia_runtime.models.base import DecoderFamily
from intarsia_runtime.models.draft_layers import DraftLayers
from intarsia_runtime.models.layers import state_floats
from intarsia_worker.runners.base import MAX_DRAFTING_SEQUENCES, NO_SLOT, Runner, StepBatch
from intarsia_worker.runners.native.draft_layers import NativeDraftLayers
from intarsia_worker.runners.native.packing import embed, load_weights
from intarsia_worker.runners.native.precision import STORED, choose_kv_precision, choose_precision
from intarsia_worker.runners.native.self_check import self_check
from intarsia_worker.runners.native.step import Step, page_sizes, refuse_other_shapes
from intarsia_worker.runners.pools import HostPool
from intarsia_worker.runners.sizing import size_pool

_LEAST_STRIP_TOKENS = 16
_TASKS_PER_THREAD = 4  # with fewer strips and KV heads than give this, each split of keys gets a task
_MOST_PARTIALS = 4096  # tokens times splits, which bounds the memory for their results
_PAGE_BYTES = 4096
_SPARED_ROWS = 128  # so many repay a second program, in which the last MLP leaves them out

Values = dict[str, int | NDArray[Any]]


class NativeRunner(Runner):
    name = "native"
    device = "cpu"
    block_size = BLOCK_SIZE

    def __init__(self, family: DecoderFamily, settings: Settings, target: Target | None = None) -> None:
        spec = self._spec = family.decoder
        if (head_size := max(kind.head_size for kind in spec.attentions)) > MAX_HEAD_SIZE:
            raise ConfigError(f"the model's heads have {head_size} values, and the limit is {MAX_HEAD_SIZE}")
        refuse_other_shapes(spec)
        self._rotated = {kind.first_angle: kind for kind in spec.attentions}
        self._narrowest = min(spec.attentions, key=lambda kind: kind.num_kv_heads)
        self._partial_size = max(
            kind.num_heads * partial_floats(padded(kind.head_size)) for kind in spec.attentions
        )
        self.precision = choose_precision(spec, settings.precision, family.decoder_roundings())
        target = target or best_target()
        library = load_library(settings.cache_dir, target, self.precision == STORED)
        self.artifact, weights = load_weights(family, self.precision, settings.cache_dir, target)
        self._weights = weights
        draft = self._draft = NativeDraftLayers.of(family, settings, weights)
        self.kv_type = choose_kv_precision(spec, self.precision, settings.kv_precision)
        paged = PAGED[self.kv_type]
        # An odd number of memory pages to a block spreads a layer's keys over all of the cache's sets.
        block_bytes = sum(page_sizes(draft.whole if draft else spec, paged).values()) | _PAGE_BYTES
        mapped = sum(
            array.nbytes for name, array in weights.items() if name not in ("embedding", LAYER_TABLE)
        )
        self.num_blocks, self.num_states = size_pool(settings, spec, block_bytes, BLOCK_SIZE, None, mapped)
        slot_floats = state_floats(spec.layers)
        if draft:
            self.draft_spec, slot_floats = draft.spec, slot_floats + draft.state_floats
            self.spare_blocks = range(self.num_blocks, self.num_blocks + MAX_DRAFTING_SEQUENCES)
        try:
            pool = allocate((self.num_blocks + len(self.spare_blocks), block_bytes), np.int8)
            states = allocate((self.num_states, slot_floats), np.float32)
        except OSError:
            raise Hopeless("the KV pool is larger than this machine's memory; lower --kv-cache-mb") from None
        self.pool = HostPool((library.name, self.artifact.name, self.kv_type), [pool], states)
        # Last layers that keep no state matter only to the tokens whose logits are wanted.
        count = 1 + max(index for index, layer in enumerate(spec.layers) if layer.mixer.state)
        step, tail = (
            partial(Step, library, spec, weights, pool, paged, states, {}),
            range(count, len(spec.layers)),
        )
        self._step, self._tail = step(range(count)), step(tail) if tail else None
        self._memory, self._cache_dir = (library, pool, paged, states), settings.cache_dir
        if draft:
            draft.attach(*self._memory)
        self._scratch = Scratch()
        self._threads = settings.threads or allowed_cores()
        self._team = Team(library, self._threads)
        self._step_of = step
        self_check(self, spec, self.artifact, library.name, self.kv_type)

    def logits(self, batch: StepBatch) -> FloatArray:
        spec, picks = self._spec, np.ascontiguousarray(batch.logit_rows, np.int32)
        logits = self._scratch.take("logits", len(picks), padded(spec.num_outputs))
        values: Values = {"num_logits": len(picks), "logit_rows": picks, "logits": logits}
        rows = self._rotations(batch) | self._address(batch)  # arrays with a row for each token
        values |= self._embed(batch, rows) | {"block_ids": np.ascontiguousarray(batch.block_ids, np.int32)}
        if self.num_states:
            values |= self._address_states(batch)
        embedded = rows["hidden"].copy() if self._draft and self._draft.spec.keeps_keys else None
        step, tail = self._step, self._tail
        is_long = len(batch.token_ids) - len(picks) >= _SPARED_ROWS
        if is_long and not (tail or self._draft) and spec.deepstack_layers < len(spec.layers):
            step, tail = self._cut_before_last_mlp
        self._run(step, rows, values)
        if self._draft and embedded is not None:
            self._draft.follow(self._run, rows | {"embedded": embedded}, values)
        self._hidden = rows["hidden"]
        if tail and len(picks):
            rows = {name: array[picks] for name, array in rows.items()}
            self._run(tail, rows, values | {"logit_rows": np.arange(len(picks), dtype=np.int32)})
            self._hidden[picks] = rows["hidden"]
        return self._capped(logits)

    @cached_property
    def _cut_before_last_mlp(self) -> tuple[Step, Step]:
        layers = range(len(self._spec.layers))
        return self._step_of(layers, slice(1)), self._step_of(layers[-1:], slice(1, None))

    def stages(self, batch: StepBatch, inputs: Sequence[FloatArray]) -> list[FloatArray]:
        size, count = self._spec.hidden_size, len(self._spec.layers)
        picks = np.ascontiguousarray(batch.logit_rows, np.int32)
        logits = self._scratch.take("logits", len(picks), padded(self._spec.num_outputs))
        rows = self._rotations(batch) | self._address(batch)
        values = self._embed(batch, rows) | (self._address_states(batch) if self.num_states else {})
        values |= {"logit_rows": picks, "logits": logits, "block_ids": batch.block_ids.astype(np.int32)}
        results = []
        for index, given in enumerate(inputs):
            results.append(rows["hidden"][:, :size].copy())
            rows["hidden"][:, :size], rows["hidden"][:, size:] = given, 0
            step = self._step_of(range(index, min(index + 1, count)))
            self._run(step, rows, values | {"num_logits": len(picks) * (index == count)})
        return [*results, self._capped(logits).copy()]

    def _capped(self, logits: FloatArray) -> FloatArray:
        if cap := self._spec.logit_cap:
            np.tanh(np.multiply(logits, 1 / cap, out=logits), out=logits)
            logits *= cap
        return logits[:, : self._spec.num_outputs]

    def add_draft_layers(self, layers: DraftLayers) -> None:
        assert not layers.spec.keeps_keys, "the pool has no room for them"
        draft = NativeDraftLayers(layers, self._spec, self._weights, self._cache_dir)
        draft.attach(*self._memory)
        self._draft, self.draft_spec = draft, draft.spec

    def outputs_at(self, rows: Sequence[int]) -> FloatArray:
        assert self._draft
        return self._draft.outputs_of(self._hidden.take(np.array(rows, np.intp), 0))

    def guess(
        self, batch: StepBatch, earlier: FloatArray, reach: int | None
    ) -> tuple[FloatArray, FloatArray]:
        assert self._draft
        rows = self._rotations(batch) | self._address(batch)
        values = self._embed(batch, rows) | {"block_ids": np.ascontiguousarray(batch.block_ids, np.int32)}
        return self._draft.guess(self._run, rows, values, earlier, reach)

    def _run(
        self, step: Step, rows: dict[str, NDArray[Any]], values: Values, scratch: Scratch | None = None
    ) -> None:
        tokens = len(rows["hidden"])
        values = {
            **values,
            **rows,
            "tokens": tokens,
            **self._cut_attention(rows["tables"], rows["positions"]),
        }
        values |= {name: count(tokens) for name, count in step.counts.items()}
        for name, (length, dtype) in step.buffers.items():
            values[name] = (scratch or self._scratch).take(name, tokens, length, dtype)
        self._team.run(step.program, values)

    def _rotations(self, batch: StepBatch) -> dict[str, NDArray[Any]]:
        rows = {"query_scales": np.ascontiguousarray(batch.query_scales, np.float32)}
        for first, attention in self._rotated.items():
            for name, function in ((f"cosines.{first}", np.cos), (f"sines.{first}", np.sin)):
                rows[name] = table = self._scratch.take(
                    name, len(batch.token_ids), padded(attention.head_size) // 2
                )
                function(batch.rope_angles[:, attention.angles], out=table[:, : attention.head_size // 2])
        return rows

    def _embed(self, batch: StepBatch, rows: dict[str, NDArray[Any]]) -> Values:
        """Adds to `rows`, and returns what describes the images."""
        size, spliced = self._spec.hidden_size, len(batch.splice_rows)
        hidden = self._scratch.take("hidden", len(batch.token_ids), padded(size))
        hidden[:, :size] = embed(self._weights, batch.token_ids.clip(0, self._spec.vocab_size - 1))[:, :size]
        hidden[:, size:] = 0  # an earlier step may have left NaN
        if self._spec.embedding_scale != 1:
            hidden *= self._spec.embedding_scale
        if spliced:
            hidden[batch.splice_rows, :size] = batch.splice_values[:, :size]
        rows["hidden"] = hidden
        if own := self._spec.own_input:
            rows["embedded"] = hidden.copy()
            rows["table_ids"] = batch.table_ids(own.image_token_id).clip(0, self._spec.vocab_size - 1)
        values: Values = {
            "spliced": spliced,
            "splice_rows": np.ascontiguousarray(batch.splice_rows, np.int32),
        }
        for layer in range(self._spec.deepstack_layers):
            name = f"deepstack.{layer}"
            values[name] = features = self._scratch.take(name, spliced, padded(size))
            features[:, :size] = batch.splice_values[:, (layer + 1) * size : (layer + 2) * size]
        return values

    def _address(self, batch: StepBatch) -> dict[str, NDArray[Any]]:
        """Where each token lies in the pool. The kernels check no bounds, so this does."""
        starts, tokens = batch.token_starts, len(batch.token_ids)
        sequences = np.repeat(np.arange(len(starts) - 1), starts[1:] - starts[:-1])
        in_chunk = np.arange(tokens) - starts[sequences]
        positions = (batch.past_lens[sequences] + in_chunk).astype(np.int32)
        tables = batch.block_starts[sequences].astype(np.int32)
        block_ids = np.ascontiguousarray(batch.block_ids, np.int32)
        if (tables + positions // BLOCK_SIZE >= batch.block_starts[sequences + 1]).any():
            raise ValueError("a sequence has fewer blocks than its tokens need")
        if (block_ids.view(np.uint32) >= max(self.num_blocks, self.spare_blocks.stop)).any():
            raise ValueError(f"a block id lies outside the pool of {self.num_blocks}")
        addresses = {"positions": positions, "tables": tables, "ends": positions + 1}
        if any(kind.sees_whole_images for kind in self._spec.attentions):
            addresses["image_ends"] = batch.visible_ends(positions)
        return addresses

    def _address_states(self, batch: StepBatch) -> Values:
        moves, starts = batch.states, batch.token_starts
        if not moves or (len(moves.sources), len(moves.saves)) != (len(starts) - 1, starts[-1]):
            raise ValueError("each sequence needs a source for its state, and each token an entry in `saves`")
        slots = np.concatenate((moves.sources, moves.saves))
        if slots.min() < NO_SLOT or slots.max() >= self.num_states:
            raise ValueError(f"a state slot lies outside the pool of {self.num_states}")
        arrays = {"sources": moves.sources, "saves": moves.saves, "token_starts": starts}
        return {"sequences": len(starts) - 1} | {
            name: np.ascontiguousarray(array, np.int32) for name, array in arrays.items()
        }

    def _cut_attention(self, tables: IntArray, positions: IntArray) -> Values:
        """The step's tasks of attention. No choice here changes a result."""
        attention, tokens, last_position = self._narrowest, len(tables), int(positions.max(initial=0))
        in_chunk = np.arange(tokens) - tables.searchsorted(tables)  # each sequence has a later table
        strip_tokens = max(_LEAST_STRIP_TOKENS, TASK_QUERIES * attention.num_kv_heads // attention.num_heads)
        strip_starts = np.append(np.flatnonzero(in_chunk % strip_tokens == 0), tokens).astype(np.int32)
        strips, splits = len(strip_starts) - 1, last_position // SPLIT + 1
        has_enough_tasks = strips * attention.num_kv_heads >= _TASKS_PER_THREAD * self._threads
        if has_enough_tasks or tokens * splits > _MOST_PARTIALS:
            splits = 1
        split_tokens = tokens if splits > 1 else 0
        return {
            "strip_starts": strip_starts,
            "num_strips": strips,
            "splits": splits,
            "num_strip_splits": strips * splits,
            "split_tokens": split_tokens,
            "partials": self._scratch.take("partials", split_tokens * splits, self._partial_size),
        }
