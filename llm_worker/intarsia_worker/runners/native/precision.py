"""How many bits each matrix gets, and what `auto` means for the weights and the KV pool."""

import logging
import math

from intarsia_runtime.checkpoints.decoder_weights import LAYER_TABLE, weight_shapes
from intarsia_runtime.cpu import memory_limit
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
_GIB = 2**30


def choose_precision(spec: DecoderSpec, wanted: str) -> str:
    """Goes by the machine's memory and not by what is free, so that a restart gives the same answers."""
    if wanted != "auto":
        return wanted
    int8_bytes, limit = sum(_matrix_sizes(spec).values()), memory_limit()
    if int8_bytes <= limit / 2:
        return "int8"
    log.warning(
        "the decoder runs in int4, since int8 would take %.1f of the %.1f GiB of memory; "
        "--precision int8 overrides this",
        int8_bytes / _GIB,
        limit / _GIB,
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
    bits = {name: _INT4_BITS.get(name.rpartition(".")[2], 6) for name in [*sizes, "embedding"]}
    if spec.tied_head:
        del bits["embedding"]
    last = len(spec.layers) - 1

    def mlp_of(index: int) -> list[str]:
        return [name for name in sizes if name.startswith(f"{index}.") and name.endswith(_MLP)]

    bits |= dict.fromkeys(mlp_of(last), _LAST_MLP_BITS)
    spare = sum((_MEAN_LAYER_BITS - bits[name]) * size for name, size in sizes.items() if name != "head")
    # What is left gives the other MLPs a fifth bit, from both ends inwards.
    for index in sorted(range(last), key=lambda index: min(index, last - index)):
        names = mlp_of(index)
        spare -= sum(sizes[name] for name in names)
        if spare >= 0:
            bits |= dict.fromkeys(names, 5)
    return bits


def _matrix_sizes(spec: DecoderSpec) -> dict[str, int]:
    """How many weights are in each matrix that a step reads."""
    shapes = weight_shapes(spec)
    shapes.setdefault("head", shapes.pop("embedding"))
    return {
        name: math.prod(shape) for name, shape in shapes.items() if len(shape) == 2 and name != LAYER_TABLE
    }
