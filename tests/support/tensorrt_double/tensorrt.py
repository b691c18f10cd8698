"""A double of the part of TensorRT that the encoder uses, over ONNX Runtime and host memory.

It tests the encoder's own logic, and says nothing about TensorRT. Its names are checked against the
real bindings. TENSORRT_DOUBLE_FAULT names a call that fails the way the real one does.
"""

import ctypes
import enum
import math
import os
import pickle
import signal
from pathlib import Path

import numpy as np
import onnxruntime

__version__ = "11.4.0"
float32, float16, bfloat16 = "tensor(float)", "tensor(float16)", "tensor(bfloat16)"

_NUMPY = {float32: np.float32, float16: np.float16, "tensor(uint8)": np.uint8, "tensor(int32)": np.int32}


def _fails(call):
    return os.environ.get("TENSORRT_DOUBLE_FAULT") == call


def _session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(model, options)


def _at(address, dtype, shape):
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.frombuffer((ctypes.c_char * size).from_address(address), dtype).reshape(shape)


class NetworkDefinitionCreationFlag(enum.IntEnum):
    STRONGLY_TYPED = 1


class BuilderFlag(enum.IntEnum):
    TF32 = 1


class Logger:
    WARNING = 2

    def __init__(self, severity):
        pass


class Builder:
    def __init__(self, logger):
        if _fails("Builder"):
            raise TypeError("pybind11::init(): factory function returned nullptr")

    def create_network(self, flags):
        assert flags == 1 << NetworkDefinitionCreationFlag.STRONGLY_TYPED
        return None if _fails("create_network") else INetworkDefinition()

    def create_builder_config(self):
        return None if _fails("create_builder_config") else IBuilderConfig()

    def create_optimization_profile(self):
        return None if _fails("create_optimization_profile") else IOptimizationProfile()

    def build_serialized_network(self, network, config):
        if _fails("crash"):
            os.kill(os.getpid(), signal.SIGKILL)
        if _fails("build_serialized_network"):
            return None
        config._timings._data += b"timed;"
        return pickle.dumps((network._model, config._ranges))


class INetworkDefinition:
    @property
    def num_inputs(self):
        return len(self._inputs)

    def get_input(self, index):
        return self._inputs[index]


class OnnxParser:
    num_errors = 1

    def __init__(self, network, logger):
        self._network = network

    def parse_from_file(self, path):
        self._network._model = Path(path).read_bytes()
        self._network._inputs = _session(path).get_inputs()
        return not _fails("parse_from_file")

    def get_error(self, index):
        return "UNSUPPORTED_NODE"


class IOptimizationProfile:
    def __init__(self):
        self._ranges = {}

    def set_shape(self, name, least, usual, greatest):
        if not all(a <= b <= c for a, b, c in zip(least, usual, greatest, strict=True)):
            raise ValueError("inconsistent shapes")
        self._ranges[name] = (least, greatest)


class ITimingCache:
    def __init__(self, data):
        self._data = data

    def serialize(self):
        return None if _fails("serialize") else self._data


class IBuilderConfig:
    def clear_flag(self, flag):
        pass

    def add_optimization_profile(self, profile):
        self._ranges = profile._ranges
        return -1 if _fails("add_optimization_profile") else 0

    def create_timing_cache(self, data):
        return None if _fails("create_timing_cache") or data.replace(b"timed;", b"") else ITimingCache(data)

    def set_timing_cache(self, cache, ignore_mismatch):
        self._timings = cache
        return not _fails("set_timing_cache")


class Runtime:
    def __init__(self, logger):
        pass

    def deserialize_cuda_engine(self, plan):
        return None if _fails("deserialize_cuda_engine") else ICudaEngine(*pickle.loads(plan))


class ICudaEngine:
    def __init__(self, model, ranges):
        self._session, self._ranges = _session(model), ranges
        self._types = {
            port.name: port.type for port in self._session.get_inputs() + self._session.get_outputs()
        }

    @property
    def num_io_tensors(self):
        return len(self._types)

    def get_tensor_name(self, index):
        return list(self._types)[index]

    def get_tensor_dtype(self, name):
        return self._types[name]

    def create_execution_context(self):
        return None if _fails("create_execution_context") else IExecutionContext(self)


class IExecutionContext:
    def __init__(self, engine):
        self._engine, self._shapes, self._addresses = engine, {}, {}

    def set_input_shape(self, name, shape):
        least, greatest = self._engine._ranges[name]
        self._shapes[name] = shape
        fits = all(a <= b <= c for a, b, c in zip(least, shape, greatest, strict=True))
        return fits and not _fails("set_input_shape")

    def get_tensor_shape(self, name):
        return self._run(lambda name, dtype, shape: np.zeros(shape, dtype)).shape

    def set_tensor_address(self, name, address):
        self._addresses[name] = address
        return not _fails("set_tensor_address")

    def execute_async_v3(self, stream):
        assert stream, "the default stream"
        result = self._run(lambda name, dtype, shape: _at(self._addresses[name], dtype, shape))
        factor = np.nan if _fails("nan") else -1 if _fails("wrong") else 1
        _at(self._addresses["embeddings"], result.dtype, result.shape)[:] = result * factor
        return not _fails("execute_async_v3")

    def _run(self, read):
        types = self._engine._types
        inputs = {name: read(name, _NUMPY[types[name]], shape) for name, shape in self._shapes.items()}
        return self._engine._session.run(None, inputs)[0]
