"""Draws receipts, extracts their fields with `intarsia batch`, and counts the right ones.

python -m benchmarks.batch_receipts FOLDER [--count 12] [--seed 0] [--style us] [FLAGS OF intarsia batch]
"""

import argparse
import datetime
import json
import random
import subprocess
import sys
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

SIZE = (400, 512)  # one tile
PROMPT = "Read the receipt. Give the store name, the date and the total as JSON."
SCHEMA = {
    "type": "object",
    "properties": {
        "store": {"type": "string", "description": "What is the name of the store?"},
        "date": {"type": "string", "format": "date", "description": "What is the date?"},
        "total": {"type": "number", "description": "What is the total?"},
    },
    "required": ["store", "date", "total"],
}
# How a date and an amount are printed.
STYLES = {
    "iso": ("%Y-%m-%d", "{:.2f}".format),
    "us": ("%m/%d/%Y", "${:,.2f}".format),
    "de": (
        "%d.%m.%Y",
        lambda amount: f"{amount:,.2f}".translate(str.maketrans(",.", ".,")),
    ),
}
ADDRESSES = {"iso": "Mill Lane, Leeds", "us": "Alder St, Dayton, OH 45402", "de": "Lindenweg, Kassel"}
NAMES = ["Maple", "Harbour", "Juniper", "Copper", "Willow", "Summit", "Lantern", "Orchard"]
TRADES = ["Market", "Bakery", "Cafe", "Grocery", "Deli"]
GOODS = ["Coffee", "Bread", "Apples", "Milk", "Cheese", "Tea", "Rice", "Soap", "Eggs", "Honey"]


def draw_receipt(rng, style="iso"):
    """A slightly turned slip on a table, and its true fields."""
    store = f"{rng.choice(NAMES)} {rng.choice(TRADES)}"
    date = datetime.date(rng.randint(2021, 2025), rng.randint(1, 12), rng.randint(1, 28))
    date_format, amount = STYLES[style]
    dearest = 2400 if style == "iso" else 90_000  # so that totals pass a thousand
    items = [(name, rng.randint(80, dearest)) for name in rng.sample(GOODS, rng.randint(2, 5))]
    subtotal = sum(cents for _, cents in items)
    total = subtotal + round(subtotal * 0.08)
    sums = [("Subtotal", subtotal), ("Tax", total - subtotal), ("TOTAL", total)]
    slip = Image.new("RGB", SIZE, (250, 248, rng.randint(235, 250)))
    pen, font = ImageDraw.Draw(slip), ImageFont.load_default(rng.randint(20, 24))
    pen.text((200, 40), store, "black", ImageFont.load_default(32), anchor="mt")
    pen.text((200, 76), ADDRESSES[style], "black", ImageFont.load_default(17), anchor="mt")
    pen.text((200, 104), f"Date: {date:{date_format}}", "black", font, anchor="mt")
    top = 135
    for group in (items, sums):
        pen.line((40, top, 360, top), "grey")
        top += 15
        for name, cents in group:
            pen.text((40, top), name, "black", font)
            pen.text((360, top), amount(cents / 100), "black", font, anchor="ra")
            top += 34
        top += 10
    image = slip.rotate(rng.uniform(-3, 3), Image.Resampling.BICUBIC, fillcolor=(120, 100, 80))
    return image, {"store": store, "date": date.isoformat(), "total": total / 100}


def is_right(given, true):
    return str(given).casefold() == true.casefold() if isinstance(true, str) else given == true


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--count", type=int, default=12)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--style", choices=STYLES, help="Default: each in turn")
    arguments, flags = parser.parse_known_args()
    folder, rng, truths = arguments.folder, random.Random(arguments.seed), {}
    (folder / "receipts").mkdir(parents=True, exist_ok=True)
    for number in range(1, arguments.count + 1):
        image, truths[f"{number}.jpg"] = draw_receipt(rng, arguments.style or [*STYLES][number % len(STYLES)])
        image.save(folder / "receipts" / f"{number}.jpg", quality=85)
    (folder / "receipt.json").write_text(json.dumps(SCHEMA, indent=2))
    out = folder / "receipts.jsonl"
    command = [sys.executable, "-m", "intarsia_cli", "batch", folder / "receipts", "--out", out, "--html"]
    command += ["--schema", folder / "receipt.json", *flags]
    command += ["--prompt", PROMPT] if "--one-answer" in flags else []
    if (status := subprocess.run(command).returncode) not in (0, 3):  # a failed row counts as wrong
        return status
    rows = {row["image"]: row for row in map(json.loads, out.read_text().splitlines())}
    marks = [
        {f: is_right(rows[name][f], true) for f, true in truth.items()} for name, truth in truths.items()
    ]
    print("| Field | Right |\n|---|---|")
    for field in SCHEMA["properties"]:
        print(f"| `{field}` | {sum(mark[field] for mark in marks)} of {len(marks)} |")
    print(f"| All three | {sum(all(mark.values()) for mark in marks)} of {len(marks)} |")
    return 0


if __name__ == "__main__":
    sys.exit(main())
