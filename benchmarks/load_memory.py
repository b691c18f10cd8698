"""Peak memory of loading each half of a model with Torch, against the size of that half.

    python benchmarks/load_memory.py [--model ID] [--precision bf16]
    python benchmarks/load_memory.py --qwen-vl-layers 32

The second form writes constant weights in Qwen-VL-Chat's shapes and pickled shards to a temporary folder:
with all 32 layers, 19 GB of disk and about as much memory. Each half loads in a fresh process, and its
peak is the rise in resident memory over the load, imports aside.
"""

import argparse
import json
import multiprocessing
import resource
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil

TARGET_RATIO = 1.3
SHARD_BYTES = 2 * 10**9
DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}


def write_qwen_vl(folder, layers):
    import torch

    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    from testbed.tiny_models import qwen_vl

    text = qwen_vl.TEXT | {"vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 22016}
    text |= {"num_hidden_layers": layers, "num_attention_heads": 32}
    visual = {"width": 1664, "heads": 16, "layers": 48, "mlp_ratio": 4.9231, "image_size": 448}
    visual |= {"patch_size": 14, "output_dim": 4096, "image_start_id": 151857}
    (folder / "config.json").write_text(json.dumps({"model_type": "qwen", **text, "visual": visual}))

    shards, filled = [{}], 0
    for name, shape in (qwen_vl.decoder_shapes(text) | qwen_vl.tower_shapes(visual)).items():
        size = 2 * torch.Size(shape).numel()
        if filled + size > SHARD_BYTES:
            shards.append({})
            filled = 0
        shards[-1][name] = shape
        filled += size
    files = {}
    for number, shapes in enumerate(shards):
        file = f"pytorch_model-{number}.bin"
        torch.save({n: torch.full(s, 0.01, dtype=torch.bfloat16) for n, s in shapes.items()}, folder / file)
        files |= dict.fromkeys(shapes, file)
    (folder / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": files}))


def measure(model, half, precision):
    """Bytes of the loaded half, and of the peak."""
    import torch

    from intarsia.settings.model import ModelSettings
    from intarsia_runtime.models import load_family
    from intarsia_runtime.models.tower import build_tower
    from intarsia_worker.runners.torch.model import load_decoder

    family, dtype = load_family(ModelSettings(model=model)), getattr(torch, DTYPES[precision])
    before = psutil.Process().memory_info().rss
    if half == "tower":
        tensors = build_tower(family, dtype).state_dict()
    else:
        tensors = load_decoder(family, dtype, torch.device("cpu")).weights
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return sum(tensor.nbytes for tensor in tensors.values()), peak - before


def in_fresh_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-500M-Instruct")
    parser.add_argument("--qwen-vl-layers", type=int, metavar="N", help="decoder layers; the tower is whole")
    parser.add_argument("--precision", choices=DTYPES, default="bf16")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = options.model
        if options.qwen_vl_layers:
            in_fresh_process(write_qwen_vl, Path(folder), options.qwen_vl_layers)
            model = folder
        print(f"| Half | Size, MB | Peak, MB | Ratio (7B target: {TARGET_RATIO}) |\n|---|---|---|---|")
        for half in ("tower", "decoder"):
            size, peak = in_fresh_process(measure, model, half, options.precision)
            print(f"| {half} | {size / 1e6:.0f} | {peak / 1e6:.0f} | {peak / size:.2f} |", flush=True)


if __name__ == "__main__":
    main()
