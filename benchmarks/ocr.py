"""Counts the words that OCR reads right, and its CPU time, beside Tesseract's if that is installed.

python -m benchmarks.ocr [--truth WORDS.txt] PDF...

With --truth, every page is a scan of those words. Without it, each first page is made into a poor scan,
and its text layer is the truth.
"""

import argparse
import asyncio
import io
import os
import re
import shutil
import subprocess
from collections import Counter
from contextlib import closing
from pathlib import Path

import psutil
from PIL import Image, ImageFilter

from intarsia.settings import Settings
from intarsia_media.page_reader import PageReader
from intarsia_media.words import PageWords


def words_in(text: str) -> Counter[str]:
    return Counter(re.findall(r"\w+", text.lower()))


def cpu_seconds() -> float:
    process = psutil.Process()
    return sum(sum(each.cpu_times()[:4]) for each in (process, *process.children()))


def saved(image: Image.Image, **options: object) -> bytes:
    image.save(file := io.BytesIO(), **options)
    return file.getvalue()


def poor_scan(image: Image.Image) -> bytes:
    askew = image.rotate(1.5, Image.Resampling.BICUBIC, expand=True, fillcolor="white")
    return saved(askew.filter(ImageFilter.GaussianBlur(0.6)), format="JPEG", quality=40, dpi=(150, 150))


def tesseract(picture: bytes) -> str:
    command, one_thread = ["tesseract", "-", "-", "--psm", "1"], os.environ | {"OMP_THREAD_LIMIT": "1"}
    return subprocess.run(command, input=picture, capture_output=True, env=one_thread).stdout.decode()


def report(name: str, text: str, truth: str, seconds: float) -> None:
    read, true = words_in(text), words_in(truth)
    right = (read & true).total()
    shares = f"{right / true.total():6.1%} found {right / max(read.total(), 1):6.1%} right"
    print(f"{name:48} {shares} {seconds:5.1f} CPU s", flush=True)


async def measure(reader: PageReader, path: Path, number: int, truth: str) -> None:
    if truth:
        shown = await reader.read(path, number, ocr=False)
        scan, page = path, PageWords(number, shown.width, shown.height, "absent")
        picture = saved(await reader.draw(path, page, 300), format="PNG", dpi=(300, 300))
    else:
        page = await reader.read(path, ocr=False)
        scan = picture = poor_scan(await reader.draw(path, page, 150))
        if not (truth := page.text):
            return
    began = cpu_seconds()
    text = (await reader.read(scan, number)).text
    report(f"{path.name} {number}", text, truth, (ours := cpu_seconds()) - began)
    if shutil.which("tesseract"):
        text = tesseract(picture)
        report("  Tesseract", text, truth, cpu_seconds() - ours)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--truth", type=Path)
    parser.add_argument("files", nargs="+", type=Path)
    arguments = parser.parse_args()
    truth = arguments.truth.read_text() if arguments.truth else ""
    with closing(PageReader(Settings())) as reader:
        for path in arguments.files:
            for number in range(1, await reader.count(path) + 1 if truth else 2):
                await measure(reader, path, number, truth)


if __name__ == "__main__":
    asyncio.run(main())
