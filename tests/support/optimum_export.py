"""Exports checkpoints with Optimum. Runs in Optimum's own environment: `python THIS SOURCE TARGET ...`.

A target whose name ends in "int8" is compressed.
"""

import shutil
import sys
from pathlib import Path

sys.modules["openvino_telemetry"] = None

from optimum.intel import OVModelForVisualCausalLM  # noqa: E402

for source, target in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
    model = OVModelForVisualCausalLM.from_pretrained(
        source, export=True, compile=False, load_in_8bit=target.endswith("int8")
    )
    model.save_pretrained(target)
    # Optimum saves the model alone: the tokenizer and the processor go beside it.
    for path in Path(source).iterdir():
        if not (Path(target) / path.name).exists() and not path.name.startswith("model"):
            shutil.copy(path, target)
