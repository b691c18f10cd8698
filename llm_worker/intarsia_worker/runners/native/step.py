"""One decoder step as a program of kernels. Strings name what `NativeRunner` supplies with each batch."""

import math
from collections.abc import Callable, Mapping
from typing import Any, assert_never

import numpy as np
from numpy.typing import DTypeLike, NDArray

from intarsia_runtime.backends import Unsupported
from intarsia_runtime.checkpoints.decoder_weights import LAYER_TABLE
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
from intarsia_runtime.kernels.formats import GROUP, RECORD_BYTES, Matrix, groups_in, padded
from intarsia_runtime.kernels.kept_formats import is_kept, make_plain
from intarsia_runtime.kernels.library import Library
from intarsia_runtime.kernels.narrow_formats import groups_and_bits
from intarsia_runtime.kernels.normed_rows import add_normalised, gate_layer_input
from intarsia_runtime.kernels.pages import MAX_HEAD_SIZE
from intarsia_runtime.kernels.products import Finish
from intarsia_runtime.kernels.program import Argument, Program
from intarsia_runtime.kernels.rows import add_rows, layer_norm, rms_norm
from intarsia_runtime.models.base import DecoderSpec
from intarsia_runtime.models.layers import (
    Attention,
    DeltaNet,
    DenseAndExperts,
    Experts,
    Layer,
    LayerInput,
    Part,
    RmsNorm,
    SwiGlu,
    state_spans,
)

_ROWS_PER_TASK = 8
_NO_WINDOW = 2**31
_WHOLE = slice(None)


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
    for experts in {layer.experts for layer in spec.layers if layer.experts}:
        if not 0 < experts.num_active <= experts.count <= MAX_EXPERTS:
            raise Unsupported(f"it cannot choose {experts.num_active} of {experts.count} experts")
    if spec.own_input and spec.own_input.size % GROUP:
        raise Unsupported(f"it has no per-layer inputs of {spec.own_input.size} values")


