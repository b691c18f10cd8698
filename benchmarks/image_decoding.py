"""Time and peak memory of decoding large photos, and of refusing a billion pixels.

    python benchmarks/image_decoding.py [--photo FILE] [--runs N]

Each run is a fresh process. Memory is the rise of its peak resident size over the call.
"""

import argparse
import asyncio
import io
import multiprocessing
import resource
import statistics
import struct
import sys
import tempfile
import time
import zlib
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from intarsia.errors import ImageError
from intarsia.settings import Settings
from intarsia.v1.common_pb2 import ImageSource
from intarsia_media.decoder import ImageDecoder

PHOTO_SIZES = {"12-megapixel JPEG": (4032, 3024), "100-megapixel JPEG": (11648, 8736)}
# The longest side that SmolVLM needs at each detail.
NEEDS = {"512 px (`low`)": 512, "2048 px (`auto`)": 2048, "full size (`high`)": None}
REFUSAL_TARGET_MS, REFUSAL_TARGET_MB = 50, 50


def write_photo(path, size, source):
    """Stored sideways, as phones do, and with sensor-like grain so that the file has a photo's size."""
    rng = np.random.default_rng(0)
    if source:
        image = Image.open(source).convert("RGB")
    else:
        image = Image.fromarray(rng.integers(0, 256, (48, 64, 3), np.uint8))
    image = image.resize(size, Image.Resampling.BICUBIC)
    grain = rng.normal(0, 4, (256, size[0], 1)).astype(np.int16)
    for top in range(0, size[1], 256):
        strip = np.asarray(image.crop((0, top, size[0], top + 256))) + grain
        image.paste(Image.fromarray(strip.clip(0, 255).astype(np.uint8)), (0, top))
    exif = Image.Exif()
    exif[0x0112] = 6
    image.save(path, "JPEG", quality=90, exif=exif)


def billion_pixel_png():
    file = io.BytesIO()
    Image.new("RGB", (1, 1)).save(file, "PNG")
    data = bytearray(file.getvalue())
    data[16:24] = struct.pack(">II", 40_000, 25_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


def peak_bytes():
    if sys.platform == "linux":  # there, getrusage would count the parent's peak too
        status = Path("/proc/self/status").read_text()
        return int(status.split("VmHWM:")[1].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def measure(path, longest_side):
    """Milliseconds, megabytes and the outcome."""

    def needed_size(width, height):
        scale = longest_side and longest_side / max(width, height)
        return scale and (round(width * scale), round(height * scale))

    async def decode():
        decoder, data = ImageDecoder(Settings()), path.read_bytes()
        before, started = psutil.Process().memory_info().rss, time.perf_counter()
        try:
            (picture,) = [p async for p in decoder.decode(data, ImageSource(), needed_size)]
            outcome = "{}x{}".format(*picture.image.size)
        except ImageError:
            outcome = "refused"
        return (time.perf_counter() - started) * 1e3, max(0, peak_bytes() - before) / 1e6, outcome

    return asyncio.run(decode())


def in_fresh_process(function, *args):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def report(name, path, need, longest_side, runs):
    times, peaks, outcomes = zip(
        *(in_fresh_process(measure, path, longest_side) for _ in range(runs)), strict=True
    )
    size = f"{path.stat().st_size:,} bytes"
    median = statistics.median(times)
    print(f"| {name}, {size} | {need} | {outcomes[0]} | {median:.0f} ms | {max(peaks):.0f} MB |", flush=True)
    return median, max(peaks), outcomes[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--photo", type=Path, help="a photo to enlarge (default: a synthetic one)")
    parser.add_argument("--runs", type=int, default=3, help="the median time and highest peak are shown")
    options = parser.parse_args()
    print("| File | Needed | Decoded | Time | Peak memory |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "image")
        for name, size in PHOTO_SIZES.items():
            in_fresh_process(write_photo, path, size, options.photo)
            for need, longest_side in NEEDS.items():
                report(name, path, need, longest_side, options.runs)
        path.write_bytes(billion_pixel_png())
        ms, mb, outcome = report("PNG declaring a billion pixels", path, "full size", None, options.runs)
    if outcome != "refused" or ms >= REFUSAL_TARGET_MS or mb >= REFUSAL_TARGET_MB:
        sys.exit(f"missed the target: a refusal in under {REFUSAL_TARGET_MS} ms and {REFUSAL_TARGET_MB} MB")


if __name__ == "__main__":
    main()
