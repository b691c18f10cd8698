"""How many bits each matrix gets, and what `auto` means for the weights and the KV pool."""

import logging
import math
from collections.abc import Mapping

from intarsia_runtime.checkpoints.checkpoint import Rounding
from intarsia_runtime.checkpoints.decoder_weights import LAYER_TABLE, weight_shapes, weights_of
from intarsia_runtime.cpu import memory_limit
from intarsia_runtime.kernels.formats import GROUP
from intarsia_runtime.kernels.kept_formats import KEPT_BITS
from intarsia_runtime.kernels.narrow_formats import NARROW_BITS, WIDEST_BITS
from intarsia_runtime.models.base import DecoderSpec

log = logging.getLogger(__name__)

# For their size, rounding costs most in attention's values, in the head and in the last layer.
_INT4_BITS = {"embedding": 4, "head": 6, "qkv": 6, "out": 5, "gate_up": 4, "down": 4}
# A delta net's rates are few, and an error in a decay compounds from token to token.
_INT4_BITS |= {"gate": 5, "qkv_gate": 5, "rates": 8}
_INT4_BITS["router"] = 8  # it is small too, and an error there changes a whole expert
_MLP = ("gate_up", "down")
_LAST_MLP_BITS = 6
_MEAN_LAYER_BITS = 4.64  # with steps and scales that makes 4.8, as in llama.cpp's Q4_K_M
_INT6_BITS = {"head": 8, "rates": 8, "router": 8}
_INT6_FROM_WEIGHTS = 1.5e9  # smaller models lose more by rounding, and are fast as they are
_GIB = 2**30
STORED = "as stored"  # a precision: that of a quantised checkpoint


def choose_precision(spec: DecoderSpec, wanted: str, roundings: Mapping[str, Rounding] | None = None) -> str:
    """Goes by the machine's memory and not by what is free, so that a restart gives the same answers."""
    if wanted != "auto":
        return wanted
    if any(rounding.bits < 8 for rounding in (roundings or {}).values()):
        return STORED
    sizes, limit = _matrix_sizes(spec), memory_limit()
    # Experts are small models too, stored vectors must stay comparable, and an 8-bit file was chosen as such.
    is_delicate = spec.pools or roundings or any(layer.experts for layer in spec.layers)
    best = "int8" if is_delicate or sum(sizes.values()) < _INT6_FROM_WEIGHTS else "int6"
    needed = sum(sizes[name] * bits / 8 for name, bits in matrix_bits(spec, best).items())
    if needed <= limit / 2:
        return best
    log.warning(
        "the decoder runs in int4, since %s would take %.1f of the %.1f GiB of memory; "
        "--precision %s overrides this",
        best,
        needed / _GIB,
        limit / _GIB,
        best,
    )
    return "int4"


def choose_kv_precision(spec: DecoderSpec, precision: str, wanted: str) -> str:
    """Beside int4's error that of 8-bit keys is small, unless a bias makes them far larger than they vary."""
    if wanted != "auto":
        return wanted
    return "u8" if precision == "int4" and not any(kind.qkv_bias for kind in spec.attentions) else "f16"


def matrix_bits(spec: DecoderSpec, precision: str) -> dict[str, int]:
    """By the name of each matrix that is packed. A tied head serves as the embedding table too."""
    sizes = _matrix_sizes(spec)
    if precision == "int8":
        return dict.fromkeys(sizes, 8)
    last = len(spec.layers) - 1

    def mlp_of(index: int) -> list[str]:
        return [name for name in sizes if name.startswith(f"{index}.") and name.endswith(_MLP)]

    if precision == "int6":
        bits = {name: _INT6_BITS.get(name.rpartition(".")[2], 6) for name in sizes}
        return bits | dict.fromkeys(mlp_of(last), 8)
    bits = {name: _INT4_BITS.get(name.rpartition(".")[2], 6) for name in [*sizes, "embedding"]}
    if spec.tied_head:
        del bits["embedding"]
    bits |= dict.fromkeys(mlp_of(last), _LAST_MLP_BITS)
    spare = sum((_MEAN_LAYER_BITS - bits[name]) * size for name, size in sizes.items() if name != "head")
    # What is left gives the other MLPs a fifth bit, from both ends inwards.
    for index in sorted(range(last), key=lambda index: min(index, last - index)):
        names = mlp_of(index)
        spare -= sum(sizes[name] for name in names)
        if spare >= 0:
            bits |= dict.fromkeys(names, 5)
    return bits


def stored_bits(spec: DecoderSpec, roundings: Mapping[str, Rounding]) -> tuple[dict[str, int], set[str]]:
    """As `matrix_bits`, for a quantised checkpoint, and which of the matrices keep its levels.

    Any other is rounded again with two more bits than its finest part has, or with one more if that has six.
    A shared expert is rounded as the others are: files keep it finer, but it must not widen hundreds of them.
    """
    weights, bits, kept = weights_of(spec), {}, set()
    weights.setdefault("head", weights["embedding"])
    for name in [*_matrix_sizes(spec), *["embedding"] * (not spec.tied_head)]:
        weight = weights[name]
        parts = [roundings.get(part, Rounding(8)) for part in weight.parts if ".shared_expert." not in part]
        finest = max(part.bits for part in parts)
        # Rows are read back from the tables, and padding a head would cut across the runs of levels.
        may_keep = name not in ("embedding", "head") and not (weight.head_axis and weight.head_size % GROUP)
        if may_keep and finest in KEPT_BITS and all(part.is_even for part in parts):
            bits[name] = finest
            kept.add(name)
        elif finest < 8:
            bits[name] = min(max(finest + 2, NARROW_BITS[0]), WIDEST_BITS)
        elif name != "embedding":
            bits[name] = 8
    return bits, kept


def _matrix_sizes(spec: DecoderSpec) -> dict[str, int]:
    """How many weights are in each matrix that a step reads."""
    shapes = weight_shapes(spec)
    shapes.setdefault("head", shapes.pop("embedding"))
    return {
        name: math.prod(shape) for name, shape in shapes.items() if len(shape) == 2 and name != LAYER_TABLE
    }
