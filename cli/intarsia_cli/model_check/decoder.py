"""Compares a decoder along one answer: as a whole, and each layer from Transformers' input to it."""

from dataclasses import dataclass, replace

import numpy as np

from intarsia.spans import find_spans
from intarsia.tensors import FloatArray, IntArray
from intarsia.v1.common_pb2 import ImageSource
from intarsia.v1.jobs_pb2 import Chat, EmbeddedInput, Message, Part
from intarsia.v1.vision_pb2 import ImageLayout, Piece
from intarsia_cli.model_check.reference import Trace
from intarsia_cli.model_check.report import Finding, Limits
from intarsia_cli.model_check.samples import PASSAGE, QUESTION
from intarsia_cli.model_check.towers import Embedded
from intarsia_runtime.models.base import DecoderFamily, Rotary
from intarsia_runtime.models.last_token import LastTokenFamily
from intarsia_runtime.tokenizers.base import Tokenizer
from intarsia_worker.runners.base import NO_SLOT, Runner, StateMoves, StepBatch
from intarsia_worker.runners.stages import row_errors, stage_errors, stage_names
from intarsia_worker.text.embedded_input import InputRenderer
from intarsia_worker.text.renderer import PromptRenderer

_MOST_SCORED = 192
_SINGLE_STEPS = 16  # the last tokens go one at a time, as an answer's do


@dataclass(frozen=True)
class Conversation:
    token_ids: IntArray
    num_scored: int  # at its end
    rotary: Rotary
    image_rows: IntArray
    image_ends: IntArray  # for each of those, where its piece ends
    embedding: FloatArray

    def batch(self, begin: int, end: int, runner: Runner) -> StepBatch:
        """A chunk that has the whole image, or none of it."""
        indexes, blocks = np.arange(begin, end, dtype=np.int32), -(-end // runner.block_size)
        rotary, inside = self.rotary, self.image_rows >= begin
        positions, saves = rotary.prompt_positions[:, begin:end], np.full(end - begin, NO_SLOT, np.int32)
        saves[-1] = 0
        return StepBatch(
            token_ids=self.token_ids[begin:end],
            splice_rows=self.image_rows[inside] - begin,
            splice_values=self.embedding[inside],
            positions=np.ascontiguousarray(positions),
            rope_angles=(positions[rotary.frequency_axes].T * rotary.frequencies).astype("f", order="C"),
            query_scales=np.ones(end - begin, np.float32),
            past_lens=np.array([begin], np.int32),
            token_starts=np.array([0, end - begin], np.int32),
            block_ids=np.arange(blocks, dtype=np.int32),
            block_starts=np.array([0, blocks], np.int32),
            logit_rows=indexes[indexes >= len(self.token_ids) - self.num_scored] - begin,
            states=StateMoves(np.array([0 if begin else NO_SLOT], np.int32), saves),
            splice_ends=self.image_ends[inside],
        )


def conversation_of(family: DecoderFamily, tokenizer: Tokenizer, image: Embedded | None) -> Conversation:
    source = ImageSource(url="picture") if image else None
    if isinstance(family, LastTokenFamily):
        renderer = InputRenderer(family, tokenizer, 2 * _MOST_SCORED)
        token_ids = renderer.render(EmbeddedInput(text=PASSAGE, image=source, truncate=True))[0]
        num_scored = 2 * _SINGLE_STEPS
    else:
        parts = [*[Part(image=source)] * bool(image), Part(text=QUESTION)]
        prompt = PromptRenderer(family, tokenizer).render(Chat(messages=[Message(role="user", parts=parts)]))[
            0
        ]
        answer = tokenizer.encode_text(PASSAGE, after_control=True)[:_MOST_SCORED]
        token_ids, num_scored = prompt + answer, len(answer)
    layouts, pieces = [], []
    embedding = np.zeros((0, family.decoder.embedding_width), np.float32)
    if image:
        (span,), plan, embedding = find_spans(token_ids, family.span_start_id), image.plan, image.rows
        token_ids[span.begin : span.end] = plan.token_ids
        pieces = [Piece(position=span.begin + each.offset, rows=each.rows) for each in plan.pieces]
        end = span.begin + len(plan.token_ids)
        layouts = [ImageLayout(grid_rows=plan.grid[0], grid_columns=plan.grid[1], pieces=pieces, end=end)]
    rows = [(each.position + row, each.position + each.rows) for each in pieces for row in range(each.rows)]
    image_rows, image_ends = np.array(rows, np.int32).reshape(-1, 2).T
    rotary = family.rotary(len(token_ids), layouts)
    return Conversation(np.array(token_ids, np.int32), num_scored, rotary, image_rows, image_ends, embedding)


def compare_answer(
    runner: Runner, conversation: Conversation, theirs: Trace, limits: Limits, pools: bool
) -> Finding:
    count = len(conversation.token_ids)
    ends = range(count - _SINGLE_STEPS, count + 1)
    ours = np.concatenate(
        [
            runner.logits(conversation.batch(begin, end, runner)).copy()
            for begin, end in zip([0, *ends], ends, strict=False)
        ]
    )
    over = f"over {len(ours)} tokens" + " after a picture" * bool(len(conversation.image_rows))
    if pools:
        error = float(np.median(row_errors(ours, theirs.outputs)))
        return Finding("Vector", "error", error, limits.whole, over)
    same = (ours.argmax(1) == theirs.outputs.argmax(1)).mean()
    detail = f"{over}, of which {same:.0%} have the same first choice"
    return Finding("Answer", "KL", mean_divergence(ours, theirs.outputs), limits.kl, detail)


def compare_frequencies(ours: FloatArray, theirs: FloatArray) -> Finding:
    """In any order, and without zeros. In int4, a wrong base would hide in the layers' rounding."""
    ours, theirs = (np.sort(each[each != 0]) for each in (ours, theirs))
    same = np.isclose(ours, theirs, rtol=1e-4, atol=0).sum() if len(ours) == len(theirs) else 0
    return Finding("Rotation", "differences", int(len(theirs) - same), 0, f"in {len(theirs)} frequencies")


def compare_stages(
    runner: Runner, conversation: Conversation, theirs: Trace, their_image: FloatArray | None
) -> dict[str, float]:
    """Each stage's error by its name, in the text or in the image, whichever is worse. It may be empty."""
    if their_image is not None:
        conversation = replace(conversation, embedding=their_image)
    if not (
        ours := runner.stages(conversation.batch(0, len(conversation.token_ids), runner), theirs.streams)
    ):
        return {}
    *errors, head = stage_errors(ours, [*theirs.streams, theirs.outputs], theirs.streams, runner.precision)
    is_image = np.isin(np.arange(len(conversation.token_ids)), conversation.image_rows)
    groups = [rows for rows in (is_image, ~is_image) if rows.any()]
    medians = [*(max(np.median(each[rows]) for rows in groups) for each in errors), np.median(head)]
    return dict(zip(stage_names(len(errors) - 1), map(float, medians), strict=True))


def mean_divergence(ours: FloatArray, theirs: FloatArray) -> float:
    mean = float(np.mean([_divergence(*pair) for pair in zip(ours, theirs, strict=True)]))
    return max(mean, 0) if np.isfinite(mean) else np.inf


def _divergence(ours: FloatArray, theirs: FloatArray) -> float:
    """In nats, of our distribution from theirs."""
    with np.errstate(all="ignore"):
        shifted = [each.astype(np.float64) - each.max() for each in (ours, theirs)]
        actual, expected = (each - np.log(np.exp(each).sum()) for each in shifted)
        return float((np.exp(expected) * (expected - actual)).sum())
