"""Takes search.jpg: python docs/images/search.py FOLDER. Needs chromium.

FOLDER is `skimage/data` of scikit-image. The photos are in the public domain (NASA, SpaceX) or under CC0
(Stefan van der Walt, Rachel Michetti).
"""

import shutil
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

from PIL import Image
from playwright.sync_api import sync_playwright

from intarsia_pipelines import search

PHOTOS = ("astronaut.png", "chelsea.png", "coffee.png", "hubble_deep_field.jpg", "rocket.jpg")
source, target = Path(sys.argv[1]).resolve(), Path(__file__).resolve().with_suffix(".jpg")

with tempfile.TemporaryDirectory() as folder, chdir(folder):
    Path("photos").mkdir()
    for number, name in enumerate(PHOTOS, 2041):
        Image.open(source / name).convert("RGB").save(f"photos/IMG_{number}.jpg", quality=92)
    search("a launch into space", "photos", top=4, html="search.html", data_dir=folder)
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        page = browser.new_page(viewport={"width": 1100, "height": 300})
        page.goto(Path(folder, "search.html").as_uri())
        page.screenshot(path=target, full_page=True, quality=90)
