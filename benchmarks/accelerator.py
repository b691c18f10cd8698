"""Decoding and a photo's first token, beside Transformers and the device's bandwidth. It needs no network.

From the repository's root: `.venv/bin/python -m benchmarks.accelerator [--size 8b] [--device cuda:1]`.
Both sides get the same random weights and inputs, and it fails if their logits differ. Ours is the
encoder, the runner and its sampler: the scheduler and the queue take no part.
"""

import argparse
import dataclasses
import gc
import itertools
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.shaped_model import FIRST_TEXT_ID, PREPROCESSING, SHAPES, family_of, transformers_model
from intarsia.errors import ConfigError
from intarsia.settings import Settings, load_settings
from intarsia.tensors import FloatArray, IntArray
from intarsia.v1.common_pb2 import DETAIL_HIGH
from intarsia.v1.vision_pb2 import ImageLayout, Piece
from intarsia_runtime.checkpoints.decoder_weights import weight_shapes
from intarsia_runtime.devices import resolve_device
from intarsia_runtime.models.base import DecoderSpec, VisionLanguageFamily
from intarsia_vision.encoders import open_encoder
from intarsia_vision.encoders.base import Pixels, sample_pixels
from intarsia_worker.engine.sampler import Draw
from intarsia_worker.runners import StepBatch, open_runner
from intarsia_worker.runners.sizing import kv_block_bytes
from intarsia_worker.runners.torch.runner import DTYPES
from testbed.random_decoder import Driver, Stream

PROMPT_TOKENS, QUESTION_TOKENS = 80, 16
PHOTO, TINY_PHOTO = (1280, 960), (128, 96)  # the first is what a phone's photo is reduced to
TOLERANCE = 0.25  # of the logits' norm: rounding to 16 bits stays well below, and a wrong result is near 1
# cuDNN's attention prepares a plan for each new length, which would slow Transformers unfairly.
_WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def text_ids(count: int, seed: int) -> IntArray:
    return np.random.default_rng(seed).integers(FIRST_TEXT_ID, 512, count, np.int32)


def photo_prompt(family: VisionLanguageFamily, pixels: Pixels) -> tuple[IntArray, ImageLayout]:
    plan = family.plan_image(pixels.shape[1], pixels.shape[0], DETAIL_HIGH, 0)
    pieces = [Piece(position=piece.offset, rows=piece.rows) for piece in plan.pieces]
    layout = ImageLayout(grid_rows=plan.grid[0], grid_columns=plan.grid[1], pieces=pieces)
    return np.concatenate((plan.token_ids, text_ids(QUESTION_TOKENS, 0)), dtype=np.int32), layout


class Theirs:
    """Bare calls, which spare Transformers the overhead of `generate`. Each token reaches the host."""

    def __init__(self, model: Any, family: VisionLanguageFamily, pixels: Pixels) -> None:
        self._model = model
        processor = transformers.Qwen2VLImageProcessorPil(**PREPROCESSING)
        ids = torch.from_numpy(photo_prompt(family, pixels)[0]).long()[None]
        self._photo = {
            **processor([Image.fromarray(pixels)], return_tensors="pt"),
            "input_ids": ids,
            "mm_token_type_ids": (ids == model.config.image_token_id).long(),
        }

    def photo_logits(self) -> FloatArray:
        inputs = {name: tensor.to(self._model.device) for name, tensor in self._photo.items()}
        return self._model(**inputs, logits_to_keep=1).logits[0].float().cpu().numpy()

    def first_token_ms(self) -> float:
        start = time.perf_counter()
        self.photo_logits()
        return (time.perf_counter() - start) * 1000

    def step_logits(self, streams: int) -> FloatArray:
        logits = self._model(self._prompts(streams, PROMPT_TOKENS + 1), logits_to_keep=1).logits
        return logits[:, 0].float().cpu().numpy()

    def decode_rate(self, streams: int, tokens: int) -> float:
        ids, times = self._prompts(streams, PROMPT_TOKENS), []
        cache = transformers.DynamicCache(config=self._model.config)
        for _ in range(1 + tokens):
            ids = self._model(ids, past_key_values=cache, use_cache=True, logits_to_keep=1).logits.argmax(-1)
            ids.tolist()
            times.append(time.perf_counter())
        assert cache.get_seq_length() == PROMPT_TOKENS + tokens
        return streams * tokens / (times[-1] - times[0])

    def _prompts(self, streams: int, length: int) -> torch.Tensor:
        self._model.model.rope_deltas = None  # it keeps the last photo's positions
        ids = np.stack([text_ids(length, seed) for seed in range(streams)])
        return torch.from_numpy(ids).to(self._model.device, torch.int64)


