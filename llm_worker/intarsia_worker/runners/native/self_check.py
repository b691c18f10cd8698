"""The self-check: before packed weights first serve, each stage's result is compared with fp32's."""

import contextlib
import hashlib
from pathlib import Path

import numpy as np

from intarsia.errors import ConfigError
from intarsia_runtime.models.base import DecoderSpec
from intarsia_worker.runners.base import NO_SLOT, Runner, StateMoves, StepBatch
from intarsia_worker.runners.native.reference import REFERENCE, Sample
from intarsia_worker.runners.stages import stage_errors, stage_names

# Rounding has been seen to reach 0.03 in int8 and 0.15 in int4, and a wrong matrix is near 1.
_TOLERANCES, _TOLERANCE = {"int8": 0.25, "int6": 0.25}, 0.5
# Rounding may give many tokens another expert, while a wrong matrix spoils them all.
_QUANTILE = 0.25


def self_check(runner: Runner, spec: DecoderSpec, folder: Path, *environment: str) -> None:
    """Raises ConfigError. `environment` is what else shapes the result; a pass is remembered for it."""
    passed = folder / f"passed-{hashlib.sha256(repr(environment).encode()).hexdigest()[:16]}"
    if passed.exists():
        return
    tolerance = _TOLERANCES.get(runner.precision, _TOLERANCE)
    for name, error in sample_errors(runner, spec, folder).items():
        if error > tolerance:
            raise ConfigError(
                f"in its self-check, {name} differs from the checkpoint's by {error:.0%}, which is too much "
                f"for rounding ({runner.precision}); delete {folder} to pack the weights again"
            )
    with contextlib.suppress(OSError):  # the cache may be read-only
        passed.touch()


def sample_errors(runner: Runner, spec: DecoderSpec, folder: Path) -> dict[str, float]:
    sample = Sample.of(spec)
    with np.load(folder / REFERENCE) as reference:
        expected = [reference["embedded"], *reference["layers"], reference["logits"]]
    inputs = [sample.rows] * (len(spec.layers) + 1)
    actual = runner.stages(_batch_of(sample, spec, runner.block_size), inputs)
    actual[-1] = actual[-1][:, sample.outputs]
    by_stage = stage_errors(actual, expected, inputs, runner.precision)
    return {
        name: float(np.quantile(errors, _QUANTILE, method="higher"))
        for name, errors, theirs in zip(stage_names(len(spec.layers)), by_stage, expected, strict=True)
        if np.isfinite(theirs).all()  # or fp32 itself has no answer for these rows
    }


def _batch_of(sample: Sample, spec: DecoderSpec, block_size: int) -> StepBatch:
    count = len(sample.token_ids)
    rows, blocks = np.arange(count, dtype=np.int32), -(-count // block_size)
    return StepBatch(
        token_ids=sample.token_ids,
        splice_rows=rows[:0],
        splice_values=np.zeros((0, spec.embedding_width), np.float32),
        positions=rows[None],
        rope_angles=sample.angles,
        query_scales=np.ones(count, np.float32),
        past_lens=np.zeros(1, np.int32),
        token_starts=np.array([0, count], np.int32),
        block_ids=rows[:blocks],
        block_starts=np.array([0, blocks], np.int32),
        logit_rows=rows,
        states=StateMoves(np.array([NO_SLOT], np.int32), np.full(count, NO_SLOT, np.int32)),
    )
