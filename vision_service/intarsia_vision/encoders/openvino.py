"""The tower as OpenVINO IR, on a CPU or an Intel GPU. Once it is exported, nothing here needs torch."""

from intarsia.settings import Settings
from intarsia_runtime.artifacts import load_artifact
from intarsia_runtime.checkpoints import optimum_ir
from intarsia_runtime.cpu import cpu_flags
from intarsia_runtime.devices import DeviceProfile
from intarsia_runtime.models.base import TowerFamily
from intarsia_runtime.models.text_tower import Tower
from intarsia_runtime.openvino_runtime import check_openvino_device, import_openvino, openvino_cpu_options
from intarsia_vision.encoders.base import Embeddings, Encoder, Inputs, batch_size, identity_of

_WEIGHTS = {"fp32": "fp32", "fp16": "fp16", "bf16": "fp16", "int8": "int8"}


class OpenVINOEncoder(Encoder):
    name = "openvino"

    def __init__(self, family: Tower, settings: Settings, profile: DeviceProfile) -> None:
        openvino = import_openvino()
        core = openvino.Core()
        target = check_openvino_device(core, settings)
        self.device = target.lower()
        self.max_batch = batch_size(family, settings, self.on_cpu)
        if family.checkpoint.holds_only_ir and isinstance(family, TowerFamily):
            model = optimum_ir.read_tower(core, family)
            self.precision = optimum_ir.precision_of(model, settings, "vision tower")
            compiled = core.compile_model(model, target, self._options(settings))
        else:
            automatic = "int8" if self.on_cpu else "fp16"
            # Four bits are too few for a tower.
            instead = {"auto": automatic, "int6": "int8", "int4": "int8"}
            self.precision = instead.get(settings.precision, settings.precision)
            options, weights = self._options(settings), _WEIGHTS[self.precision]
            self.environment = (openvino.__version__, sorted(cpu_flags()), options)
            depends_on = {
                **identity_of(family),
                "weights": weights,
                "openvino": openvino.__version__,
            }
            self.artifact, compiled = load_artifact(
                lambda folder: core.compile_model(core.read_model(folder / "tower.xml"), target, options),
                settings.cache_dir,
                "tower-openvino",
                depends_on,
                "intarsia_vision.encoders.export:export_openvino",
                family,
                weights,
            )
        self._request = compiled.create_infer_request()

    def close(self) -> None:
        del self._request

    def run(self, inputs: Inputs) -> Embeddings:
        embeddings: Embeddings = self._request.infer(dict(inputs), share_outputs=False)[0]
        return embeddings

    def _options(self, settings: Settings) -> dict[str, object]:
        options: dict[str, object] = {"PERFORMANCE_HINT": "LATENCY"}
        # Unless told, OpenVINO computes in 16 bits where the device is quicker at that: bf16, AMX, Arm, GPUs.
        if self.precision == "fp32":
            options |= {"INFERENCE_PRECISION_HINT": "f32", "EXECUTION_MODE_HINT": "ACCURACY"}
        if self.on_cpu:
            options |= openvino_cpu_options(settings)
            options["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 0  # int8 activations cost a tower its accuracy
        return options
