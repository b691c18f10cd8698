"""fp32's results for a sample, computed from the checkpoint's tensors as they pass on their way to packing.

Every layer gets the same rows, and not the last layer's. So they may come in any order, and each is let go
as soon as it is whole.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from intarsia.tensors import FloatArray, IntArray
from intarsia_runtime.checkpoints.decoder_weights import LAYER_TABLE, weights_of
from intarsia_runtime.models.base import DecoderSpec, rope_frequencies
from intarsia_runtime.models.layers import Attention
from intarsia_worker.runners.native.balancing import Part
from intarsia_worker.runners.native.numpy_layers import Array, NumpyLayer, normalised, product

REFERENCE = "reference.npz"  # `embedded`, each of the `layers`, and `logits`
_TOKENS, _OUTPUTS = 12, 2048


@dataclass(frozen=True)
class Sample:
    token_ids: IntArray
    rows: FloatArray  # what each layer and the head are given
    angles: FloatArray
    outputs: slice  # of the head, those that are compared

    @classmethod
    def of(cls, spec: DecoderSpec) -> "Sample":
        """NumPy's older generator gives the same numbers in every release."""
        random = np.random.RandomState(0)
        places = np.arange(_TOKENS, dtype=np.float32)[:, None]
        return cls(
            random.randint(0, spec.vocab_size, _TOKENS, np.int32),
            random.standard_normal((_TOKENS, spec.hidden_size)).astype(np.float32),
            places * rope_frequencies(spec.rope_base, spec.rotary_size),
            slice(None, None, -(-spec.num_outputs // _OUTPUTS)),
        )


def with_reference(parts: Iterable[Part], spec: DecoderSpec, folder: Path) -> Iterator[Part]:
    """The same parts. After the last, `folder` has the reference."""
    reference = _Reference(spec)
    for part in parts:
        reference.take(*part)
        yield part
    reference.save(folder / REFERENCE)


class _Reference:
    def __init__(self, spec: DecoderSpec) -> None:
        self._spec, self._sample = spec, Sample.of(spec)
        self._layers = [NumpyLayer(layer, self._sample.angles) for layer in spec.layers]
        self._weights = weights_of(spec)
        self._arrived: dict[str, dict[int, Array]] = defaultdict(dict)  # parts, by their first row
        # A layer's own input comes from tensors that all layers share, so that part waits for the end.
        early = (name.partition(".")[0] for name in self._weights if "." in name and ".own_" not in name)
        self._missing = Counter(map(int, early))
        self._streams: dict[int, Array] = {}
        self._others: dict[str, Array] = {}

    @np.errstate(all="ignore")
    def take(self, name: str, rows: slice, tensor: Array) -> None:
        if name == "head" or (name == "embedding" and self._spec.tied_head):
            self._others["head"] = tensor[self._sample.outputs].copy()
        if name in ("embedding", LAYER_TABLE):
            self._others[name] = tensor[self._sample.token_ids].astype(np.float32)
        elif name == "norm":
            self._others[name] = tensor.astype(np.float32)
        elif name != "head":
            self._arrived[name][rows.start] = tensor
            if len(self._arrived[name]) == len(self._weights[name].parts):
                index, _, kind = name.partition(".")
                parts = self._arrived.pop(name)
                self._layers[int(index)].weights[kind] = [parts[start] for start in sorted(parts)]
                self._missing[int(index)] -= not kind.startswith("own_")
                self._run_whole_layers()

    def _run_whole_layers(self) -> None:
        for index, each in enumerate(self._layers):
            if self._missing[index] or index in self._streams:
                continue
            if isinstance(mixer := each.layer.mixer, Attention) and mixer.keys_from is not None:
                if mixer.keys_from not in self._streams:
                    continue
                each.keys_and_values = self._layers[mixer.keys_from].keys_and_values
            mixing, mlp = each.layer.parts[:2]
            self._streams[index] = each.add(*mlp, each.add(*mixing, self._sample.rows))
            each.weights = {name: x for name, x in each.weights.items() if name.startswith(("own_", "scale"))}

    @np.errstate(all="ignore")
    def save(self, path: Path) -> None:
        spec, others = self._spec, self._others
        embedded = others["embedding"] * spec.embedding_scale
        if spec.own_input:
            tables = np.split(others[LAYER_TABLE], len(spec.layers), axis=1)
            for index, each in enumerate(self._layers):
                each.embedded, each.table_rows = embedded, tables[index]
                self._streams[index] = each.add(*each.layer.parts[2], self._streams[index])
        logits = product(normalised(self._sample.rows, spec.norm) * others["norm"], others["head"])
        if cap := spec.logit_cap:
            logits = cap * np.tanh(logits / cap)
        layers = [self._streams[index] for index in range(len(spec.layers))]
        np.savez(path, embedded=embedded, layers=layers, logits=logits)
