"""The time to take 16 frames from a minute of video, and from an hour of it.

    python benchmarks/video_decoding.py [--runs N] [--cpu]

The time runs from the file's bytes to the last frame's pixels, with the start of the decoding process.
"""

import argparse
import asyncio
import io
import os
import statistics
import sys
import time

import av
import numpy as np
from PIL import Image

from intarsia.settings import Settings
from intarsia_media.decoder import ImageDecoder

SIZE, RATE, KEY_SECONDS, BIT_RATE = (640, 360), 30, 2, 400_000
FRAMES = 16
KINDS = {"MP4": ("mp4", {}), "MKV": ("matroska", {}), "MKV with no index": ("matroska", {"live": "1"})}
TARGET_RATIO = 2


def one_stretch():
    """From one key frame to the next: a pan over blurred colours."""
    blobs = np.random.default_rng(0).integers(0, 256, (40, 90, 3), np.uint8)
    scene, file = np.asarray(Image.fromarray(blobs).resize((SIZE[0] + 240, SIZE[1]))), io.BytesIO()
    with av.open(file, "w", "mp4") as output:
        stream = output.add_stream("libx264", RATE, width=SIZE[0], height=SIZE[1], bit_rate=BIT_RATE)
        for number in range(RATE * KEY_SECONDS):
            pixels = np.ascontiguousarray(scene[:, 3 * number : 3 * number + SIZE[0]])
            output.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        output.mux(stream.encode())
    return file.getvalue()


def repeated(stretch, seconds, container, options):
    file = io.BytesIO()
    with av.open(io.BytesIO(stretch)) as source, av.open(file, "w", container, options=options) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        originals = [packet for packet in source.demux() if packet.size]
        for start in range(0, seconds, KEY_SECONDS):
            shift = int(start / originals[0].time_base)
            for original in originals:
                packet = av.Packet(bytes(original))
                packet.pts, packet.dts = original.pts + shift, original.dts + shift
                packet.time_base, packet.duration = original.time_base, original.duration
                packet.is_keyframe, packet.stream = original.is_keyframe, stream
                output.mux(packet)
    return file.getvalue()


def cpu_seconds():
    """Of this process and its ended children."""
    return sum(os.times()[:4])


async def seconds_to_sample(data, length, clock):
    decoder, started = ImageDecoder(Settings()), clock()
    async with decoder.open_video(data) as (clip, frame_at):
        assert round(clip.seconds) == length
        for number in np.linspace(0, clip.num_frames - 1, FRAMES, dtype=int).tolist():
            await frame_at(number)
    return clock() - started


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--cpu", action="store_true", help="count CPU time, which other load changes little")
    arguments, stretch, ratios = parser.parse_args(), one_stretch(), []
    clock = cpu_seconds if arguments.cpu else time.perf_counter
    print("| File | A minute | An hour |\n|---|---|---|")
    for name, kind in KINDS.items():
        cells, times = [], []
        for length in (60, 3600):
            data = repeated(stretch, length, *kind)
            runs = (asyncio.run(seconds_to_sample(data, length, clock)) for _ in range(arguments.runs))
            times.append(statistics.median(runs))
            cells.append(f"{times[-1]:.2f} s ({len(data) / 1e6:.0f} MB)")
        ratios.append(times[1] / times[0])
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    if max(ratios) > TARGET_RATIO:
        sys.exit(
            f"an hour took {max(ratios):.1f} times as long as a minute, and the target is {TARGET_RATIO}"
        )


if __name__ == "__main__":
    main()
