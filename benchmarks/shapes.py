"""Times bare decoders and a tower at published shapes, with random weights. It needs no network.

python -m benchmarks.shapes NAME... [--device cpu] [--precision int4] [--threads 1 2 4 8 16]

Each row is one shape on one number of threads. It fails on a result that is not finite, and if the native
kernels' bits depend on the threads.
"""

import argparse
import gc
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

import ml_dtypes
import numpy as np

from benchmarks.kernel_batches import Prompt, step_batch
from intarsia.settings import Settings, load_settings
from intarsia_runtime.checkpoints.decoder_weights import weights_of
from intarsia_runtime.cpu import allowed_cores
from intarsia_runtime.devices import resolve_device
from intarsia_runtime.models import load_family
from intarsia_runtime.models.base import DecoderFamily, DecoderSpec
from intarsia_runtime.models.layers import Attention, DeltaNet, Experts, Layer, Mixer, Mlp, RmsNorm, SwiGlu
from intarsia_vision.encoders import open_encoder
from intarsia_vision.encoders.base import sample_inputs
from intarsia_worker.engine.sampler import Draw
from intarsia_worker.runners import open_runner
from testbed.building import building_in_process
from testbed.tiny_models import tiny_checkpoint

PREFILL, CONTEXT, STREAMS = 512, 64, 8
TOWER = "siglip-base"
_NORM = RmsNorm(1e-6)


def _spec(vocabulary: int, hidden: int, mixers: list[Mixer], mlp: Mlp, **rest: Any) -> DecoderSpec:
    out_norm = rest.pop("out_norm", None)
    layers = tuple(Layer(_NORM, mixer, _NORM, mlp, out_norm) for mixer in mixers)
    return DecoderSpec(vocabulary, hidden, layers, _NORM, 1e6, 262144, tied_head=True, **rest)


_gemma = partial(Attention, 8, 4, 256, qk_norm=_NORM)
_QWEN35 = [*[DeltaNet(16, 16, 128, 4, _NORM)] * 3, Attention(8, 2, 256, qk_norm=_NORM, gated=True)]
SHAPES = {
    "tiny": _spec(512, 64, [DeltaNet(1, 1, 64, 4, _NORM), Attention(2, 1, 32)], Experts(4, 2, SwiGlu(32))),
    "qwen3-vl-2b": _spec(151936, 2048, [Attention(16, 8, 128, qk_norm=_NORM)] * 28, SwiGlu(6144)),
    "qwen3.5-2b": _spec(248320, 2048, _QWEN35 * 6, SwiGlu(6144)),
    # 4 of its 48 layers, and 12 of Gemma's 34.
    "qwen3-30b-a3b-cut": _spec(
        151936, 2048, [Attention(32, 4, 128, qk_norm=_NORM)] * 4, Experts(128, 8, SwiGlu(768))
    ),
    "gemma3-4b-cut": _spec(
        262208,
        2560,
        [*[_gemma(window=1024)] * 5, _gemma(first_angle=128)] * 2,
        SwiGlu(10240, is_gelu=True),
        out_norm=_NORM,
    ),
}
_SIGLIP = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12, "num_attention_heads": 12}


class ShapedFamily(DecoderFamily):
    def __init__(self, spec: DecoderSpec) -> None:
        self.decoder = spec
        self.checkpoint = SimpleNamespace(fingerprint="shaped", holds_only_ir=False)

    def decoder_weights(self) -> Iterator[tuple[str, Any]]:
        """One run of noise from several starts, since drawing billions of numbers would take minutes."""
        random = np.random.default_rng(0)
        noise = random.standard_normal(1_000_003, np.float32)
        for weight in weights_of(self.decoder).values():
            for name, shape in weight.parts.items():
                count = math.prod(shape)
                values = np.roll(noise, random.integers(len(noise)))[:count]
                values = values * shape[1] ** -0.5 if len(shape) == 2 else values / 10 + ("norm" in name)
                yield name, np.resize(values.astype(ml_dtypes.bfloat16), shape)


def median_ms(work: Callable[[], object], seconds: float) -> float:
    """The first run is left out, unless it alone has used up the time."""
    durations: list[float] = []
    while sum(durations) < seconds:
        start = time.perf_counter()
        work()
        durations.append(time.perf_counter() - start)
    return 1000 * statistics.median(durations[1:] or durations)


def time_decoder(name: str, settings: Settings, seconds: float) -> tuple[Any, Any, list[float]]:
    family = ShapedFamily(SHAPES[name])
    runner, ids = open_runner(family, settings), list(range(PREFILL))
    no_image = np.zeros(0, np.int32), np.zeros((0, family.decoder.embedding_width), np.float32)
    batch = partial(
        step_batch, Prompt(ids, *no_image, family.rotary(PREFILL, [])), block_size=runner.block_size
    )

    def timed(*arguments: Any, copies: int = 1) -> float:
        work = partial(runner.step, batch(*arguments, copies=copies), [Draw()] * copies)
        return median_ms(work, seconds)

    # So that decoding reads real pages. On a device, it also compiles the prefill's kernels.
    logits = runner.logits(batch(ids[: CONTEXT + 1], 0, copies=STREAMS)).copy()
    steps = [timed(ids[:1], CONTEXT, copies=count) for count in (1, STREAMS)]
    if runner.device != "cpu":
        runner.logits(batch(ids, 0))
    return runner, logits, [*steps, timed(ids, 0)]


def time_tower(settings: Settings, seconds: float) -> tuple[Any, Any, list[float]]:
    folder = tiny_checkpoint("siglip", text=_SIGLIP, vision=_SIGLIP | {"image_size": 224, "patch_size": 16})
    family = load_family(settings.model_copy(update={"model": str(folder)}))
    encoder, inputs = open_encoder(family, settings)[0], sample_inputs(family)
    encode = partial(encoder.encode, inputs)
    return encoder, encode(), [math.nan, math.nan, median_ms(encode, seconds)]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="+", choices=[*SHAPES, TOWER])
    parser.add_argument("--device")
    parser.add_argument("--precision")
    parser.add_argument("--threads", type=int, nargs="+", help="more than the allowed cores are left out")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each cell")
    options = parser.parse_args(arguments)
    values = {"device": options.device, "precision": options.precision, "max_sequences": STREAMS}
    backend = "native" if resolve_device(load_settings(**values)).is_cpu else "torch"
    counts = [count for count in options.threads or () if count <= allowed_cores()] or [None]
    print(f"Median milliseconds, on {allowed_cores()} cores\n")
    print(f"| Shape | Runs on | Threads | 1 stream | {STREAMS} streams | {PREFILL} tokens, or an image |")
    print("|---" * 6 + "|")
    for name in options.names:
        first = None
        for count in counts:
            settings = load_settings(backend=backend, encoder=backend, threads=count, **values)
            measure = time_tower if name == TOWER else partial(time_decoder, name)
            with building_in_process():
                part, result, times = measure(settings, options.seconds)
            cells = [name, f"{part.name}, {part.device}, {part.precision}", str(count or "")]
            cells += ["" if math.isnan(each) else f"{each:.1f}" for each in times]
            print(f"| {' | '.join(cells)} |", flush=True)
            first = result if first is None else first
            if not np.isfinite(result).all() or (backend == "native" and not np.array_equal(result, first)):
                sys.exit(f"{name} gave a result that is not finite, or that depends on the threads")
            del part
            gc.collect()  # the next pool takes what is free


if __name__ == "__main__":
    main()
