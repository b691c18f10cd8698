"""Builds the decoder's stateful IR. Runs in the artifact subprocess.

The trace takes the weights as inputs that have no data. Each is then read, compressed and put in
its input's place, so the uncompressed decoder is never whole in memory.
"""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from intarsia_runtime.checkpoints.decoder_weights import weight_parts, weight_shapes
from intarsia_runtime.models.base import DecoderFamily, DecoderSpec
from intarsia_runtime.openvino_runtime import import_openvino
from intarsia_worker.runners.decoder import Decoder
from intarsia_worker.runners.openvino.compression import weight_node

ov = import_openvino()
ops = ov.opset13

_EXAMPLE_LENGTHS = {"batch": 2, "length": 3, "past": 5, "all": 8, "wanted": 4}


def export(folder: Path, family: DecoderFamily, weight_format: str) -> None:
    spec = family.decoder
    model = _convert(spec)
    _make_stateful(model, spec)
    for name, array in _whole_weights(family):
        if name == "embedding":
            array.tofile(folder / f"embedding.{array.dtype.name}")
            if not spec.tied_head:
                continue
        # As NNCF does, the output layer keeps 8 bits: it is the most sensitive.
        is_head = name in ("embedding", "head")
        node = weight_node(array, "int8" if is_head and weight_format == "int4" else weight_format)
        _replace_input(model, f"weight.{name}", node)
    model.validate_nodes_and_infer_types()
    ov.save_model(model, folder / "decoder.xml", compress_to_fp16=False)


def _input_shapes(spec: DecoderSpec) -> dict[str, tuple[int | str, ...]]:
    rows = ("batch", "length")
    pages = spec.attention.pages
    past = ("batch", pages.num_heads, "past", pages.head_size)
    weights = weight_shapes(spec)
    if not spec.tied_head:
        del weights["embedding"]
    return {
        "inputs_embeds": (*rows, spec.hidden_size),
        "attention_mask": ("batch", "all"),
        "cos": (*rows, spec.rotary_size // 2),
        "sin": (*rows, spec.rotary_size // 2),
        "query_scales": (*rows, 1),
        "logit_rows": ("wanted",),
        **{f"deepstack.{layer}": (*rows, spec.hidden_size) for layer in range(spec.deepstack_layers)},
        **dict.fromkeys(_state_names(spec), past),
        **{f"weight.{name}": shape for name, shape in weights.items()},
    }


def _state_names(spec: DecoderSpec) -> list[str]:
    places = range(len(spec.kv_pages))
    return [f"past_key_values.{place}.{kind}" for place in places for kind in ("key", "value")]


class _Traced(torch.nn.Module):
    """The decoder with attention in the form that OpenVINO's paged-attention pass recognises."""

    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__()
        self.spec = spec

    def forward(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        spec, attention = self.spec, self.spec.attention
        given = dict(zip(_input_shapes(spec), tensors, strict=True))
        weights = {name.removeprefix("weight."): tensor for name, tensor in given.items()}
        mask = given["attention_mask"][:, None, None, :]  # the pass drops it: paged attention is causal
        presents = []

        def with_past(name: str, new: Tensor) -> Tensor:
            present = torch.cat((given[name], new), dim=2)
            presents.append(present)
            if attention.num_kv_heads == attention.num_heads:
                return present
            batch, _, length, _ = present.shape
            group = attention.num_heads // attention.num_kv_heads
            repeated = present[:, :, None].expand(
                batch, attention.num_kv_heads, group, length, attention.head_size
            )
            return repeated.reshape(batch, attention.num_heads, length, attention.head_size)

        def attend(place: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            keys = with_past(f"past_key_values.{place}.key", keys)
            values = with_past(f"past_key_values.{place}.value", values)
            return functional.scaled_dot_product_attention(
                queries, keys, values, mask, scale=attention.head_size**-0.5
            )

        decoder = Decoder(spec, weights)
        deepstack = [given[f"deepstack.{layer}"] for layer in range(spec.deepstack_layers)]
        hidden = decoder.hidden_states(
            given["inputs_embeds"], given["cos"], given["sin"], given["query_scales"], deepstack, attend
        )
        return decoder.logits(hidden.index_select(0, given["logit_rows"])), *presents


def _convert(spec: DecoderSpec) -> Any:
    examples, inputs = [], []
    shapes = _input_shapes(spec)
    for name, shape in shapes.items():
        dtype, element = (torch.int32, ov.Type.i32) if name == "logit_rows" else (torch.float32, ov.Type.f32)
        lengths = [_EXAMPLE_LENGTHS[axis] if isinstance(axis, str) else axis for axis in shape]
        examples.append(torch.empty(lengths, dtype=dtype, device="meta"))
        inputs.append((ov.PartialShape([-1 if isinstance(axis, str) else axis for axis in shape]), element))
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        traced = torch.jit.trace(_Traced(spec).eval(), tuple(examples), check_trace=False)
        model = ov.convert_model(traced, input=inputs)
    for port, name in zip(model.inputs, shapes, strict=True):
        port.get_tensor().set_names({name})
        port.get_node().set_friendly_name(name)
    for port, name in zip(model.outputs, ["logits", *map(_present, _state_names(spec))], strict=True):
        port.get_tensor().set_names({name})
    return model


def _present(past: str) -> str:
    return past.replace("past_key_values", "present")


def _make_stateful(model: Any, spec: DecoderSpec) -> None:
    beam = ops.parameter([-1], ov.Type.i32, name="beam_idx")
    beam.output(0).get_tensor().set_names({"beam_idx"})
    model.add_parameters([beam])
    for name in _state_names(spec):
        past = model.input(name)
        readers = past.get_target_inputs()
        gathered = ops.gather(past, beam, ops.constant(0))
        for reader in readers:
            reader.replace_source_output(gathered.output(0))
    model.validate_nodes_and_infer_types()
    pairs = {name: _present(name) for name in _state_names(spec)}
    ov._offline_transformations.apply_make_stateful_transformation(model, pairs)
    batch = ops.gather(ops.shape_of(model.input("inputs_embeds")), ops.constant([0]), ops.constant(0))
    pages = spec.attention.pages
    rest = ops.constant(np.array([pages.num_heads, 0, pages.head_size], np.int64))
    for node in model.get_ops():
        if node.get_type_name() == "ReadValue":
            node.set_arguments([ops.broadcast(ops.constant(np.float32(0)), ops.concat([batch, rest], 0))])


def _replace_input(model: Any, name: str, node: Any) -> None:
    port = model.input(name)
    for reader in port.get_target_inputs():
        reader.replace_source_output(node.output(0))
    model.remove_parameter(port.get_node())


def _whole_weights(family: DecoderFamily) -> Iterator[tuple[str, NDArray[Any]]]:
    shapes = weight_shapes(family.decoder)
    waiting: dict[str, dict[int, NDArray[Any]]] = {}
    for name, rows, array in weight_parts(family):
        parts = waiting.setdefault(name, {})
        parts[rows.start] = array
        if sum(map(len, parts.values())) == shapes[name][0]:
            del waiting[name]
            yield (
                name,
                array if len(parts) == 1 else np.concatenate([parts[first] for first in sorted(parts)]),
            )
