"""Downloads and checks models without loading them. A child does it, so that the supervisor stays small."""

import asyncio
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from intarsia.errors import ConfigError, IntarsiaError
from intarsia.settings import Settings, load_settings
from intarsia.telemetry.logs import configure_logging
from intarsia_stack.environment import child_environment
from intarsia_stack.processes import Child, Nursery
from intarsia_stack.service import workers_take_free_memory


async def inspect_models(nursery: Nursery, settings: Settings, models: Sequence[str]) -> list[dict[str, Any]]:
    """Each model's facts, with `max_positions` and the expected `max_model_len`. Raises ConfigError."""
    report = nursery.folder / "models.json"
    command = [sys.executable, "-P", "-m", __name__, str(report), *models]
    child = Child(nursery, "the check of the models", command, child_environment(settings))
    child.start()
    while child.running:
        await asyncio.sleep(0.02)
    if child.exit_status:
        raise ConfigError(report.read_text() if report.exists() else child.cause_of_death())
    return list(json.loads(report.read_text()))


def _facts(settings: Settings) -> dict[str, Any]:
    from intarsia_runtime.models import load_family
    from intarsia_runtime.tokenizers import load_tokenizer
    from intarsia_worker.facts import model_facts
    from intarsia_worker.runners.estimates import expected_max_model_len
    from intarsia_worker.text.renderer import PromptRenderer

    family = load_family(settings)
    PromptRenderer(family, load_tokenizer(family))
    return {
        **model_facts(family),
        "max_positions": family.decoder.max_positions,
        "max_model_len": expected_max_model_len(family, settings, workers_take_free_memory(settings)),
    }


def _main(report: Path, models: Sequence[str]) -> None:
    configure_logging(load_settings(), "serve")
    try:
        report.write_text(json.dumps([_facts(load_settings(model=model)) for model in models]))
    except IntarsiaError as error:
        report.write_text(error.message, errors="backslashreplace")
        sys.exit(1)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), sys.argv[2:])
