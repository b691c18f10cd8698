"""Prints a seeded set of forms, with a folder for each schema. Needs chromium."""

import io
import json
import random
import shutil
from pathlib import Path

import pypdfium2
from PIL import Image, ImageFilter
from playwright.sync_api import sync_playwright

from benchmarks.forms.documents import SCHEMAS, Form

_COUNTRIES = ["US", "DE", "GB", "FR", "US", "NL", "IN", "ES", "IT", "PL"]
_KINDS = {"invoice": 26, "bill": 8, "receipt": 5, "booking": 5, "payslip": 5}
# The weights of the evidence were fitted on "tuning". "unseen" has two more languages and two more schemas.
SETS = {
    "tuning": (_COUNTRIES, _KINDS),
    "unseen": (
        ["PT", *_COUNTRIES, "SE"],
        {"invoice": 14, "bill": 6, "receipt": 3, "booking": 3, "inspection": 6, "rechnung": 3},
    ),
}
SCANNED_SHARE = 0.12


def make_set(name: str, folder: Path) -> list[Path]:
    countries, kinds = SETS[name]
    number = 0
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags).new_page()
        for kind, count in kinds.items():
            (own := folder / kind).mkdir(parents=True, exist_ok=True)
            (own / "schema.json").write_text(json.dumps({"type": "object", "properties": SCHEMAS[kind]}))
            truths = []
            for index in range(count):
                rng, number = random.Random(f"{name} {kind} {index}"), number + 1
                country = "DE" if kind == "rechnung" else countries[number % len(countries)]
                html, truth = Form(rng, country).make(kind)
                page.set_content(html)
                data = page.pdf(
                    **({"width": "380px", "height": "520px"} if kind == "receipt" else {"format": "A4"})
                )
                is_scan = rng.random() < SCANNED_SHARE * (3 if kind == "receipt" else 1)
                is_scan &= len(pypdfium2.PdfDocument(data)) == 1
                file = own / f"{index + 1}-{country}.{'jpg' if is_scan else 'pdf'}"
                file.write_bytes(_scanned(data, rng) if is_scan else data)
                truths.append(json.dumps({"file": file.name, **truth}) + "\n")
            (own / "truth.jsonl").write_text("".join(truths))
    return [folder / kind for kind in kinds]


def _scanned(pdf: bytes, rng: random.Random) -> bytes:
    image = pypdfium2.PdfDocument(pdf)[0].render(scale=rng.uniform(2, 2.8)).to_pil().convert("L")
    image = image.rotate(rng.uniform(-1.5, 1.5), Image.Resampling.BICUBIC, fillcolor=235)
    image.filter(ImageFilter.GaussianBlur(0.6)).save(file := io.BytesIO(), "JPEG", quality=60)
    return file.getvalue()