class Step:
    """The `program`, and the `buffers` that it works in: by name, each one's length for a token and its type.

    A mixer or an MLP finds its normalised input in "records", and adds its output to "hidden",
    or else stores it in the buffer that it is given.
    """

    def __init__(
        self,
        library: Library,
        spec: DecoderSpec,
        weights: Mapping[str, NDArray[Any]],
        pool: NDArray[Any],
        paged: PagedKernels,
        states: NDArray[np.float32],  # [slots, floats]
        buffers: dict[str, tuple[int, DTypeLike]],  # of steps that share their memory; this one adds its own
        layers: range,  # the head follows the last of the decoder's
        last_parts: slice = _WHOLE,  # of the last of `layers`; the head needs its end
    ) -> None:
        self.program = Program(library)
        self.buffers = buffers
        self.counts: dict[str, Callable[[int], int]] = {}  # numbers that follow from that of the tokens
        self._spec, self._weights, self._pool = spec, weights, pool
        self._paged, self._page_sizes = paged, page_sizes(spec, paged)
        self._states, self._state_spans = states, state_spans(spec.layers)
        if spec.own_input:
            self._round("embedded", self._records("first_records", spec.hidden_size))
        for index in layers:
            self._layer(spec.layers[index], index, last_parts if index == layers[-1] else _WHOLE)
            if index < spec.deepstack_layers:
                self._add_image_features(index)
        if layers.stop == len(spec.layers) and last_parts.stop is None:
            self._normalise(spec.norm, "norm", "num_logits", "logit_rows")
            self.program.multiply("records", "num_logits", weights["head"], Finish.STORE, "logits")

    def _layer(self, layer: Layer, index: int, which: slice = _WHOLE) -> None:
        parts = layer.parts
        for count, (name, norm, part) in list(enumerate(parts, 1))[which]:
            if norm:
                self._normalise(norm, f"{index}.{name}_norm")
            else:
                self._round("hidden", "records")
            if not layer.out_norm:
                self._add(part, index, "hidden")
                continue
            self._add(part, index, out := self._stream("branch"))
            scale = self._weights[f"{index}.scale"][0] if layer.is_scaled and count == len(parts) else 1.0
            self._add_normalised(layer.out_norm, f"{index}.{name}_out_norm", out, "hidden", factor=scale)

    def _add(self, part: Part, index: int, out: str) -> None:
        match part:
            case Attention():
                self._attention(part, index, out)
            case DeltaNet():
                self._delta_net(part, index, out)
            case SwiGlu():
                self._swiglu(part, index, out)
            case Experts():
                self._experts(part, index, out)
            case DenseAndExperts():
                self._dense_and_experts(part, index, out)
            case LayerInput():
                self._own_input(part, index, out)
            case _:
                assert_never(part)

    def _project(self, attention: Attention, index: int) -> dict[str, Argument]:
        """Makes the queries, and stores any keys and values of its own. Returns where all of them are."""
        program, width, kv_heads = self.program, padded(attention.head_size), attention.num_kv_heads
        qkv = self._buffer("qkv", sum(attention.qkv_heads) * width, np.float32)
        heads: dict[str, Argument] = {
            "qkv": qkv,
            "heads": attention.num_heads,
            "kv_heads": kv_heads,
            "width": width,
        }
        self._multiply("records", f"{index}.qkv", Finish.STORE, qkv)
        program.add(
            rotate,
            "tokens",
            _ROWS_PER_TASK,
            **heads | {"kv_heads": attention.qkv_heads[1]},
            size=attention.head_size,
            norms=self._weights.get(f"{index}.qk_norms"),
            eps=attention.qk_norm.eps if attention.qk_norm else 0.0,
            value_eps=attention.value_norm.eps if attention.value_norm else 0.0,
            cosines=f"cosines.{attention.first_angle}",
            sines=f"sines.{attention.first_angle}",
            query_scales="query_scales",
        )
        owner = index if attention.keys_from is None else attention.keys_from
        offset = sum(size for earlier, size in self._page_sizes.items() if earlier < owner)
        paged = heads | {name: name for name in ("strip_starts", "tables", "block_ids", "positions")}
        paged |= {"pool": self._pool[0, offset:], "block_bytes": self._pool.shape[1]}
        if owner == index:
            program.add(self._paged.store, kv_heads, 1, "num_strips", **paged)
        return paged

    def _reach(self, attention: Attention) -> dict[str, Argument]:
        """Which keys a token sees."""
        ends = "image_ends" if attention.sees_whole_images else "ends"
        return {"ends": ends, "window": attention.window or _NO_WINDOW}

    def _attention(self, attention: Attention, index: int, out: str) -> None:
        program, width, kv_heads = self.program, padded(attention.head_size), attention.num_kv_heads
        if attention.gated:
            gates = self._buffer("gates", attention.num_heads * width, np.float32)
            self._multiply("records", f"{index}.gate", Finish.STORE, gates)
        paged = self._project(attention, index) | self._reach(attention)
        paged["row_heads"] = sum(attention.qkv_heads)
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
        self._emit(attended, f"{index}.out", out)

    def _delta_net(self, net: DeltaNet, index: int, out: str) -> None:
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
        self._emit("records", f"{index}.out", out)

    def _swiglu(self, mlp: SwiGlu, index: int, out: str) -> None:
        inner = self._records("inner", mlp.inner_size)
        self._multiply("records", f"{index}.gate_up", _gating(mlp), inner)
        self._emit(inner, f"{index}.down", out)

    def _dense_and_experts(self, both: DenseAndExperts, index: int, out: str) -> None:
        assert out != "hidden"
        self._swiglu(both.dense, index, half := self._stream("half"))
        self._add_normalised(both.norm, f"{index}.dense_out_norm", half, out, adds=False)
        self._normalise(both.norm, f"{index}.router_norm", out="routed")
        self._normalise(both.norm, f"{index}.experts_norm")
        self._experts(both.experts, index, half, "routed")
        self._add_normalised(both.norm, f"{index}.experts_out_norm", half, out)

    def _own_input(self, own: LayerInput, index: int, out: str) -> None:
        gates, projected = (
            self._buffer(f"own_{name}", own.size, np.float32) for name in ("gates", "projected")
        )
        self._multiply("records", f"{index}.own_gate", Finish.STORE, gates)
        self._multiply("first_records", f"{index}.own_projection", Finish.STORE, projected)
        table = self._weights[LAYER_TABLE]
        self.program.add(
            gate_layer_input,
            "tokens",
            _ROWS_PER_TASK,
            gates=gates,
            projected=projected,
            width=own.size,
            weight=self._weights[f"{index}.own_norm"],
            eps=own.norm.eps,
            table=table[0, index * own.size :].view(np.int8),
            table_width=table.shape[1],
            table_scale=own.table_scale,
            picks="table_ids",
            out=self._records("inner", own.size),
            rows="tokens",
        )
        self._emit("inner", f"{index}.own_out", out)

    def _experts(self, experts: Experts, index: int, out: str, routed: str = "records") -> None:
        program, each, width = self.program, experts.num_picks, padded(self._spec.hidden_size)
        picks, tokens = (self._buffer(name, each, np.int32) for name in ("picks", "picked_tokens"))
        chosen: dict[str, Argument] = {"picks": picks, "each": each}
        shares, scores_width = self._buffer("shares", each, np.float32), padded(experts.count)
        scores_width += GROUP * experts.has_shared
        scores = self._buffer("scores", scores_width, np.float32)
        self._multiply(routed, f"{index}.router", Finish.STORE, scores)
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
        for name, inputs, finish, outputs in (
            ("gate_up", gathered, _gating(experts.expert), inner),
            ("down", inner, Finish.STORE, results),
        ):
            matrices = self._weights[f"{index}.experts.{name}"].reshape(experts.num_stored, -1)
            fitted = self._fitted(inputs, matrices[0], each)
            program.multiply_experts(fitted, tiles, num_tiles, matrices, finish, outputs)
        sums: dict[str, Argument] = {"results": results, "shares": shares, "width": width}
        program.add(
            add_experts, "tokens", _ROWS_PER_TASK, **chosen, **sums, adds=int(out == "hidden"), out=out
        )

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

    def _normalise(
        self, norm: RmsNorm, weight: str, rows: str = "tokens", picks: str | None = None, out: str = "records"
    ) -> None:
        size = self._spec.hidden_size
        self.program.add(
            rms_norm,
            rows,
            _ROWS_PER_TASK,
            source="hidden",
            picks=picks,
            weight=self._weights[weight],
            out=self._records(out, size),
            rows=rows,
            width=padded(size),
            size=size,
            eps=norm.eps,
        )

    def _round(self, source: str, out: str) -> None:
        size = self._spec.hidden_size
        shape: dict[str, Argument] = {"width": padded(size), "size": size, "rows": "tokens"}
        plain: dict[str, Argument] = {"picks": None, "affine": None, "eps": 0.0}
        self.program.add(layer_norm, "tokens", _ROWS_PER_TASK, source=source, out=out, **shape, **plain)

    def _add_normalised(
        self, norm: RmsNorm, weight: str, source: str, out: str, adds: bool = True, factor: float = 1.0
    ) -> None:
        self.program.add(
            add_normalised,
            "tokens",
            _ROWS_PER_TASK,
            source=source,
            low=-math.inf,
            high=math.inf,
            width=padded(self._spec.hidden_size),
            size=self._spec.hidden_size,
            weight=self._weights[weight],
            eps=norm.eps,
            adds=int(adds),
            factor=factor,
            out=out,
        )

    def _emit(self, inputs: str, weight: str, out: str) -> None:
        self._multiply(inputs, weight, Finish.ADD if out == "hidden" else Finish.STORE, out)

    def _stream(self, name: str) -> str:
        return self._buffer(name, padded(self._spec.hidden_size), np.float32)

    def _multiply(self, inputs: str, weight: str, finish: Finish, out: str) -> None:
        matrix = self._weights[weight]
        self.program.multiply(self._fitted(inputs, matrix), "tokens", matrix, finish, out)

    def _fitted(self, records: str, matrix: Matrix, rows_each: int = 1) -> str:
        """The records, `rows_each` rows for a token, in the form that `matrix` multiplies."""
        if not is_kept(matrix):
            return records
        each = rows_each * groups_and_bits(matrix)[0]
        plain = self._records("plain", each * GROUP)
        self.program.add(make_plain, "tokens", _ROWS_PER_TASK, records=records, each=each, out=plain)
        return plain

    def _records(self, name: str, values: int) -> str:
        return self._buffer(name, groups_in(values) * RECORD_BYTES, np.int8)

    def _buffer(self, name: str, length: int, dtype: DTypeLike) -> str:
        """Layers share a buffer by its name, so it has the largest size that any of them asks for."""
        self.buffers[name] = max(self.buffers.get(name, (0,))[0], length), dtype
        return name


def _gating(mlp: SwiGlu) -> Finish:
    return Finish.GEGLU if mlp.is_gelu else Finish.SWIGLU
