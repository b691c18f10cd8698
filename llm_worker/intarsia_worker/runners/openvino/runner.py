"""The OpenVINO runner. It imports no torch."""

import math
from typing import Any

import numpy as np

from intarsia.settings import Settings
from intarsia.tensors import FloatArray
from intarsia_runtime.backends import Unsupported
from intarsia_runtime.cpu import cpu_name
from intarsia_runtime.models.base import DecoderFamily
from intarsia_runtime.models.layers import state_floats
from intarsia_runtime.openvino_runtime import (
    check_openvino_device,
    import_openvino,
    openvino_cpu_options,
    openvino_spare_bytes,
)
from intarsia_worker.runners.base import Runner, StepBatch
from intarsia_worker.runners.memory import untouched_zeros
from intarsia_worker.runners.openvino.sources import ExportedDecoder, OptimumDecoder
from intarsia_worker.runners.pools import HostPool
from intarsia_worker.runners.sizing import size_pool

ov = import_openvino()

# Fixed by each plug-in's kernels. A cache's shape cannot tell: scales may lengthen any of its axes.
_BLOCK_SIZES = {"CPU": 32, "GPU": 16}
_FIRST_ROW = np.zeros(1, np.int32)


class OpenVinoRunner(Runner):
    name = "openvino"

    def __init__(self, family: DecoderFamily, settings: Settings) -> None:
        if state_floats(family.decoder.layers):
            raise Unsupported(f"it cannot run the recurrent layers of {family.name}; use native or torch")
        if family.decoder.has_experts:
            raise Unsupported(f"it cannot run the experts of {family.name}; use native or torch")
        if not family.decoder.has_plain_attention or family.decoder.embedding_scale != 1:
            raise Unsupported(f"it cannot run the layers of {family.name}; use native or torch")
        core = ov.Core()
        device = check_openvino_device(core, settings)
        on_cpu = device == "CPU"
        self._spec = family.decoder
        source_class = OptimumDecoder if family.checkpoint.holds_only_ir else ExportedDecoder
        self._source = source_class(core, family, settings)
        self.device, self.precision = device.lower(), self._source.precision
        self.block_size = _BLOCK_SIZES[device[:3]]
        self.compiled = core.compile_model(
            self._source.read_model(), device, _options(settings, self.precision)
        )
        self._request = self.compiled.create_infer_request()

        ports = {port.get_any_name(): port for port in self.compiled.inputs}
        caches = [ports.pop(name) for name in list(ports) if name.startswith(("key_cache.", "value_cache."))]
        self._ports = {name: (port, port.get_element_type().to_dtype()) for name, port in ports.items()}
        blocks = [[axis.get_length() for axis in list(port.get_partial_shape())[1:]] for port in caches]
        sizes = [
            math.prod(block) * port.get_element_type().size
            for port, block in zip(caches, blocks, strict=True)
        ]
        spare = None if on_cpu else openvino_spare_bytes(core, settings)
        self.num_blocks, _ = size_pool(settings, family.decoder, sum(sizes), self.block_size, spare)
        self.kv_type: str = caches[0].get_element_type().get_type_name()
        # Quantised keys share scales across a block, so rejected tokens would leave a mark on accepted ones.
        self.can_speculate = caches[0].get_element_type().is_real()
        self._pool = []  # a request does not keep the arrays alive
        arrays = []
        for port, block, size in zip(caches, blocks, sizes, strict=True):
            element, shape = port.get_element_type(), ov.Shape([self.num_blocks, *block])
            if on_cpu:
                arrays.append(untouched_zeros((self.num_blocks, size), np.uint8))
                tensor = ov.Tensor(arrays[-1].reshape(-1), shape, element)
            else:
                tensor = core.get_default_context(device).create_tensor(element, shape, {})
            self._pool.append(tensor)
            self._request.set_tensor(port.get_any_name(), tensor)
        if on_cpu:
            computed_in = self.compiled.get_property("INFERENCE_PRECISION_HINT").get_type_name()
            self.pool = HostPool((ov.get_version(), cpu_name(), computed_in, self.kv_type), arrays)

    def logits(self, batch: StepBatch) -> FloatArray:
        embeds = self._source.embed(batch.token_ids)
        if len(batch.splice_rows):
            embeds[batch.splice_rows] = batch.splice_values[:, : self._spec.hidden_size]
        inputs = {
            "inputs_embeds": embeds,
            "position_ids": batch.positions[0],
            "past_lens": batch.past_lens,
            "subsequence_begins": batch.token_starts,
            "block_indices": batch.block_ids,
            "block_indices_begins": batch.block_starts,
            "max_context_len": np.array((batch.past_lens + np.diff(batch.token_starts)).max()),
            # A product with no rows is not something that every plug-in accepts.
            "logit_rows": batch.logit_rows if len(batch.logit_rows) else _FIRST_ROW,
            **self._source.inputs(batch),
        }
        arrays = [np.require(inputs[name], dtype, ("C", "W")) for name, (_, dtype) in self._ports.items()]
        for (port, _), array in zip(self._ports.values(), arrays, strict=True):
            self._request.set_tensor(port, ov.Tensor(array, shared_memory=array.ndim > 0))
        self._request.infer(share_outputs=True)
        logits: FloatArray = self._request.get_tensor("logits").data[: len(batch.logit_rows), 0]
        return logits


def _options(settings: Settings, weights: str) -> dict[str, Any]:
    is_exact = "fp32" in (weights, settings.precision) or settings.kv_precision == "f32"
    # Not u8: its keys share scales across a block, so an answer would depend on how the prompt was chunked.
    kv_type = "f32" if is_exact else "f16"
    options: dict[str, Any] = {
        "PERFORMANCE_HINT": "LATENCY",
        "KV_CACHE_PRECISION": kv_type if settings.kv_precision == "auto" else settings.kv_precision,
    }
    if is_exact:  # or it would compute in 16 bits wherever the hardware can
        options["INFERENCE_PRECISION_HINT"] = "f32"
    if settings.openvino_device == "CPU":
        options |= openvino_cpu_options(settings)
    return options
