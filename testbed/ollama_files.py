"""The tiny checkpoints as Ollama's own converter writes them: one file, with the tower inside."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

from filelock import FileLock

from intarsia_stack.processes import free_port
from testbed.gguf_files import as_published, original_of
from testbed.tiny_models import cache_folder, tiny_checkpoint

PACKAGE = "ollama ==0.24.0 cpu*"  # on conda-forge
CREATED = ("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
CREATED += ("gemma3", "gemma3_text", "gemma4", "gemma4_moe")


def source_of(family):
    """Its files of Qwen3-VL do not say how a head is divided among the axes, so that is as published."""
    rope = {"rope_type": "default", "mrope_interleaved": True, "mrope_section": [24, 20, 20]}
    if family.startswith("qwen3_vl"):
        return tiny_checkpoint(family, text={"head_dim": 128, "num_attention_heads": 2, "rope_scaling": rope})
    return original_of(family)


def created(family, programs):
    """The model's file. `programs` is the folder that has `ollama`."""
    places = {name: cache_folder() / f"ollama-{source_of(name).name}.gguf" for name in CREATED}
    with FileLock(cache_folder() / "ollama.lock"):
        if missing := {name: place for name, place in places.items() if not place.exists()}:
            with tempfile.TemporaryDirectory(dir=cache_folder()) as home:
                _create(missing, programs / "ollama", Path(home))
    return places[family]


def _create(places, ollama, home):
    own = {"HOME": str(home), "OLLAMA_MODELS": str(home / "store"), "OLLAMA_NO_CLOUD": "1"}
    options = {"env": os.environ | own | {"OLLAMA_HOST": f"127.0.0.1:{free_port()}"}, "cwd": home}
    with subprocess.Popen(
        [ollama, "serve"], stdout=subprocess.DEVNULL, stderr=subprocess.STDOUT, **options
    ) as server:
        try:
            while subprocess.run([ollama, "list"], capture_output=True, check=False, **options).returncode:
                assert server.poll() is None
                time.sleep(0.1)
            for name, place in places.items():
                shutil.rmtree(home / "source", ignore_errors=True)
                (home / "Modelfile").write_text(f"FROM {as_published(source_of(name), home / 'source')}")
                subprocess.run([ollama, "create", name], capture_output=True, check=True, **options)
                manifest = home / "store/manifests/registry.ollama.ai/library" / name / "latest"
                digest = json.loads(manifest.read_text())["layers"][0]["digest"]
                (home / "store/blobs" / digest.replace(":", "-")).rename(place)
        finally:
            server.terminate()
