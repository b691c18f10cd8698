"""A checkpoint's draft layers on the kernels, in the decoder's own KV pool.

Layers that keep keys get pages at the end of each block, which every step fills. A token's keys there follow
from its embedding and the output before it, so they depend on no later token, and are shared with the block.
The output before a chunk comes from the end of the state slot, and so with every snapshot.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from intarsia.errors import ConfigError
from intarsia.settings import Settings
from intarsia.tensors import FloatArray
from intarsia_runtime.kernels.attention import PagedKernels
from intarsia_runtime.kernels.formats import GROUP, Matrix, padded
from intarsia_runtime.kernels.library import Library
from intarsia_runtime.kernels.memory import Scratch, allocate
from intarsia_runtime.kernels.products import Finish
from intarsia_runtime.kernels.program import Argument
from intarsia_runtime.kernels.rows import layer_norm, rms_norm
from intarsia_runtime.models.base import DecoderFamily, DecoderSpec
from intarsia_runtime.models.draft_layers import DraftLayers, DraftSpec
from intarsia_runtime.models.layers import Attention
from intarsia_worker.runners.base import NO_SLOT
from intarsia_worker.runners.native.draft_packing import load_draft_weights
from intarsia_worker.runners.native.step import Step

log = logging.getLogger(__name__)

_ROWS_PER_TASK = 8
_HEAD_PARTS = 16  # a guess reads the first of them, as many as it needs

Arrays = dict[str, NDArray[Any]]
Values = dict[str, int | NDArray[Any]]
Run = Callable[[Step, Arrays, Values, Scratch], None]  # `Arrays` have a row for each token


class _DraftStep(Step):
    """Starts empty. The methods that add to its program return it."""

    def join(self, spec: DraftSpec, width: int) -> "_DraftStep":
        """From "embedded" and "earlier", of `width` values, to "hidden"."""
        for name, finish in (("embedded", Finish.STORE), ("earlier", Finish.ADD)):
            row: dict[str, Argument] = {"source": name, "picks": None, "width": padded(width), "size": width}
            row |= {"out": self._records("records", width), "rows": "tokens"}
            if norm := spec.input_norm:
                gains = self._weights[f"{name}_norm"]
                self.program.add(rms_norm, "tokens", _ROWS_PER_TASK, **row, weight=gains, eps=norm.eps)
            else:
                self.program.add(layer_norm, "tokens", _ROWS_PER_TASK, **row, affine=None, eps=0.0)
            self._multiply("records", name, finish, "hidden")
        return self

    def store_keys(self) -> "_DraftStep":
        """Of the last layer, and nothing else of it: no later layer needs its output."""
        index, layer = len(self._spec.layers) - 1, self._spec.layers[-1]
        attention, name = layer.mixer, f"{index}.qkv"
        assert isinstance(attention, Attention)
        queries = attention.num_heads * padded(attention.head_size) // GROUP
        self._weights = {**self._weights, name: self._weights[name][queries:]}
        self._normalise(layer.mixer_norm, f"{index}.mixer_norm")
        self._project(replace(attention, num_heads=0), index)
        return self

    def pass_layers(self, spec: DraftSpec) -> "_DraftStep":
        for index, layer in enumerate(spec.layers, len(self._spec.layers) - len(spec.layers)):
            self._layer(layer, index)
        return self

    def give(self, **matrices: str) -> "_DraftStep":
        """By the name of each result, the matrix that makes it of the normalised stream."""
        if matrices:
            self._normalise(self._spec.norm, "norm")
        for out, matrix in matrices.items():
            self._multiply("records", matrix, Finish.STORE, out)
        return self

    def score(self, head: Matrix) -> "_DraftStep":
        self._weights = {**self._weights, "head": head}
        return self.give(draft_logits="head")

    def _reach(self, attention: Attention) -> dict[str, Argument]:
        reach = super()._reach(attention)
        # A sequence's first token has no output before it, so the oldest key is the second token's.
        return reach | {"positions": "ones", "window": 1} if attention.state else reach


class NativeDraftLayers:
    def __init__(self, layers: DraftLayers, decoder: DecoderSpec, outer: Arrays, cache_dir: Path) -> None:
        """`outer` are the decoder's weights. Raises ConfigError."""
        spec = self.spec = layers.spec
        if spec.clusters and decoder.vocab_size % (spec.clusters.count * GROUP):
            raise ConfigError(f"its clusters of tokens are not multiples of {GROUP}")
        self.whole = decoder.followed_by(spec)
        self.state_floats = padded(decoder.hidden_size) if spec.keeps_keys else 0
        self._decoder, self._gains = decoder, outer["norm"]
        self._weights = {"head": outer["head"], **load_draft_weights(layers, decoder, cache_dir)}
        self._scratch = Scratch()

    @classmethod
    def of(cls, family: DecoderFamily, settings: Settings, outer: Arrays) -> "NativeDraftLayers | None":
        """The family's own. If they will not load, the decoder goes on without them."""
        if not (layers := family.draft_layers) or not settings.speculative_tokens:
            return None
        if settings.draft_model != "auto":
            return None
        try:
            return cls(layers, family.decoder, outer, settings.cache_dir)
        except ConfigError as error:
            log.warning("the model does not draft with %s: %s", layers.name, error.message)
            return None

    def attach(self, library: Library, pool: NDArray[Any], paged: PagedKernels, states: FloatArray) -> None:
        spec, width, weights = self.spec, self._decoder.hidden_size, self._weights
        step = partial(_DraftStep, library, self.whole, weights, pool, paged, states, {}, range(0))
        results, head = {"draft_outputs": "output"} if spec.has_own_head else {}, weights["head"]
        if clusters := spec.clusters:
            results["draft_scores"] = "router"
            self._clusters = head.view(np.int8).reshape(clusters.count, -1)
            self._members = weights["token_order"].astype(np.int32).reshape(clusters.count, -1)
            self._chosen = allocate((clusters.num_active, self._clusters.shape[1]), np.int8)
            heads = [self._chosen.reshape(-1).view(head.dtype)]
        else:
            heads = [head[: -(-len(head) * part // _HEAD_PARTS)] for part in range(1, _HEAD_PARTS + 1)]
        self._head_steps = {len(each) * GROUP: step().score(each) for each in heads}  # by their outputs
        self._guess_step = step().join(spec, width).pass_layers(spec).give(**results)
        if spec.keeps_keys:
            self._keys_step = step().join(spec, width).store_keys()
            self._carried = states[:, -self.state_floats :]

    def outputs_of(self, hidden: FloatArray) -> FloatArray:
        """The decoder's, given its stream after the last layer."""
        return _normalised(hidden, self._decoder.hidden_size, self._decoder.norm.eps, self._gains)

    def follow(self, run: Run, rows: Arrays, values: Mapping[str, Any]) -> None:
        """Writes the keys of a step that the decoder has just run."""
        outputs, earlier = self.outputs_of(rows["hidden"]), np.empty_like(rows["hidden"])
        sources, saves = values["sources"], values["saves"]
        earlier[1:] = outputs[:-1]
        earlier[values["token_starts"][:-1]] = np.where(
            sources[:, None] == NO_SLOT, 0, self._carried[sources]
        )
        self._carried[saves[saves != NO_SLOT]] = outputs[saves != NO_SLOT]
        rows = rows | {"earlier": earlier, "hidden": self._stream(len(earlier))}
        run(self._keys_step, rows, dict(values), self._scratch)

    def guess(
        self, run: Run, rows: Arrays, values: Values, earlier: FloatArray, reach: int | None
    ) -> tuple[FloatArray, FloatArray]:
        """As `Runner.guess`. `rows["hidden"]` has the tokens' embeddings."""
        spec, count, vocab_size = self.spec, len(earlier), self._decoder.vocab_size
        rows = rows | {"embedded": rows["hidden"], "earlier": earlier, "hidden": self._stream(count)}
        rows |= {"ones": np.ones(count, np.int32), "draft_outputs": (outputs := np.empty_like(earlier))}
        if spec.clusters:
            rows["draft_scores"] = self._scratch.take("draft_scores", count, padded(spec.clusters.count))
        run(self._guess_step, rows, values, self._scratch)
        if not spec.has_own_head:
            outputs = _normalised(rows["hidden"], spec.hidden_size, spec.norm.eps, self._weights["norm"])
        logits = self._scratch.take("logits", count, vocab_size)
        logits.fill(-np.inf)
        if spec.clusters:
            for index, row in enumerate(logits):
                self._score_best_clusters(
                    run, {name: each[index : index + 1] for name, each in rows.items()}, row
                )
        else:
            width = next(width for width in self._head_steps if width >= (reach or vocab_size))
            logits[:, :width] = self._score(run, rows, width)[:, :vocab_size]
        return logits, outputs

    def _score_best_clusters(self, run: Run, row: Arrays, logits: FloatArray) -> None:
        count, num_active = len(self._clusters), len(self._chosen)
        best = np.argpartition(row["draft_scores"][0, :count], -num_active)[-num_active:]
        self._clusters.take(best, 0, self._chosen, "clip")  # in any other mode, it copies twice
        token_ids = self._members[best].ravel()
        logits[token_ids] = self._score(run, row, len(token_ids))[0]

    def _score(self, run: Run, rows: Arrays, width: int) -> FloatArray:
        count = len(rows["hidden"])
        scored = self._scratch.take("scored", count * width, 1).reshape(count, width)
        run(self._head_steps[width], rows | {"draft_logits": scored}, {}, self._scratch)
        return scored

    def _stream(self, count: int) -> FloatArray:
        return self._scratch.take("hidden", count, padded(self.spec.hidden_size))


def _normalised(rows: FloatArray, size: int, eps: float, gains: FloatArray) -> FloatArray:
    """Rows and gains are padded with zeros."""
    normalised: FloatArray = rows * gains
    normalised /= np.sqrt(np.einsum("rv,rv->r", rows, rows) / size + eps)[:, None]
    return normalised
