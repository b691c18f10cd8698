"""`intarsia search`, from the command to its result.

    python -m benchmarks.search index PHOTOS WORK [--count 96] [--rounds 3]
    python -m benchmarks.search query WORK [--counts 100000 1000000] [--rounds 5]

`index` makes 12-megapixel JPEGs from PHOTOS, and takes turns with a plain script of Pillow and ONNX Runtime.
`query` fills an index with random vectors for empty files, and takes turns with `intarsia ask`.
What they make stays in the folder WORK for the next run; with --rounds 0 they only make it.
"""

import argparse
import hashlib
import os
import shutil
import sqlite3
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from intarsia_pipelines.searching.index import index_path
from intarsia_pipelines.searching.indexing import stamped_files
from intarsia_pipelines.searching.options import DEFAULT_MODEL

INTARSIA = Path(sys.executable).with_name("intarsia")
SAMPLE = Path(__file__).parents[1] / "docs/images/sample.png"
QUERY, WIDTH, FILES_IN_A_FOLDER = "a dog on a beach", 768, 1000
# It only makes the pictures' vectors, so it loads no tokenizer and no text tower.
PLAIN_SCRIPT = """
import sys, pathlib, numpy, onnxruntime
from PIL import Image, ImageOps
work = pathlib.Path(sys.argv[1])
session, paths, rows = onnxruntime.InferenceSession(work / "tower.onnx"), sorted(work.glob("photos/*")), []
for at in range(0, len(paths), 8):
    images = (ImageOps.exif_transpose(Image.open(path)).convert("RGB") for path in paths[at : at + 8])
    pixels = numpy.float32([image.resize((224, 224), Image.BILINEAR) for image in images]) / 127.5 - 1
    rows += list(session.run(None, {"pixels": pixels.transpose(0, 3, 1, 2)})[0])
numpy.save(work / "plain.npy", rows)
"""


def timed(*command: object, weighs: bool = False) -> tuple[float, float]:
    """Its seconds; and if `weighs`, which slows it, the peak of its processes' summed PSS in MB."""
    started, peak = time.perf_counter(), 0
    with psutil.Popen([*map(str, command)], stdout=subprocess.DEVNULL) as process:
        while weighs and process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(each.memory_full_info().pss for each in family))
            time.sleep(0.05)
    if process.returncode:
        sys.exit(f"{command[:2]} failed")
    return time.perf_counter() - started, peak / 1e6


def search(folder: Path, data_dir: Path, weighs: bool = False) -> tuple[float, float]:
    return timed(INTARSIA, "search", QUERY, folder, "--data-dir", data_dir, weighs=weighs)


