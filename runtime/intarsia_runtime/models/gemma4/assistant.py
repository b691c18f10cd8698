"""Gemma 4's assistants: checkpoints of a few layers that draft from the decoder's own keys and values."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from intarsia.errors import ConfigError
from intarsia_runtime.checkpoints.checkpoint import Checkpoint
from intarsia_runtime.models.base import DecoderFamily, DraftFamily
from intarsia_runtime.models.draft_layers import Clusters, DraftLayers, DraftSpec, split_inputs
from intarsia_runtime.models.gemma4.facts import Gemma4Text
from intarsia_runtime.models.layers import Attention, Layer

_ORDER = "masked_embedding.token_ordering"
_NAMES = {
    "post_projection.weight": "output_proj.weight",
    "masked_embedding.centroids.weight": "router.weight",
}


class _Layers(Gemma4Text):
    """An assistant's files, read as a decoder's. Its layers would all borrow keys, so here none does."""

    def _layers(self, text: Mapping[str, Any]) -> tuple[Layer, ...]:
        return super()._layers({**text, "num_kv_shared_layers": 0})


class Gemma4Assistant(DraftFamily):
    name = "gemma4_assistant"

    def layers_for(self, family: DecoderFamily) -> DraftLayers:
        try:
            return _Assistant(self.checkpoint, family)
        except KeyError as error:
            raise ConfigError(f"its configuration lacks {error}") from None


class _Assistant(DraftLayers):
    name = "its assistant"

    def __init__(self, checkpoint: Checkpoint, family: DecoderFamily) -> None:
        self.checkpoint, self._own = checkpoint, _Layers(checkpoint)
        config, own, decoder = checkpoint.config, self._own.decoder, family.decoder
        width = config.get("backbone_hidden_size", 1536)
        if not isinstance(family, Gemma4Text):
            raise ConfigError("it drafts only for Gemma 4")
        if (width, own.vocab_size) != (decoder.hidden_size, decoder.vocab_size):
            raise ConfigError(
                f"it is for a width of {width} and {own.vocab_size} tokens, "
                f"and the model has {decoder.hidden_size} and {decoder.vocab_size}"
            )
        clusters = None
        if config.get("use_ordered_embeddings"):
            clusters = Clusters(
                config.get("num_centroids", 2048), config.get("centroid_intermediate_top_k", 32)
            )
            if not 0 < clusters.num_active <= clusters.count:
                raise ConfigError(f"it chooses {clusters.num_active} of {clusters.count} centroids")
        layers = tuple(replace(layer, mixer=self._borrowing(layer, family)) for layer in own.layers)
        self.spec = DraftSpec(own.hidden_size, layers, own.norm, has_own_head=True, clusters=clusters)

    def draft_weights(self) -> Iterator[tuple[str, NDArray[Any]]]:
        others = dict(self.checkpoint.tensors(("pre_projection.", "post_projection.", "masked_embedding.")))
        order = others.pop(_ORDER, None)
        if order is not None:
            if not np.array_equal(np.sort(order), np.arange(self._own.decoder.vocab_size)):
                raise ConfigError(f"its {_ORDER} does not have each token once")
            yield "token_order", order
        for name, tensor in others.items():
            yield from split_inputs(tensor) if "pre_" in name else [(_NAMES.get(name, name), tensor)]
        head = "embed_tokens.weight" if self._own.decoder.tied_head else "lm_head.weight"
        for name, tensor in self._own.decoder_weights():
            if name == head:
                yield "lm_head.weight", tensor if order is None else tensor[order]
            elif name != "embed_tokens.weight":
                yield name, tensor

    def _borrowing(self, layer: Layer, family: Gemma4Text) -> Attention:
        """From the decoder's last layer of the same kind that has keys."""
        own = layer.mixer
        assert isinstance(own, Attention)
        frequencies = self._own.rotary(1, []).frequencies[own.angles]
        for index in reversed(family.decoder.kv_pages):
            lender = family.decoder.layers[index].mixer
            if isinstance(lender, Attention) and bool(lender.window) == bool(own.window):
                lenders = family.rotary(1, []).frequencies[lender.angles]
                fits = lender.pages == own.pages and lender.num_heads >= own.num_heads
                if fits and np.allclose(frequencies, lenders, rtol=1e-3, atol=0):
                    return replace(
                        own, keys_from=index, first_angle=lender.first_angle, sees_whole_images=False
                    )
                break
        raise ConfigError("its attention does not fit the model's keys")
