"""`search --duplicates` finds a picture that was saved again, and passes over one that is only alike."""

import json
import shutil

import numpy as np
from PIL import Image

from intarsia_pipelines import duplicates
from intarsia_pipelines.searching import likeness
from testbed.picture_copies import copies_of, look_alikes, near_misses_of, saved
from tests.cli.commands import SAMPLE, run
from tests.support.text_pdfs import text_pdf


def grouped(tmp_path, files):
    (folder := tmp_path / "photos").mkdir(exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return [[path.name for path in group] for group in duplicates(folder, data_dir=tmp_path / "data")]


def assert_only_copies_are_grouped(tmp_path, paths):
    files, expected = {}, []
    for path in paths:
        image = Image.open(path).convert("RGB")
        copies = {f"{path.stem}-{name}": data for name, data in copies_of(image).items()}
        files |= copies | {f"{path.stem}-{name}": data for name, data in near_misses_of(image).items()}
        expected.append(sorted(copies))
    groups = grouped(tmp_path, files)
    assert sorted(map(sorted, groups)) == sorted(expected)
    assert all(group[0].endswith("enlarged.jpg") for group in groups)


def test_copies_of_a_drawing_are_found_and_edits_are_not(tmp_path):
    assert_only_copies_are_grouped(tmp_path, [SAMPLE])


def test_copies_of_photos_are_found_and_edits_are_not(tmp_path, shared_images):
    assert_only_copies_are_grouped(
        tmp_path, [shared_images / f"photos/{name}.jpg" for name in ("cat", "rocket")]
    )


def test_pages_that_differ_in_one_digit_are_no_copies(tmp_path):
    pictures = look_alikes()
    files = {f"{name}.png": saved(image, "PNG", compress_level=1) for name, image in pictures.items()}
    files["again.jpg"] = saved(pictures["invoice-1386"], "JPEG", quality=70)
    assert [sorted(group) for group in grouped(tmp_path, files)] == [["again.jpg", "invoice-1386.png"]]


def test_files_of_several_pages_are_copies_only_if_equal_and_a_link_is_none(tmp_path):
    first, *others = (Image.new("RGB", (40, 40), colour) for colour in ("red", "green", "blue"))
    files = {
        f"{n}.{kind}": saved(first, kind, save_all=True, append_images=[each])
        for n, each in enumerate(others)
        for kind in ("GIF", "TIFF")
    }
    files |= {"a.pdf": text_pdf(["One"]), "b.pdf": text_pdf(["One"]), "c.pdf": text_pdf(["Two"])}
    assert grouped(tmp_path, files) == [["a.pdf", "b.pdf"]]
    (tmp_path / "photos/b.pdf").unlink()
    (tmp_path / "photos/link.pdf").symlink_to("a.pdf")
    assert grouped(tmp_path, {}) == []


def test_the_command_prints_lists_of_paths(tmp_path):
    paths = [str(shutil.copy(SAMPLE, tmp_path / name)) for name in ("a.png", "b.png")]
    flags = ["--data-dir", tmp_path / ".data", "--html", tmp_path / "copies.html"]
    assert json.loads(run("search", "--duplicates", tmp_path, "--json", *flags).stdout) == [paths]
    assert run("search", "--duplicates", tmp_path, *flags).stdout.splitlines() == paths
    assert (tmp_path / "copies.html").read_text().count("<img") == 2


def test_the_search_by_brightness_misses_no_near_sketch():
    random = np.random.default_rng(0)
    originals = random.integers(0, 100, (700, likeness.SKETCH_BYTES)) + random.integers(5, 150, (700, 1))
    copies = originals + random.integers(-4, 5, originals.shape)
    found = {}
    for some in likeness.nearest_earlier(np.vstack([originals, copies]).astype(np.uint8)):
        found |= some
    assert found == {700 + row: [row] for row in range(700)}