class Ours:
    def __init__(self, family: VisionLanguageFamily, settings: Settings) -> None:
        self._family, self._step_tokens = family, settings.max_step_tokens
        self.encoder, _ = open_encoder(family, settings)  # first, since the KV pool takes what is left
        self.runner: Any = open_runner(family, settings)

    def photo_logits(self, pixels: Pixels) -> FloatArray:
        return self.runner.logits(self._photo_step(pixels, self._family.tower_inputs(pixels))).copy()

    def first_token_ms(self, pixels: Pixels) -> float:
        inputs = self._family.tower_inputs(pixels)
        start = time.perf_counter()
        self.runner.step(self._photo_step(pixels, inputs), [Draw()])
        return (time.perf_counter() - start) * 1000

    def step_logits(self, streams: int) -> FloatArray:
        return self.runner.logits(self._decode_steps(streams, 1)[0]).copy()

    def decode_rate(self, streams: int, tokens: int) -> float:
        batches = self._decode_steps(streams, tokens)
        ids, start = batches[0].token_ids, time.perf_counter()
        for batch in batches:
            sampled = self.runner.step(dataclasses.replace(batch, token_ids=ids), [Draw()] * streams)
            ids = np.array([one.token_id for one in sampled], np.int32)
        return streams * tokens / (time.perf_counter() - start)

    def _photo_step(self, pixels: Pixels, inputs: Any) -> StepBatch:
        ids, layout = photo_prompt(self._family, pixels)
        stream, [piece] = self._stream(ids, [layout]), layout.pieces
        batch = self._driver(1, len(ids)).batch((stream, len(ids)), logit_rows=[len(ids) - 1])
        rows = np.arange(piece.position, piece.position + piece.rows, dtype=np.int32)
        values = self.encoder.encode(inputs)[0].astype(np.float32)
        return dataclasses.replace(batch, splice_rows=rows, splice_values=values)

    def _decode_steps(self, streams: int, tokens: int) -> list[StepBatch]:
        """The steps that follow the prompts, which it computes."""
        driver = self._driver(streams, PROMPT_TOKENS + tokens)
        running = [self._stream(text_ids(PROMPT_TOKENS + tokens, seed), []) for seed in range(streams)]
        together = self._step_tokens // PROMPT_TOKENS
        for first in range(0, streams, together):
            driver.run(*((one, PROMPT_TOKENS) for one in running[first : first + together]), logit_rows=[0])
        return [driver.batch(*((stream, 1) for stream in running)) for _ in range(tokens)]

    def _stream(self, ids: IntArray, images: list[ImageLayout]) -> Stream:
        rotary, count = self._family.rotary(len(ids), images), len(ids)
        angles = (rotary.prompt_positions[rotary.frequency_axes].T * rotary.frequencies).astype(np.float32)
        no_features = np.zeros((count, 0), np.float32)
        return Stream(ids, np.zeros(count, bool), no_features, angles, np.ones(count, np.float32))

    def _driver(self, streams: int, length: int) -> Driver:
        if (needed := streams * -(-length // self.runner.block_size)) > self.runner.num_blocks:
            raise ConfigError(f"the KV pool cannot hold {streams} streams of {length} tokens")
        return Driver(self.runner, needed)


def bandwidth(device: str, size: int) -> float:
    """GB/s of a copy within the device, counting what it reads and what it writes."""
    source, target = torch.ones(2, size // 4, device=device)
    source[0].item()  # waits for the device
    start = time.perf_counter()
    for _ in range(20):
        target.copy_(source)
    target[0].item()
    return 20 * 2 * size / (time.perf_counter() - start) / 1e9


def step_bytes(spec: DecoderSpec, streams: int, context: int, item_bytes: int) -> int:
    """What a decode step cannot avoid reading: each weight that it multiplies by, and each key and value."""
    shapes = weight_shapes(spec)
    weights = sum(map(math.prod, shapes.values())) - (0 if spec.tied_head else math.prod(shapes["embedding"]))
    return weights * item_bytes + streams * kv_block_bytes(spec, context, item_bytes)


def report(name: str, unit: str, measure: Callable[[], float], repeats: int) -> float:
    values = [measure() for _ in range(1 + repeats)][1:]
    median = statistics.median(values)
    print(f"{name}: {median:.1f} {unit} ({min(values):.1f} to {max(values):.1f})", flush=True)
    return median


def agrees(name: str, actual: FloatArray, expected: FloatArray) -> bool:
    error = (np.linalg.norm(actual - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()
    verdict = "ok" if error < TOLERANCE else "WRONG"
    print(f"logits of {name}: {error:.1%} from Transformers', {verdict}", flush=True)
    return verdict == "ok"


def compare(options: argparse.Namespace, folder: Path) -> bool:
    """Whether the logits agreed."""
    chosen = {name: getattr(options, name) for name in ("device", "precision", "encoder")}
    settings = load_settings(backend="torch", cache_dir=folder, max_image_tokens=1280, **chosen)
    profile = resolve_device(settings)
    precision = profile.float_precision(settings.precision)
    is_tiny, tokens, measure = (
        options.size == "tiny",
        options.tokens,
        partial(report, repeats=options.repeats),
    )
    width, height = TINY_PHOTO if is_tiny else PHOTO
    pixels = sample_pixels(width, height)
    print(f"{options.size} in {precision} on {profile.name}: median (least to most)", flush=True)
    limit = measure(
        "bandwidth", "GB/s", partial(bandwidth, profile.torch_device, 2 ** (22 if is_tiny else 30))
    )

    model = transformers_model(options.size, profile.torch_device, DTYPES[precision])
    family = family_of(model, folder)
    theirs = Theirs(model, family, pixels)
    with torch.inference_mode(), sdpa_kernel(_WITHOUT_CUDNN):
        their_photo, their_step = theirs.photo_logits(), theirs.step_logits(max(options.streams))
        their_wait = measure("first token, Transformers", "ms", theirs.first_token_ms)
        their_rates = [
            measure(f"decode {count}, Transformers", "tokens/s", partial(theirs.decode_rate, count, tokens))
            for count in options.streams
        ]
    del model, theirs  # so that the device needs room for only one copy of the weights
    gc.collect()

    ours = Ours(family, settings.model_copy(update={"precision": precision}))
    graphs = "graphs" if ours.runner.static_decode and ours.runner.static_decode.has_graphs else "no graphs"
    print(f"Intarsia: {ours.encoder.name} encoder, {ours.runner.attention.__name__}, {graphs}", flush=True)
    verdicts = [agrees("a photo", ours.photo_logits(pixels), their_photo)]
    wait = measure("first token, Intarsia", "ms", partial(ours.first_token_ms, pixels))
    print(f"  {their_wait / wait:.2f} times Transformers' speed")
    # A row more and a column fewer each time, so that the number of tokens changes, but by little.
    new_sizes = (sample_pixels(max(32, width - 32 * n), height + 32 * n) for n in itertools.count(1))
    new_wait = measure(
        "first token at a new size, Intarsia", "ms", lambda: ours.first_token_ms(next(new_sizes))
    )
    print(f"  {new_wait / wait:.2f} times as long as at a size that it has seen")
    for count, their_rate in zip(options.streams, their_rates, strict=True):
        verdicts.append(agrees(f"decode {count}", ours.step_logits(count), their_step[:count]))
        rate = measure(f"decode {count}, Intarsia", "tokens/s", partial(ours.decode_rate, count, tokens))
        read = step_bytes(family.decoder, count, PROMPT_TOKENS + tokens // 2, DTYPES[precision].itemsize)
        share = rate / count * read / (limit * 1e9)
        print(f"  {rate / their_rate:.2f} times Transformers' speed, {share:.0%} of the bandwidth's limit")
    return all(verdicts)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SHAPES, default="2b")
    parser.add_argument("--device")
    parser.add_argument("--precision", choices=DTYPES)
    parser.add_argument("--encoder", choices=["torch", "tensorrt"], default="torch")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--tokens", type=int, default=32, help="decoded in each stream")
    parser.add_argument("--repeats", type=int, default=3, help="after one run that is discarded")
    options = parser.parse_args(arguments)
    try:
        with tempfile.TemporaryDirectory() as folder:
            if not compare(options, Path(folder)):
                sys.exit("Intarsia's logits differ from Transformers'")
    except ConfigError as error:
        sys.exit(error.message)


if __name__ == "__main__":
    main()