def make_photos(sources: Path, folder: Path, count: int) -> None:
    """Each is another part of a source, with a sensor's grain, which brings the file to a camera's size."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = sorted(sources.glob("*.jpg"))
    grain = Image.fromarray(np.random.default_rng(0).normal(128, 40, (3000, 4000)).clip(0, 255).astype("u1"))
    for number in range(count):
        if not (path := folder / f"{number:04}.jpg").exists():
            source, cut = Image.open(paths[number % len(paths)]).convert("RGB"), 3 * (number // len(paths))
            large = source.resize(grain.size, Image.Resampling.BICUBIC, (cut, cut, *source.size))
            Image.blend(large, grain.convert("RGB"), 0.12).save(path, quality=92)


def export_tower(path: Path) -> None:
    import torch
    import transformers

    class Tower(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = transformers.AutoModel.from_pretrained(DEFAULT_MODEL).vision_model

        def forward(self, pixels: torch.Tensor) -> object:
            return self.model(pixels).pooler_output

    example, axes = (torch.zeros(2, 3, 224, 224),), {"pixels": {0: "batch"}}
    torch.onnx.export(Tower().eval(), example, path, input_names=["pixels"], dynamic_axes=axes, dynamo=False)


def measure_indexing(sources: Path, work: Path, count: int, rounds: int) -> None:
    make_photos(sources, photos := work / "photos", count)
    if not (work / "tower.onnx").exists():
        export_tower(work / "tower.onnx")
    data_dir, ours, plain = work / "photos-data", [], []
    for _ in range(rounds):
        shutil.rmtree(data_dir, ignore_errors=True)
        ours.append(search(photos, data_dir)[0])
        plain.append(timed(sys.executable, "-c", PLAIN_SCRIPT, work)[0])
    if not rounds:
        return
    with closing(sqlite3.connect(index_path(data_dir, DEFAULT_MODEL))) as index:
        rows = index.execute("SELECT data FROM files JOIN items USING (content) ORDER BY path").fetchall()
    stored, exact = np.array([np.frombuffer(row, "<i2") for (row,) in rows], "f"), np.load(work / "plain.npy")
    cosines = (stored * exact).sum(1) / np.linalg.norm(stored, axis=1) / np.linalg.norm(exact, axis=1)
    megabytes = statistics.mean(path.stat().st_size for path in photos.iterdir()) / 1e6
    print(
        f"{len(rows)} JPEGs of {megabytes:.1f} MB: {statistics.median(ours):.1f} s against "
        f"{statistics.median(plain):.1f} s, {statistics.median(np.divide(plain, ours)):.2f} times as fast; "
        f"cosine with the script's vectors {cosines.mean():.4f}, and {cosines.min():.4f} at the least"
    )


def fill(folder: Path, data_dir: Path, count: int) -> None:
    folder.mkdir(parents=True)
    search(folder, data_dir)  # which makes the index
    for number in range(count):
        if number % FILES_IN_A_FOLDER == 0:
            (album := folder / f"album-{number // FILES_IN_A_FOLDER:04}").mkdir()
        (album / f"IMG_{number:07}.jpg").touch()
    random, prefix = np.random.default_rng(0), os.fsencode(folder.resolve()) + b"/"
    with closing(sqlite3.connect(index_path(data_dir, DEFAULT_MODEL))) as index, index:
        for number, (name, stamp) in enumerate(sorted(stamped_files(folder)), 1):
            vector = random.integers(-2000, 2000, WIDTH, np.int16).tobytes()
            index.execute(
                "INSERT INTO contents VALUES (?, ?, '', NULL)", (number, hashlib.sha256(name).digest())
            )
            index.execute("INSERT INTO items VALUES (?, 0, ?)", (number, vector))
            index.execute("INSERT INTO files VALUES (?, ?, ?)", (prefix + name, stamp, number))


def measure_queries(work: Path, counts: Sequence[int], rounds: int) -> None:
    ask = (INTARSIA, "ask", "What is this?", SAMPLE, "--max-tokens=1", "--log-level=error")
    for count in counts:
        folder, data_dir = work / f"files-{count}", work / f"data-{count}"
        if not folder.exists():
            fill(folder, data_dir, count)
        if not rounds:
            continue
        megabytes = search(folder, data_dir, weighs=True)[1]
        turns = [(search(folder, data_dir)[0], timed(*ask, "--data-dir", data_dir)[0]) for _ in range(rounds)]
        ours, asked = map(statistics.median, zip(*turns, strict=True))
        size = index_path(data_dir, DEFAULT_MODEL).stat().st_size / 1e6
        print(
            f"{count:,} pictures: {ours:.2f} s, and ask {asked:.2f} s; "
            f"{megabytes:.0f} MB of memory, {size:.0f} MB on disk"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = parser.add_subparsers(dest="part", required=True)
    index, query = parts.add_parser("index"), parts.add_parser("query")
    index.add_argument("photos", type=Path)
    index.add_argument("--count", type=int, default=96)
    query.add_argument("--counts", type=int, nargs="+", default=[100_000, 1_000_000])
    for part, rounds in ((index, 3), (query, 5)):
        part.add_argument("work", type=Path)
        part.add_argument("--rounds", type=int, default=rounds)
    options = parser.parse_args()
    if options.part == "index":
        measure_indexing(options.photos, options.work, options.count, options.rounds)
    else:
        measure_queries(options.work, options.counts, options.rounds)


if __name__ == "__main__":
    main()
