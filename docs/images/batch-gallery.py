"""Takes batch-gallery.png: python docs/images/batch-gallery.py [FLAGS OF `intarsia batch`]. Needs chromium.

It reads made-up receipts as docs/batch.md does, and photographs the gallery.
"""

import io
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

with tempfile.TemporaryDirectory() as folder, sync_playwright() as playwright:
    command = [sys.executable, "-m", "benchmarks.batch_receipts", folder, "--count=4"]
    subprocess.run([*command, *sys.argv[1:]], check=True, cwd=Path(__file__).parents[2])
    flags = ["--disable-background-networking", "--disable-component-update"]
    browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
    page = browser.new_page(viewport={"width": 1250, "height": 400})
    page.goto(Path(folder, "receipts.html").as_uri())
    shot = Image.open(io.BytesIO(page.screenshot(full_page=True))).convert("RGB")
    shot.quantize(dither=Image.NONE).save(Path(__file__).with_suffix(".png"), optimize=True)
