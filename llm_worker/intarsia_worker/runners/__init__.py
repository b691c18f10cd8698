"""Decoder back ends. Each is imported only when it is tried."""

from intarsia_worker.runners.base import Runner, StepBatch
from intarsia_worker.runners.choice import open_runner

__all__ = ["Runner", "StepBatch", "open_runner"]
