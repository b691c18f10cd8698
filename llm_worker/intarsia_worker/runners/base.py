"""What the engine asks of a decoder back end."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from intarsia.errors import ConfigError
from intarsia.tensors import FloatArray, IntArray
from intarsia_runtime.models.draft_layers import DraftLayers, DraftSpec
from intarsia_worker.engine.sampler import Draw, Sampled, sample
from intarsia_worker.runners.pools import Pool

NO_SLOT = -1
MAX_DRAFTING_SEQUENCES = 8  # with more, a step is bound by compute and a wrong draft is pure cost


@dataclass(frozen=True)
class StateMoves:
    """The state slots that a step reads and writes. Only a slot's own sequence reads it while it is written.

    Tokens that follow a chunk's last save, such as drafted ones, leave no trace in any slot.
    """

    sources: IntArray  # [sequences], the slot with the state before the chunk; NO_SLOT at a sequence's start
    saves: IntArray  # [tokens], the slot that gets the state after each token, or NO_SLOT


@dataclass(frozen=True)
class StepBatch:
    """One step's tokens: the chunks of several sequences, end to end.

    Token `i` of a sequence has its keys and values in slot `i % block_size` of its block number
    `i // block_size`. Slots from `past_lens` on may hold anything and are overwritten. Blocks that
    lie wholly before `past_lens` may be shared with other sequences and are only read.
    """

    token_ids: IntArray  # [tokens]
    splice_rows: IntArray  # [spliced], the tokens whose embedding is given
    splice_values: FloatArray  # [spliced, embedding_width]
    positions: IntArray  # [axes, tokens], only for models that compute their own rotation
    rope_angles: FloatArray  # [tokens, rotary_size / 2], in radians
    query_scales: FloatArray  # [tokens], multiplies each query
    past_lens: IntArray  # [sequences], tokens already in the pool
    token_starts: IntArray  # [sequences + 1], where each chunk begins among the tokens
    block_ids: IntArray  # each sequence's ceil((past + chunk) / block_size) blocks, end to end
    block_starts: IntArray  # [sequences + 1], where each sequence begins in block_ids
    logit_rows: IntArray  # the tokens whose logits are wanted, ascending; may be empty
    states: StateMoves | None = None  # for a decoder with recurrent state
    splice_ends: IntArray | None = None  # [spliced], where in its sequence each one's image ends

    def visible_ends(self, indexes: IntArray) -> IntArray:
        """How far each token sees if it sees its whole image, given its index in its sequence."""
        ends = indexes + 1
        if self.splice_ends is not None:
            ends[self.splice_rows] = self.splice_ends
            lengths = np.diff(self.token_starts)
            if (ends > np.repeat(self.past_lens + lengths, lengths)).any():
                raise ValueError("a chunk ends inside an image")
        return ends

    def table_ids(self, image_token_id: int) -> IntArray:
        token_ids = self.token_ids.astype(np.int32)
        token_ids[self.splice_rows] = image_token_id
        return token_ids


class Runner(ABC):
    """A decoder and its paged KV pool. One thread calls it, and it releases the GIL while it computes."""

    name: str  # a value of the `backend` setting
    device: str
    precision: str
    block_size: int
    num_blocks: int
    num_states: int = 0  # slots for recurrent state
    can_speculate: bool = True
    draft_spec: DraftSpec | None = None  # of the draft layers that it runs
    spare_blocks = range(0)  # past the pool's end, for `guess` alone
    pool: Pool | None = None  # if it can be read and written from outside

    @abstractmethod
    def logits(self, batch: StepBatch) -> FloatArray:
        """Write the batch's keys and values. Returns [logit rows, vocabulary], valid until the next call."""

    def add_draft_layers(self, layers: DraftLayers) -> None:
        """Of another checkpoint, which keep no keys. Any thread may call it. Raises ConfigError."""
        raise ConfigError(f"it drafts only on the native back end, and this is {self.name}")

    def outputs_at(self, rows: Sequence[int]) -> FloatArray:
        """With a `draft_spec`: the decoder's outputs for some of the latest step's logit rows."""
        raise NotImplementedError

    def guess(
        self, batch: StepBatch, earlier: FloatArray, reach: int | None
    ) -> tuple[FloatArray, FloatArray]:
        """With a `draft_spec`: the draft layers' logits and outputs, for one token of each sequence.

        `earlier` are the outputs for the tokens before. The logits are valid until the next call.
        Those of ids from `reach` on may be left out, as may unlikely ones, and are then minus infinity.
        """
        raise NotImplementedError

    def step(self, batch: StepBatch, draws: Sequence[Draw]) -> list[Sampled]:
        """Run the batch and pick a token for each logit row. Accelerators override this to sample there."""
        return sample(self.logits(batch), draws)

    def stages(self, batch: StepBatch, inputs: Sequence[FloatArray]) -> list[FloatArray]:
        """For checks: the embedded tokens, each layer's output for its input, and the last input's logits.

        Empty if the layers cannot be run apart.
        """
        return []
