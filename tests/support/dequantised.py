"""Weights as the native kernels hold them, back in fp32.

An oracle that is given these differs from the kernels only by the rounding of activations, so a test's limit
can be far below what int4 itself costs. Each tensor is rounded by itself, and not read from a packed model,
so a weight that is packed into the wrong place still shows.
"""

import copy

import numpy as np

from intarsia.settings import Settings
from intarsia_runtime.checkpoints.decoder_weights import weight_parts, weights_of
from intarsia_runtime.kernels.formats import groups_in, spread_heads
from intarsia_runtime.kernels.library import load_library
from intarsia_runtime.kernels.narrow_formats import matrix_type, read_rows
from intarsia_runtime.kernels.packer import Packer
from intarsia_runtime.kernels.targets import best_target
from intarsia_worker.runners.native.balancing import balance_mlps
from intarsia_worker.runners.native.precision import matrix_bits


def round_trip(matrix, bits=8, head_size=0):
    """With `head_size`, its inputs are heads, each of which the kernels pad to whole groups."""
    spread, columns = matrix, np.arange(matrix.shape[1])
    if head_size:
        spread = spread_heads(matrix, head_size, axis=1)
        columns = np.flatnonzero(spread_heads(columns + 1, head_size))
    blocks = np.zeros(groups_in(len(matrix)), matrix_type(spread.shape[1], bits))
    Packer(load_library(Settings().cache_dir, best_target()), 1).pack(blocks, spread)
    return read_rows(blocks, np.arange(len(matrix)))[:, columns]


def dequantised_matrices(family, precision, tensors):
    """The matrices among a decoder's `tensors`, by name. Rows are rounded apart, so may be in any order."""
    spec, bits = family.decoder, matrix_bits(family.decoder, precision)
    if spec.tied_head:
        bits["embedding"] = bits["head"]
    balanced = {}
    if precision in ("int6", "int4"):
        for name, rows, tensor in balance_mlps(weight_parts(family)):
            if name.endswith(("gate_up", "down")):
                balanced.setdefault(name, {})[rows.start // len(tensor)] = tensor
    matrices = {}
    for name, weight in weights_of(spec).items():
        for index, part in enumerate(weight.parts):
            if name in bits and part in tensors:
                tensor = balanced[name][index] if name in balanced else tensors[part]
                matrices[part] = round_trip(tensor, bits[name], weight.head_size * weight.head_axis)
    return matrices


class DequantisedFamily:
    """A family's decoder, for the oracles that are made from its weights."""

    def __init__(self, family, precision):
        self.decoder, tensors = family.decoder, dict(family.decoder_weights())
        self.decoder_weights = (tensors | dequantised_matrices(family, precision, tensors)).items


def dequantised_decoder(network, family, precision):
    """A copy of a Transformers model, with its decoder's weights rounded."""
    network = copy.deepcopy(network)
    parameters = {**network.get_decoder().state_dict(), "lm_head.weight": network.lm_head.weight.detach()}
    tensors = {name: parameter.numpy() for name, parameter in parameters.items()}
    for name, matrix in dequantised_matrices(family, precision, tensors).items():
        tensors[name][:] = matrix
    return network


def in_int8(oracle):
    """A copy of an oracle, with the linear layers of its tower and its decoder rounded to int8."""
    import torch

    rounded = copy.copy(oracle)
    for name in ("network", "tower"):
        if hasattr(oracle, name):
            setattr(rounded, name, copy.deepcopy(getattr(oracle, name)))
            for layer in getattr(rounded, name).modules():
                if isinstance(layer, torch.nn.Linear):
                    layer.weight.detach().numpy()[:] = round_trip(layer.weight.detach().numpy())
    return rounded
