"""The weights that a decoder's layers need, and the checkpoint's tensors that each is made of."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, assert_never

from numpy.typing import NDArray

from intarsia.errors import ConfigError
from intarsia_runtime.models.base import DecoderFamily, DecoderSpec
from intarsia_runtime.models.draft_layers import DraftSpec
from intarsia_runtime.models.layers import (
    Attention,
    DeltaNet,
    DenseAndExperts,
    Experts,
    Layer,
    Mixer,
    Mlp,
    SwiGlu,
)

Shape = tuple[int, ...]

LAYER_TABLE = "layer_table"  # has each token's row for every `LayerInput`; only those rows are read
_STACKED_EXPERTS = re.compile(r"(layers\.\d+\.mlp\.experts)\.(gate_up|down)_proj")


@dataclass(frozen=True)
class Weight:
    """A vector, or an [outputs, inputs] matrix. The bias of the matrix `NAME` is called `NAME_bias`."""

    parts: Mapping[str, Shape]  # the checkpoint's tensors, whose rows are stacked in this order
    head_size: int = 0  # if set, the axis `head_axis` is a run of heads of this size
    head_axis: int = 0
    paired: bool = False  # parts come in twos, and each output of one is used with the same of the other

    @property
    def shape(self) -> Shape:
        shapes = list(self.parts.values())
        return (sum(shape[0] for shape in shapes), *shapes[0][1:])


def weights_of(spec: DecoderSpec) -> dict[str, Weight]:
    """By name, in the order in which a step reads them. Those of layer 3 are called `3.NAME`."""
    table = (spec.vocab_size, spec.hidden_size)
    weights = {"embedding": Weight({"embed_tokens.weight": table})}
    if own := spec.own_input:
        shape = (spec.vocab_size, len(spec.layers) * own.size)
        weights[LAYER_TABLE] = Weight({"embed_tokens_per_layer.weight": shape})
    weights |= _stack_weights(spec.layers, spec.hidden_size)
    if not spec.tied_head:
        weights["head"] = Weight({"lm_head.weight": (spec.num_outputs, spec.hidden_size)})
    return weights


def draft_weights_of(spec: DraftSpec, decoder: DecoderSpec) -> dict[str, Weight]:
    """As `weights_of`. The layers' numbers go on from the decoder's."""
    own, outer = spec.hidden_size, decoder.hidden_size
    weights = {name: Weight({f"{name}_proj.weight": (own, outer)}) for name in ("embedded", "earlier")}
    if spec.input_norm:
        weights |= _gains(outer, embedded_norm="pre_fc_norm_embedding", earlier_norm="pre_fc_norm_hidden")
    weights |= _stack_weights(spec.layers, own, len(decoder.layers))
    if spec.has_own_head:
        weights["output"] = Weight({"output_proj.weight": (outer, own)})
        weights["head"] = Weight({"lm_head.weight": (decoder.vocab_size, own)})
    if spec.clusters:
        weights["router"] = Weight({"router.weight": (spec.clusters.count, own)})
        weights["token_order"] = Weight({"token_order": (decoder.vocab_size,)})  # of the head's rows
    return weights


def _stack_weights(layers: Iterable[Layer], hidden: int, first: int = 0) -> dict[str, Weight]:
    weights = {}
    for index, layer in enumerate(layers):
        for name, weight in _layer_weights(layer, hidden).items():
            parts = {f"layers.{index}.{part}": shape for part, shape in weight.parts.items()}
            weights[f"{first + index}.{name}"] = replace(weight, parts=parts)
    return weights | _gains(hidden, norm="norm")


def weight_shapes(spec: DecoderSpec) -> dict[str, Shape]:
    return {name: weight.shape for name, weight in weights_of(spec).items()}


def weight_parts(family: DecoderFamily) -> Iterator[tuple[str, slice, NDArray[Any]]]:
    return parts_of(weights_of(family.decoder), family.decoder_weights())


def parts_of(
    weights: Mapping[str, Weight], tensors: Iterable[tuple[str, NDArray[Any]]]
) -> Iterator[tuple[str, slice, NDArray[Any]]]:
    """Each checkpoint tensor in turn, after the name of the weight that it belongs to and its rows there."""
    expected = {}
    for name, weight in weights.items():
        first = 0
        for part, shape in weight.parts.items():
            expected[part] = (name, slice(first, first + shape[0]), shape)
            first += shape[0]
    for part, array in tensors:
        if part not in expected:
            raise ConfigError(f"the model has the tensor {part}, for which its config leaves no place")
        name, rows, shape = expected.pop(part)
        if array.shape != shape:
            raise ConfigError(f"the model's {part} has shape {array.shape}, but its config implies {shape}")
        yield name, rows, array
    if expected:
        raise ConfigError(f"the model lacks {len(expected)} decoder weights, such as {next(iter(expected))}")


def one_expert_at_a_time(
    tensors: Iterable[tuple[str, NDArray[Any]]], spec: DecoderSpec
) -> Iterator[tuple[str, NDArray[Any]]]:
    """The same tensors, but one that stacks a layer's experts, either way round, is taken apart."""
    for name, tensor in tensors:
        if not (match := _STACKED_EXPERTS.fullmatch(name)) or tensor.ndim != 3:
            yield name, tensor
            continue
        kinds = match[2].split("_")
        if tensor.shape[1 if kinds == ["down"] else 2] != spec.hidden_size:
            tensor = tensor.swapaxes(1, 2)
        for index, matrix in enumerate(tensor):
            rows = len(matrix) // len(kinds)
            for place, kind in enumerate(kinds):
                yield f"{match[1]}.{index}.{kind}_proj.weight", matrix[place * rows : (place + 1) * rows]


