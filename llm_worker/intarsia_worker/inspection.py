"""A supervisor's child, which downloads and checks models without loading them, and writes their facts."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from intarsia.errors import IntarsiaError
from intarsia.settings import Settings, load_settings
from intarsia.telemetry.logs import configure_logging
from intarsia.transport.fleet import facts_as_json
from intarsia_runtime.checkpoints.peek import lacks_decoder
from intarsia_runtime.models import load_with_decoder, load_with_tower
from intarsia_runtime.models.embedders import TextTowerFamily
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_worker.facts import model_facts
from intarsia_worker.runners.estimates import expected_max_model_len, expected_pool_bytes
from intarsia_worker.text.renderer import PromptRenderer


def _facts(settings: Settings, takes_free_memory: bool) -> dict[str, Any]:
    if lacks_decoder(settings) and isinstance(embedder := load_with_tower(settings), TextTowerFamily):
        return facts_as_json(embedder.facts())
    family = load_with_decoder(settings)
    PromptRenderer(family, load_tokenizer(family))
    facts = model_facts(family)
    facts.max_model_len = expected_max_model_len(family, settings, takes_free_memory)
    has_host_pool = not takes_free_memory and settings.backend != "vllm"
    return facts_as_json(facts) | {
        "pool_bytes": expected_pool_bytes(family, settings) if has_host_pool else 0
    }


def _main(report: Path, takes_free_memory: bool, models: Sequence[str]) -> None:
    configure_logging(load_settings(), "serve")
    try:
        report.write_text(
            json.dumps([_facts(load_settings(model=each), takes_free_memory) for each in models])
        )
    except IntarsiaError as error:
        report.write_text(error.message, errors="backslashreplace")
        sys.exit(1)


if __name__ == "__main__":
    _main(Path(sys.argv[1]), sys.argv[2] == "True", sys.argv[3:])
