"""The Torch runner."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from intarsia.errors import ConfigError
from intarsia.settings import Settings
from intarsia.tensors import FloatArray
from intarsia_runtime.cpu import allowed_cores
from intarsia_runtime.devices import (
    DeviceProfile,
    avoid_cudnn_attention,
    encoder_reserve_bytes,
    resolve_device,
)
from intarsia_runtime.models.base import DecoderFamily, DecoderSpec
from intarsia_worker.engine.sampler import Draw, Sampled
from intarsia_worker.runners.base import NO_SLOT, Runner, StateMoves, StepBatch
from intarsia_worker.runners.sizing import kv_block_bytes, size_pool, state_slot_bytes
from intarsia_worker.runners.torch.attention_choice import AttentionKind, choose_attention
from intarsia_worker.runners.torch.model import PagedModel, load_decoder
from intarsia_worker.runners.torch.paging import BLOCK_SIZE
from intarsia_worker.runners.torch.pool import TorchPool
from intarsia_worker.runners.torch.portable_attention import LONGEST_FUSED, PortableAttention
from intarsia_worker.runners.torch.sampling import sample_on_device
from intarsia_worker.runners.torch.static_decode import StaticDecode

DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class TorchRunner(Runner):
    name = "torch"
    block_size = BLOCK_SIZE

    def __init__(
        self, family: DecoderFamily, settings: Settings, profile: DeviceProfile | None = None
    ) -> None:
        self._profile = profile = profile or resolve_device(settings)
        self.device = profile.label
        self.precision = profile.float_precision(settings.precision)
        spec, dtype = family.decoder, DTYPES[self.precision]
        if self.precision == "fp16" and not spec.fits_fp16:
            raise ConfigError(f"the values of {family.name} overflow fp16; use --precision bf16 or fp32")
        self._longest_context = min(settings.max_model_len or spec.max_positions, spec.max_positions)
        self._most_rows = min(
            settings.max_step_tokens, settings.max_sequences * (1 + settings.speculative_tokens)
        )
        self.static_decode: StaticDecode | None = None
        if profile.is_cpu:
            torch.set_num_threads(settings.threads or allowed_cores())
        avoid_cudnn_attention()
        wants_graphs = settings.graphs and profile.has_graphs and not spec.has_experts
        block_bytes = kv_block_bytes(spec, BLOCK_SIZE, dtype.itemsize)
        try:
            with torch.inference_mode(), profile.selected():
                decoder = load_decoder(family, dtype, torch.device(profile.torch_device))
                self.attention: AttentionKind = PortableAttention
                if spec.has_plain_attention:
                    self.attention = choose_attention(profile, spec.attention, dtype)
                self._model = PagedModel(decoder, self.attention)
                spare = None if profile.is_cpu else self._spare_bytes(settings, wants_graphs) - block_bytes
                self.num_blocks, self.num_states = size_pool(settings, spec, block_bytes, BLOCK_SIZE, spare)
                # The last block takes the static path's padding.
                self._model.allocate_pool(self.num_blocks + 1, self.num_states)
                self.pool = TorchPool(self._model, profile.name)
                if wants_graphs:
                    self.use_static_decode()
        except torch.OutOfMemoryError:
            raise ConfigError(
                f"{profile.name} has too little free memory for this model in {self.precision}; "
                "free some, or lower --max-step-tokens or --max-model-len"
            ) from None

    def use_static_decode(self) -> None:
        context = min(self._longest_context, self.num_blocks * BLOCK_SIZE)
        self.static_decode = StaticDecode(
            self._model, self._profile, self._most_rows, context, self.num_blocks
        )
        # A graph takes recurrent state one token on, and a draft is not worth the launches of an eager step.
        self.can_speculate = not (self.num_states and self.static_decode.has_graphs)

    def logits(self, batch: StepBatch) -> FloatArray:
        with torch.inference_mode(), self._profile.selected():
            return self.device_logits(batch).float().cpu().numpy()

    def step(self, batch: StepBatch, draws: Sequence[Draw]) -> list[Sampled]:
        if self._profile.is_cpu:  # NumPy's sampler avoids the sort
            return super().step(batch, draws)
        with torch.inference_mode(), self._profile.selected():
            return sample_on_device(self.device_logits(batch), draws)

    def stages(self, batch: StepBatch, inputs: Sequence[FloatArray]) -> list[FloatArray]:
        with torch.inference_mode(), self._profile.selected():
            return [each.float().cpu().numpy() for each in self._model.stages(batch, inputs)]

    def device_logits(self, batch: StepBatch) -> Tensor:
        if self.static_decode and self.static_decode.accepts(batch):
            return self.static_decode.logits(batch)
        return self._model.logits(batch)

    def _spare_bytes(self, settings: Settings, wants_graphs: bool) -> int:
        """What the pool may take: the free memory, less the hungriest step's and the encoder's reserve."""
        self._model.allocate_pool(1, 0)
        spec = self._model.decoder.spec
        contexts = {self._longest_context}
        if self.attention is PortableAttention:  # it has two ways, and the second's memory does not grow
            contexts = {min(self._longest_context, LONGEST_FUSED + more) for more in (0, BLOCK_SIZE)}
        draw = Draw(
            num_logprobs=1,
            allowed=np.full(-(-spec.num_outputs // 32), -1, np.int32),
            temperature=1,
            top_p=0.9,
        )

        def step(context: int) -> None:
            batch = hungriest_step(spec, settings.max_step_tokens, context, self._most_rows)
            sample_on_device(self._model.logits(batch), [draw] * self._most_rows)

        peak = max(self._profile.peak_bytes(partial(step, context)) for context in contexts)
        # A step of many streams has two copies of one layer's state for each.
        layer_bytes = state_slot_bytes(spec) // max(1, len(self._model.state_spans))
        peak += 2 * settings.max_sequences * layer_bytes
        # Graphs keep their working memory apart from that of eager steps.
        working = peak * 2 if wants_graphs else peak
        return self._profile.free_bytes() - working - encoder_reserve_bytes(self._profile, settings)


def hungriest_step(spec: DecoderSpec, step_tokens: int, context: int, logit_rows: int) -> StepBatch:
    """A full chunk of image rows that ends the longest context. All of its blocks are block 0."""
    tokens = min(step_tokens, context)
    blocks = -(-context // BLOCK_SIZE)
    return StepBatch(
        token_ids=np.zeros(tokens, np.int32),
        splice_rows=np.arange(tokens, dtype=np.int32),
        splice_values=np.zeros((tokens, spec.embedding_width), np.float32),
        positions=np.zeros((1, tokens), np.int32),
        rope_angles=np.zeros((tokens, spec.rotary_size // 2), np.float32),
        query_scales=np.ones(tokens, np.float32),
        past_lens=np.array([context - tokens], np.int32),
        token_starts=np.array([0, tokens], np.int32),
        block_ids=np.zeros(blocks, np.int32),
        block_starts=np.array([0, blocks], np.int32),
        logit_rows=np.zeros(logit_rows, np.int32),
        states=StateMoves(np.array([NO_SLOT], np.int32), np.full(tokens, NO_SLOT, np.int32)),
    )