def _layer_weights(layer: Layer, hidden: int) -> dict[str, Weight]:
    weights = _gains(hidden, mixer_norm="input_layernorm") | _part_weights(layer.mixer, hidden)
    if layer.out_norm:
        weights |= _gains(
            hidden,
            mixer_out_norm="post_attention_layernorm",
            mlp_norm="pre_feedforward_layernorm",
            mlp_out_norm="post_feedforward_layernorm",
        )
    else:
        weights |= _gains(hidden, mlp_norm="post_attention_layernorm")
    weights |= _part_weights(layer.mlp, hidden)
    if own := layer.own_input:
        weights |= {
            "own_gate": Weight({"per_layer_input_gate.weight": (own.size, hidden)}),
            "own_projection": Weight({"per_layer_model_projection.weight": (own.size, hidden)}),
            **_gains(own.size, own_norm="per_layer_projection_norm"),
            "own_out": Weight({"per_layer_projection.weight": (hidden, own.size)}),
            **_gains(hidden, own_out_norm="post_per_layer_input_norm"),
        }
    return weights | ({"scale": Weight({"layer_scalar": (1,)})} if layer.is_scaled else {})


def _gains(size: int, **norms: str) -> dict[str, Weight]:
    return {name: Weight({f"{norm}.weight": (size,)}) for name, norm in norms.items()}


def _part_weights(part: Mixer | Mlp, hidden: int) -> dict[str, Weight]:
    match part:
        case Attention():
            return _attention_weights(part, hidden)
        case DeltaNet():
            return _delta_net_weights(part, hidden)
        case SwiGlu():
            return _mlp_weights(part, hidden, ["mlp"])
        case Experts():
            return _expert_weights(part, hidden)
        case DenseAndExperts():
            norms = {
                "dense_out_norm": "post_feedforward_layernorm_1",
                "experts_norm": "pre_feedforward_layernorm_2",
                "experts_out_norm": "post_feedforward_layernorm_2",
            }
            return {
                **_part_weights(part.dense, hidden),
                **_gains(hidden, **norms),
                "router_norm": Weight({"router.scale": (hidden,)}),
                "expert_factors": Weight({"router.per_expert_scale": (part.experts.count,)}),
                **_expert_weights(part.experts, hidden),
            }
        case _:
            assert_never(part)


def _mlp_weights(mlp: SwiGlu, hidden: int, names: list[str]) -> dict[str, Weight]:
    """Of one MLP, or of several that follow each other in the same two matrices."""
    gate_up = [f"{name}.{kind}_proj.weight" for name in names for kind in ("gate", "up")]
    return {
        "gate_up": Weight(dict.fromkeys(gate_up, (mlp.inner_size, hidden)), paired=True),
        "down": Weight({f"{name}.down_proj.weight": (hidden, mlp.inner_size) for name in names}),
    }


def _expert_weights(experts: Experts, hidden: int) -> dict[str, Weight]:
    router = {"mlp.gate.weight": (experts.count, hidden)}
    names = [f"mlp.experts.{index}" for index in range(experts.count)]
    if experts.has_shared:
        router["mlp.shared_expert_gate.weight"] = (1, hidden)
        names.append("mlp.shared_expert")
    matrices = _mlp_weights(experts.expert, hidden, names)
    return {"router": Weight(router), **{f"experts.{name}": weight for name, weight in matrices.items()}}


def _attention_weights(attention: Attention, hidden: int) -> dict[str, Weight]:
    size = attention.head_size
    rows = {name: heads * size for name, heads in zip("qkv", attention.qkv_heads, strict=True) if heads}
    weights = {"qkv": Weight({f"self_attn.{name}_proj.weight": (rows[name], hidden) for name in rows}, size)}
    if attention.qkv_bias:
        weights["qkv_bias"] = Weight({f"self_attn.{name}_proj.bias": (rows[name],) for name in rows}, size)
    if attention.qk_norm:
        normed = [name for name in "qk" if name in rows]
        weights["qk_norms"] = Weight({f"self_attn.{name}_norm.weight": (size,) for name in normed}, size)
    if attention.gated:
        weights["gate"] = Weight({"self_attn.gate_proj.weight": (rows["q"], hidden)}, size)
    return weights | {"out": Weight({"self_attn.o_proj.weight": (hidden, rows["q"])}, size, head_axis=1)}


def _delta_net_weights(net: DeltaNet, hidden: int) -> dict[str, Weight]:
    heads, width = net.num_value_heads, net.num_value_heads * net.head_size
    shapes: dict[str, dict[str, Shape]] = {
        "qkv_gate": {"in_proj_qkv.weight": (net.channels, hidden), "in_proj_z.weight": (width, hidden)},
        "rates": {"in_proj_b.weight": (heads, hidden), "in_proj_a.weight": (heads, hidden)},
        "taps": {"conv1d.weight": (net.num_taps * net.channels,)},  # one tap after another, the oldest first
        "decays": {"A_log": (heads,), "dt_bias": (heads,)},
        "out_norm": {"norm.weight": (net.head_size,)},
        "out": {"out_proj.weight": (hidden, width)},
    }
    return {
        name: Weight({f"linear_attn.{part}": shape for part, shape in parts.items()})
        for name, parts in shapes.items()
    }
