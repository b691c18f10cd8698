"""Draft layers' weights, packed apart from the decoder's. They are few, so they always have 8 bits."""

from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from intarsia_runtime.artifacts import load_artifact
from intarsia_runtime.checkpoints.decoder_weights import draft_weights_of, parts_of
from intarsia_runtime.kernels.formats import pack_weights
from intarsia_runtime.kernels.memory import Layout, create_arrays, map_arrays
from intarsia_runtime.models.base import DecoderSpec
from intarsia_runtime.models.draft_layers import DraftLayers, DraftSpec
from intarsia_worker.runners.native.packing import layout_entry, pack_part

_FILE = "weights.bin"


def load_draft_weights(layers: DraftLayers, decoder: DecoderSpec, cache_dir: Path) -> dict[str, NDArray[Any]]:
    def read(folder: Path) -> dict[str, NDArray[Any]]:
        return map_arrays(folder / _FILE, _layout(layers.spec, decoder))

    depends_on = {"weights": layers.checkpoint.fingerprint, "layers": layers.spec, "decoder": decoder}
    builder = f"{__name__}:build"
    return load_artifact(read, cache_dir, "native-draft-layers", depends_on, builder, layers, decoder)[1]


def build(folder: Path, layers: DraftLayers, decoder: DecoderSpec) -> None:
    weights = draft_weights_of(layers.spec, decoder)
    with create_arrays(folder / _FILE, _layout(layers.spec, decoder)) as arrays:
        for name, rows, tensor in parts_of(weights, layers.draft_weights()):
            pack_part(pack_weights, arrays, name, weights[name], rows.start, tensor)


def _layout(spec: DraftSpec, decoder: DecoderSpec) -> Layout:
    return {
        name: layout_entry(weight, 8 if len(weight.shape) == 2 else None, is_kept=False)
        for name, weight in draft_weights_of(spec, decoder).items()
    }
