"""Downloads and checks models without loading them. A child does it, so that the supervisor stays small."""

import asyncio
import json
import sys
from collections.abc import Sequence

from intarsia.errors import ConfigError
from intarsia.settings import Settings
from intarsia.v1.fleet_pb2 import ModelFacts
from intarsia_stack.environment import child_environment
from intarsia_stack.load_clock import LoadClock
from intarsia_stack.processes import Child, Nursery
from intarsia_stack.service import workers_take_free_memory


async def inspect_models(
    nursery: Nursery, settings: Settings, models: Sequence[str]
) -> list[tuple[ModelFacts, int]]:
    """Each model's facts, with the expected `max_model_len`, and its KV pool's bytes. Raises ConfigError."""
    report = nursery.folder / "models.json"
    arguments = [str(report), str(workers_take_free_memory(settings)), *models]
    command = [sys.executable, "-P", "-m", "intarsia_worker.inspection", *arguments]
    child = Child(nursery, "the check of the models", command, child_environment(settings))
    child.start()
    clock = LoadClock(settings.load_timeout_seconds)
    while child.running:
        clock.check([child])
        await asyncio.sleep(0.02)
    if child.exit_status:
        raise ConfigError(report.read_text() if report.exists() else child.cause_of_death())
    found = json.loads(report.read_text())
    pools = [facts.pop("pool_bytes", 0) for facts in found]
    return [(ModelFacts(**facts), pool) for facts, pool in zip(found, pools, strict=True)]
