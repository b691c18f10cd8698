"""The two kinds of stateful decoder IR, and what each needs beside the paging inputs."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from intarsia.errors import ConfigError
from intarsia.settings import Settings
from intarsia.tensors import FloatArray, IntArray
from intarsia_runtime.artifacts import load_artifact
from intarsia_runtime.checkpoints import optimum_ir
from intarsia_runtime.models.base import DecoderFamily
from intarsia_runtime.openvino_runtime import import_openvino
from intarsia_worker.runners.base import StepBatch

ov = import_openvino()

_TABLE_TYPES = {".float32": np.float32, ".float16": np.float16, ".bfloat16": ml_dtypes.bfloat16}


class DecoderSource(ABC):
    precision: str  # of the weights

    @abstractmethod
    def read_model(self) -> Any:
        """The IR with paged attention, and a `logit_rows` input that picks the rows of its output."""

    @abstractmethod
    def embed(self, token_ids: IntArray) -> FloatArray: ...

    @abstractmethod
    def inputs(self, batch: StepBatch) -> dict[str, NDArray[Any]]:
        """The inputs that carry positions and deep-stack features."""


class ExportedDecoder(DecoderSource):
    """The project's own export, made on first use."""

    def __init__(self, core: Any, family: DecoderFamily, settings: Settings) -> None:
        self._core, self._family, self._cache_dir = core, family, settings.cache_dir
        self.precision = "int8" if settings.precision == "auto" else settings.precision
        self._table: NDArray[Any] = np.empty(0)

    def read_model(self) -> Any:
        model = self._load()
        for node in model.get_ops():
            if node.get_type_name() == "Constant" and node.get_element_type() in (ov.Type.f16, ov.Type.bf16):
                for reader in node.output(0).get_target_inputs():
                    if reader.get_node().get_type_name() == "Convert":
                        # Keeps the weight narrow in memory. Set from Python, the mark is not saved in IR.
                        reader.get_node().get_rt_info()["decompression_0"] = ""
        ov._offline_transformations.paged_attention_transformation(model)
        return model

    def embed(self, token_ids: IntArray) -> FloatArray:
        return self._table[token_ids].astype(np.float32)

    def inputs(self, batch: StepBatch) -> dict[str, NDArray[Any]]:
        spec, angles = self._family.decoder, batch.rope_angles[:, None]
        inputs = {
            "cos": np.cos(angles),
            "sin": np.sin(angles),
            "query_scales": batch.query_scales[:, None, None],
        }
        for layer in range(spec.deepstack_layers):
            added = np.zeros((len(angles), 1, spec.hidden_size), np.float32)
            if len(batch.splice_rows):
                added[batch.splice_rows, 0] = np.hsplit(batch.splice_values, 1 + spec.deepstack_layers)[
                    1 + layer
                ]
            inputs[f"deepstack.{layer}"] = added
        return inputs

    def _load(self) -> Any:
        depends_on = {
            "checkpoint": self._family.checkpoint.fingerprint,
            "decoder": self._family.decoder,
            "weights": self.precision,
            "openvino": ov.get_version(),
        }
        builder = "intarsia_worker.runners.openvino.export:export"
        return load_artifact(
            self._read, self._cache_dir, "openvino-decoder", depends_on, builder, self._family, self.precision
        )[1]

    def _read(self, folder: Path) -> Any:
        spec, table = self._family.decoder, next(folder.glob("embedding.*"))
        shape = (spec.vocab_size, spec.hidden_size)
        self._table = np.asarray(np.memmap(table, _TABLE_TYPES[table.suffix], "r", shape=shape))
        return self._core.read_model(folder / "decoder.xml")


class OptimumDecoder(DecoderSource):
    """IR that Optimum exported. It computes its own rotation from positions."""

    def __init__(self, core: Any, family: DecoderFamily, settings: Settings) -> None:
        self._spec = family.decoder
        self._model = optimum_ir.read_part(core, family, "language")
        self.precision = optimum_ir.precision_of(self._model, settings, "decoder")
        if not self._model.get_sinks():
            raise ConfigError(
                f"the IR of {settings.model} is not stateful; export it without --disable-stateful"
            )
        table = optimum_ir.read_part(core, family, "text_embeddings")
        options = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1, "ENABLE_CPU_PINNING": False}
        self._look_up = core.compile_model(table, "CPU", options).create_infer_request()

    def read_model(self) -> Any:
        model, self._model = self._model, None
        ov._offline_transformations.paged_attention_transformation(model)
        head = model.output("logits").get_node()
        while head.get_type_name() != "MatMul":
            head = head.input_value(0).get_node()
        rows = ov.opset13.parameter([-1], ov.Type.i32, name="logit_rows")
        rows.output(0).get_tensor().set_names({"logit_rows"})
        picked = ov.opset13.gather(head.input_value(0), rows, ov.opset13.constant(0))
        head.input(0).replace_source_output(picked.output(0))
        model.add_parameters([rows])
        model.validate_nodes_and_infer_types()
        return model

    def embed(self, token_ids: IntArray) -> FloatArray:
        rows: FloatArray = self._look_up.infer([token_ids[None].astype(np.int64)])[0][0]
        return rows

    def inputs(self, batch: StepBatch) -> dict[str, NDArray[Any]]:
        positions = batch.positions
        inputs: dict[str, NDArray[Any]] = {"position_ids": positions if len(positions) > 1 else positions[0]}
        if layers := self._spec.deepstack_layers:
            # Every token gets a row, mostly of zeros: the graph cannot take an empty selection.
            added = np.zeros((len(batch.token_ids), 1 + layers, self._spec.hidden_size), np.float32)
            added[batch.splice_rows] = batch.splice_values.reshape(-1, *added.shape[1:])
            inputs["deepstack_visual_embeds"] = added[:, 1:].transpose(1, 0, 2)
            inputs["visual_pos_masks"] = np.ones((len(added), 1), np.bool_)
        return inputs
