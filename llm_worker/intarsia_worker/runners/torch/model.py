"""The decoder's weights, KV pool and state slots on one device."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from intarsia_runtime.checkpoints.decoder_weights import weight_parts, weight_shapes
from intarsia_runtime.models.base import DecoderFamily
from intarsia_runtime.models.layers import Attention, KvPages, state_floats, state_spans
from intarsia_worker.runners.base import StepBatch
from intarsia_worker.runners.decoder import Attend, Decoder
from intarsia_worker.runners.memory import untouched_zeros
from intarsia_worker.runners.torch.attention_choice import AttentionKind
from intarsia_worker.runners.torch.delta_rule import EXTRA_SLOTS, DeltaRule, StatePlan, plan_of
from intarsia_worker.runners.torch.paging import BLOCK_SIZE, Paging, paging_of, token_places, upload
from intarsia_worker.runners.torch.portable_attention import PortableAttention

_COPY_ITEMS = 2**22  # weights are converted this many at a time


class PagedModel:
    def __init__(self, decoder: Decoder, attention: AttentionKind) -> None:
        self.decoder = decoder
        self.attention = attention
        self.embedding = decoder.weights["embedding"]
        self.device = self.embedding.device
        self.pools: dict[KvPages, Tensor] = {}  # layers whose pages have one shape share one
        self.states = self.embedding.new_empty(0)
        self.state_spans = state_spans(decoder.spec.layers)

    def allocate_pool(self, num_blocks: int, num_states: int) -> None:
        spec = self.decoder.spec
        for pages, count in Counter(spec.kv_pages.values()).items():
            shape = (count, 2, num_blocks * BLOCK_SIZE, pages.num_heads, pages.head_size)
            self.pools[pages] = self._allocate(shape, self.embedding.dtype)
        if self.state_spans:
            self.states = self._allocate((num_states + EXTRA_SLOTS, state_floats(spec.layers)), torch.float32)
            self.states[-1] = 0

    def _allocate(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if self.device.type != "cpu":
            return torch.empty(shape, dtype=dtype, device=self.device)
        memory = untouched_zeros((math.prod(shape) * dtype.itemsize,), np.uint8)
        return torch.from_numpy(memory).view(dtype).view(shape)

    def logits(self, batch: StepBatch) -> Tensor:
        """Any step, launched operation by operation."""
        hidden = self._final_states(batch)
        return self.decoder.logits(hidden.index_select(0, upload(batch.logit_rows, self.device)))

    def stages(self, batch: StepBatch, inputs: Sequence[NDArray[np.float32]]) -> list[Tensor]:
        """As `Runner.stages`."""
        results: list[Tensor] = []

        def exchange(hidden: Tensor) -> Tensor:
            results.append(hidden.flatten(0, -2))
            return upload(inputs[len(results) - 1], self.device).type_as(hidden).view_as(hidden)

        last = exchange(self._final_states(batch, exchange))
        return [*results, self.decoder.logits(last[upload(batch.logit_rows, self.device)])]

    def _final_states(
        self, batch: StepBatch, before_layer: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        spec = self.decoder.spec
        hidden = self.decoder.embed(upload(batch.token_ids, self.device))
        deepstack: Sequence[Tensor] = ()
        if len(batch.splice_rows):
            rows = upload(batch.splice_rows, self.device).long()
            given = upload(batch.splice_values, self.device).to(hidden.dtype).split(spec.hidden_size, dim=1)
            hidden.index_copy_(0, rows, given[0])
            deepstack = [torch.zeros_like(hidden).index_copy_(0, rows, part)[:, None] for part in given[1:]]
        rotation = upload(rotation_of(batch), self.device)
        plan = plan_of(batch, self.states) if self.state_spans else None
        paging, own = paging_of(batch, self.device), spec.own_input
        if any(kind.sees_whole_images for kind in spec.attentions):
            paging = replace(
                paging, image_ends=upload(batch.visible_ends(token_places(batch)[1]), self.device)
            )
        table_ids = upload(batch.table_ids(own.image_token_id), self.device) if own else None
        return self.hidden_states(hidden, rotation, paging, plan, table_ids, deepstack, before_layer)

    def hidden_states(
        self,
        hidden: Tensor,
        rotation: Tensor,
        paging: Paging,
        plan: StatePlan | None,
        table_ids: Tensor | None,
        deepstack: Sequence[Tensor] = (),
        before_layer: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """[tokens, hidden_size] in and out."""
        angles, scales = rotation[:, None, :-1], rotation[:, None, -1:]
        recur = None if plan is None else DeltaRule(self.states, self.state_spans, plan)
        states = self.decoder.hidden_states(
            hidden[:, None],
            angles.cos(),
            angles.sin(),
            scales,
            deepstack,
            self._attend(paging),
            recur,
            table_ids,
            before_layer,
        )
        return states[:, 0]

    def _attend(self, paging: Paging) -> Attend:
        spec = self.decoder.spec
        if spec.has_plain_attention:
            return self.attention(self.pools[spec.attention.pages], paging, spec.attention.num_heads)
        attends = {
            kind: PortableAttention(
                self.pools[kind.pages],
                paging,
                kind.num_heads,
                kind.window,
                paging.image_ends if kind.sees_whole_images else None,
            )
            for kind in spec.attentions
        }
        calls, owners = [], spec.kv_pages
        for index, layer in enumerate(spec.layers):
            if isinstance(kind := layer.mixer, Attention):
                sharing = [owner for owner, pages in owners.items() if pages == kind.pages]
                calls.append(
                    (attends[kind], sharing.index(index if kind.keys_from is None else kind.keys_from))
                )
        return lambda place, *heads: calls[place][0](calls[place][1], *heads)


def rotation_of(batch: StepBatch) -> NDArray[np.float32]:
    """[tokens, rotary_size / 2 + 1]: the angles, then the query's scale."""
    return np.concatenate((batch.rope_angles, batch.query_scales[:, None]), axis=1, dtype=np.float32)


def load_decoder(family: DecoderFamily, dtype: torch.dtype, device: torch.device) -> Decoder:
    """Plain tensors, converted once and a piece at a time, so that no second copy is ever whole."""
    shapes = weight_shapes(family.decoder)
    weights = {name: torch.empty(shape, dtype=dtype, device=device) for name, shape in shapes.items()}
    for name, rows, array in weight_parts(family):
        stride = max(1, _COPY_ITEMS // math.prod(array.shape[1:]))
        for first in range(0, len(array), stride):
            weights[name][rows][first : first + stride].copy_(_as_tensor(array[first : first + stride]))
    return Decoder(family.decoder, weights)


def _as_tensor(array: NDArray[Any]) -> Tensor:
    array = np.require(array, requirements=("C", "W", "A"))
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
