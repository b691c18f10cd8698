"""Embeddings as NumPy arrays and as Tensor messages."""

import math

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from intarsia.errors import InvalidRequest
from intarsia.v1.common_pb2 import Tensor

FloatArray = NDArray[np.float32]
IntArray = NDArray[np.int32]

_DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}


def tensor_from_array(array: NDArray[np.floating]) -> Tensor:
    if array.dtype.name not in _DTYPES:
        array = array.astype(np.float32)
    return Tensor(dtype=array.dtype.name, shape=array.shape, data=array.tobytes())


def array_from_tensor(tensor: Tensor) -> FloatArray:
    if tensor.dtype not in _DTYPES:
        raise InvalidRequest(f"a tensor's dtype is {tensor.dtype!r}; use one of {', '.join(_DTYPES)}")
    dtype, data, shape = np.dtype(_DTYPES[tensor.dtype]), tensor.data, list(tensor.shape)
    if len(data) != math.prod(shape) * dtype.itemsize:
        raise InvalidRequest(f"a {tensor.dtype} tensor of shape {shape} cannot have {len(data)} bytes")
    return np.frombuffer(data, dtype).reshape(shape).astype(np.float32, copy=False)
