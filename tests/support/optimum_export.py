"""Exports checkpoints with Optimum. Runs in Optimum's own environment: `python THIS SOURCE TARGET ...`."""

import shutil
import sys
from pathlib import Path

sys.modules["openvino_telemetry"] = None

from optimum.exporters.openvino import main_export  # noqa: E402

for source, target in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
    main_export(
        source, target, task="image-text-to-text", library_name="transformers", convert_tokenizer=False
    )
    # Without torchvision, Optimum cannot load some processors, and then leaves their files out.
    for path in Path(source).iterdir():
        if not (Path(target) / path.name).exists() and not path.name.startswith("model"):
            shutil.copy(path, target)
