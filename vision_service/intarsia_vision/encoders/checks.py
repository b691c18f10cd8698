"""The self-check: before an encoder serves, its output for a sample is compared with fp32's."""

import contextlib
import hashlib
from typing import Any

import numpy as np

from intarsia.errors import ConfigError
from intarsia_runtime.models.text_tower import TextTower, Tower
from intarsia_vision.encoders.base import Encoder, Inputs, sample_inputs, stack_inputs

REFERENCE = "reference.npz"  # the `embedding` that Torch or NumPy gives in fp32, and a picture's `pixels`
# Of each row's length. Rounding to 8 or 16 bits stays below the second; a wrong row is near 1.
_FP32_TOLERANCE, _TOLERANCE = 2e-3, 0.25


def reference_inputs(family: Tower, pixels: Any) -> Inputs:
    return family.sample_pack() if isinstance(family, TextTower) else stack_inputs(family, [pixels])


def self_check(encoder: Encoder, family: Tower) -> None:
    """Raises ConfigError. A pass on a CPU is remembered, since it costs a second or more of each start."""
    folder = encoder.artifact
    identity = repr((encoder.device, encoder.precision, encoder.environment)).encode()
    passed = folder / f"passed-{hashlib.sha256(identity).hexdigest()[:16]}" if folder else None
    if passed and encoder.on_cpu and passed.exists():
        return
    if folder:
        with np.load(folder / REFERENCE) as reference:
            expected = reference["embedding"]
            inputs = reference_inputs(family, reference.get("pixels"))
    else:
        inputs, expected = sample_inputs(family), None
    actual = encoder.encode(inputs)[0].astype(np.float32)
    if not np.isfinite(actual).all():
        raise ConfigError(f"its self-check gave NaN or infinity in {encoder.precision}")
    if expected is not None:
        if actual.shape != expected.shape:
            raise ConfigError(f"its self-check gave the shape {actual.shape}, and not {expected.shape}")
        lengths = np.linalg.norm(expected, axis=1).clip(np.finfo(np.float32).tiny)
        errors = np.linalg.norm(actual - expected, axis=1) / lengths
        if not errors.max() <= (_FP32_TOLERANCE if encoder.precision == "fp32" else _TOLERANCE):
            raise ConfigError(
                f"its self-check differs from the reference by {errors.max():.1%} "
                f"in row {errors.argmax()} of {len(errors)}, in {encoder.precision}"
            )
    if passed:
        with contextlib.suppress(OSError):  # the cache may be read-only
            passed.touch()
