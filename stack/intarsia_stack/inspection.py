"""Downloads and checks models without loading them. A child does it, so that the supervisor stays small."""

import asyncio
import json
import sys
from collections.abc import Sequence

from intarsia.errors import ConfigError
from intarsia.settings import Settings
from intarsia.v1.fleet_pb2 import ModelFacts
from intarsia_stack.environment import child_environment
from intarsia_stack.processes import Child, Nursery
from intarsia_stack.service import workers_take_free_memory


async def inspect_models(nursery: Nursery, settings: Settings, models: Sequence[str]) -> list[ModelFacts]:
    """Each model's facts, with the expected `max_model_len`. Raises ConfigError."""
    report = nursery.folder / "models.json"
    arguments = [str(report), str(workers_take_free_memory(settings)), *models]
    command = [sys.executable, "-P", "-m", "intarsia_worker.inspection", *arguments]
    child = Child(nursery, "the check of the models", command, child_environment(settings))
    child.start()
    while child.running:
        await asyncio.sleep(0.02)
    if child.exit_status:
        raise ConfigError(report.read_text() if report.exists() else child.cause_of_death())
    return [ModelFacts(**facts) for facts in json.loads(report.read_text())]
