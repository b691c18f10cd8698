"""One decoder step as a program of kernels. Strings name what `NativeRunner` supplies with each batch."""

from collections.abc import Callable, Mapping
from typing import Any, assert_never

import numpy as np
from numpy.typing import DTypeLike, NDArray

from intarsia_runtime.backends import Unsupported
from intarsia_runtime.kernels.attention import PagedKernels, rotate
from intarsia_runtime.kernels.delta_net import EXTRA, TAPS, convolve, delta_rule, gate_records
from intarsia_runtime.kernels.experts import (
    MAX_EXPERTS,
    TILE_INTS,
    add_experts,
    choose_experts,
    gather_tiles,
    most_tiles,
    sort_picks,
)
from intarsia_runtime.kernels.formats import GROUP, RECORD_BYTES, groups_in, padded
from intarsia_runtime.kernels.library import Library
from intarsia_runtime.kernels.pages import MAX_HEAD_SIZE
from intarsia_runtime.kernels.products import Finish
from intarsia_runtime.kernels.program import Argument, Program
from intarsia_runtime.kernels.rows import add_rows, rms_norm
from intarsia_runtime.models.base import DecoderSpec
from intarsia_runtime.models.layers import (
    Attention,
    DeltaNet,
    Experts,
    Mixer,
    Mlp,
    RmsNorm,
    SwiGlu,
    state_spans,
)

_ROWS_PER_TASK = 8


def page_sizes(spec: DecoderSpec, paged: PagedKernels) -> dict[int, int]:
    """How many bytes of a block each layer with KV pages takes, by the layer's index."""
    return {
        index: pages.num_heads * paged.page_bytes(padded(pages.head_size))
        for index, pages in spec.kv_pages.items()
    }


def refuse_other_shapes(spec: DecoderSpec) -> None:
    for net in {layer.mixer for layer in spec.layers if isinstance(layer.mixer, DeltaNet)}:
        if net.num_taps != TAPS or net.head_size % GROUP or net.head_size > MAX_HEAD_SIZE:
            raise Unsupported(f"it has no delta net with {net.num_taps} taps and heads of {net.head_size}")
    for experts in {layer.mlp for layer in spec.layers if isinstance(layer.mlp, Experts)}:
        if not 0 < experts.num_active <= experts.count <= MAX_EXPERTS:
            raise Unsupported(f"it cannot choose {experts.num_active} of {experts.count} experts")


class Step:
    """The `program`, and the `buffers` that it works in: by name, each one's length for a token and its type.

    A mixer or an MLP finds its normalised input in "records", and adds its output to "hidden".
    """

    def __init__(
        self,
        library: Library,
        spec: DecoderSpec,
        weights: Mapping[str, NDArray[Any]],
        pool: NDArray[Any],
        paged: PagedKernels,
        states: NDArray[np.float32],  # [slots, floats]
    ) -> None:
        self.program = Program(library)
        self.buffers: dict[str, tuple[int, DTypeLike]] = {}
        self.counts: dict[str, Callable[[int], int]] = {}  # numbers that follow from that of the tokens
        self._spec, self._weights, self._pool = spec, weights, pool
        self._paged, self._page_sizes = paged, page_sizes(spec, paged)
        self._states, self._state_spans = states, state_spans(spec.layers)
        for index, layer in enumerate(spec.layers):
            self._normalise(layer.mixer_norm, f"{index}.mixer_norm")
            self._add(layer.mixer, index)
            self._normalise(layer.mlp_norm, f"{index}.mlp_norm")
            self._add(layer.mlp, index)
            if index < spec.deepstack_layers:
                self._add_image_features(index)
        self._normalise(spec.norm, "norm", "num_logits", "logit_rows")
        self.program.multiply("records", "num_logits", weights["head"], Finish.STORE, "logits")

    def _add(self, part: Mixer | Mlp, index: int) -> None:
        match part:
            case Attention():
                self._attention(part, index)
            case DeltaNet():
                self._delta_net(part, index)
            case SwiGlu():
                self._swiglu(part, index)
            case Experts():
                self._experts(part, index)
            case _:
                assert_never(part)

    def _attention(self, attention: Attention, index: int) -> None:
        program, width, kv_heads = self.program, padded(attention.head_size), attention.num_kv_heads
        qkv = self._buffer("qkv", sum(attention.qkv_heads) * width, np.float32)
        heads: dict[str, Argument] = {
            "qkv": qkv,
            "heads": attention.num_heads,
            "kv_heads": kv_heads,
            "width": width,
        }
        self._multiply("records", f"{index}.qkv", Finish.STORE, qkv)
        if attention.gated:
            gates = self._buffer("gates", attention.num_heads * width, np.float32)
            self._multiply("records", f"{index}.gate", Finish.STORE, gates)
        program.add(
            rotate,
            "tokens",
            _ROWS_PER_TASK,
            **heads,
            size=attention.head_size,
            norms=self._weights.get(f"{index}.qk_norms"),
            eps=attention.qk_norm.eps if attention.qk_norm else 0.0,
            cosines="cosines",
            sines="sines",
            query_scales="query_scales",
        )
        offset = sum(size for earlier, size in self._page_sizes.items() if earlier < index)
        paged = heads | {name: name for name in ("strip_starts", "tables", "block_ids", "positions")}
        paged |= {"pool": self._pool[0, offset:], "block_bytes": self._pool.shape[1]}
        program.add(self._paged.store, kv_heads, 1, "num_strips", **paged)
        attended, scale = self._records("records", attention.num_heads * width), attention.head_size**-0.5
        results: dict[str, Argument] = {
            "splits": "splits",
            "partials": "partials",
            "out": attended,
            "rows": "tokens",
        }
        program.add(self._paged.attend, kv_heads, 1, "num_strip_splits", **paged, **results, scale=scale)
        num_heads = attention.num_heads
        program.add(
            self._paged.merge,
            "split_tokens",
            _ROWS_PER_TASK,
            num_heads,
            **results,
            heads=num_heads,
            width=width,
        )
        if attention.gated:
            shape: dict[str, Argument] = {"width": num_heads * width, "rows": "tokens"}
            program.add(gate_records, "tokens", _ROWS_PER_TASK, records=attended, gates=gates, **shape)
        self._multiply(attended, f"{index}.out", Finish.ADD, "hidden")

    def _delta_net(self, net: DeltaNet, index: int) -> None:
        heads, width = sum(net.qkv_heads), net.num_value_heads * net.head_size
        projected = self._buffer("projected", net.channels + width, np.float32)
        rates = self._buffer("rates", 2 * padded(net.num_value_heads), np.float32)
        self._multiply("records", f"{index}.qkv_gate", Finish.STORE, projected)
        self._multiply("records", f"{index}.rates", Finish.STORE, rates)
        shared: dict[str, Argument] = {
            **{name: name for name in ("token_starts", "sources", "saves")},
            "projected": projected,
            "convolved": self._buffer("convolved", heads * (net.head_size + EXTRA), np.float32),
            "rows": "tokens",
            "key_heads": net.num_key_heads,
            "value_heads": net.num_value_heads,
            "size": net.head_size,
            "slot_floats": self._states.shape[1],
        }
        state, weights = self._states[0, self._state_spans[index]], self._weights
        self.program.add(
            convolve,
            "sequences",
            1,
            heads,
            **shared,
            rates=rates,
            taps=weights[f"{index}.taps"],
            decays=weights[f"{index}.decays"],
            windows=state,
        )
        self.program.add(
            delta_rule,
            "sequences",
            1,
            net.num_value_heads,
            **shared,
            matrices=state[net.window_floats :],
            gains=weights[f"{index}.out_norm"],
            eps=net.norm.eps,
            out=self._records("records", width),
        )
        self._multiply("records", f"{index}.out", Finish.ADD, "hidden")

    def _swiglu(self, mlp: SwiGlu, index: int) -> None:
        inner = self._records("inner", mlp.inner_size)
        self._multiply("records", f"{index}.gate_up", Finish.SWIGLU, inner)
        self._multiply(inner, f"{index}.down", Finish.ADD, "hidden")

    def _experts(self, experts: Experts, index: int) -> None:
        program, each, width = self.program, experts.num_picks, padded(self._spec.hidden_size)
        picks, tokens = (self._buffer(name, each, np.int32) for name in ("picks", "picked_tokens"))
        chosen: dict[str, Argument] = {"picks": picks, "each": each}
        shares, scores_width = self._buffer("shares", each, np.float32), padded(experts.count)
        scores_width += GROUP * experts.has_shared
        scores = self._buffer("scores", scores_width, np.float32)
        self._multiply("records", f"{index}.router", Finish.STORE, scores)
        program.add(
            choose_experts,
            "tokens",
            _ROWS_PER_TASK,
            **chosen,
            scores=scores,
            width=scores_width,
            experts=experts.count,
            active=experts.num_active,
            renormalise=int(experts.renormalised),
            factors=self._weights.get(f"{index}.expert_factors"),
            shares=shares,
        )
        tiles, num_tiles = self._buffer("tiles", each * TILE_INTS, np.int32), f"tiles of {experts}"
        self.counts[num_tiles] = lambda tokens: most_tiles(tokens * each, experts.num_stored)
        order: dict[str, Argument] = {"rows": "tokens", "tokens": tokens, "tiles": tiles}
        program.add(sort_picks, 1, 1, **chosen, **order, experts=experts.num_stored, num_tiles=num_tiles)
        gathered = self._records("gathered", each * width)
        program.add(
            gather_tiles,
            num_tiles,
            _ROWS_PER_TASK,
            **order,
            records="records",
            groups=width // GROUP,
            out=gathered,
        )
        inner = self._records("inner", each * padded(experts.expert.inner_size))
        results = self._buffer("results", each * width, np.float32)
        for name, inputs, finish, out in (
            ("gate_up", gathered, Finish.SWIGLU, inner),
            ("down", inner, Finish.STORE, results),
        ):
            matrices = self._weights[f"{index}.experts.{name}"].reshape(experts.num_stored, -1)
            program.multiply_experts(inputs, tiles, num_tiles, matrices, finish, out)
        sums: dict[str, Argument] = {"results": results, "shares": shares, "width": width}
        program.add(add_experts, "tokens", _ROWS_PER_TASK, **chosen, **sums, adds=1, out="hidden")

    def _add_image_features(self, index: int) -> None:
        self.program.add(
            add_rows,
            "spliced",
            _ROWS_PER_TASK,
            source=f"deepstack.{index}",
            out="hidden",
            picks="splice_rows",
            width=padded(self._spec.hidden_size),
        )

    def _normalise(self, norm: RmsNorm, weight: str, rows: str = "tokens", picks: str | None = None) -> None:
        size = self._spec.hidden_size
        self.program.add(
            rms_norm,
            rows,
            _ROWS_PER_TASK,
            source="hidden",
            picks=picks,
            weight=self._weights[weight],
            out=self._records("records", size),
            rows=rows,
            width=padded(size),
            size=size,
            eps=norm.eps,
        )

    def _multiply(self, inputs: str, weight: str, finish: Finish, out: str) -> None:
        self.program.multiply(inputs, "tokens", self._weights[weight], finish, out)

    def _records(self, name: str, values: int) -> str:
        return self._buffer(name, groups_in(values) * RECORD_BYTES, np.int8)

    def _buffer(self, name: str, length: int, dtype: DTypeLike) -> str:
        """Layers share a buffer by its name, so it has the largest size that any of them asks for."""
        self.buffers[name] = max(self.buffers.get(name, (0,))[0], length), dtype
        return name
