"""`intarsia search` and `intarsia_pipelines.search`, on tiny SigLIP. Most tests share one server."""

import json
import logging
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from intarsia.errors import ImageError, InvalidRequest, UnknownFormat
from intarsia_pipelines import search
from intarsia_pipelines.searching.embedding import Embedder
from testbed import embedder_oracle
from testbed.tiny_models import tiny_checkpoint
from tests.cli.commands import run, running, the_one_line
from tests.gateway.calls import file_of, picture
from tests.support.browser import PHONE, chromium, watched_page
from tests.support.embedder_server import serving_embedders
from tests.support.text_pdfs import text_pdf

pytestmark = pytest.mark.slow

QUERY = "a dog on a beach"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving_embedders(tmp_path_factory.mktemp("server")) as server:
        yield server


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "photos" / "old").mkdir(parents=True)
    for seed in range(6):
        picture(seed).save((folder if seed > 3 else folder.parent) / f"{seed}.png")
    return folder.parent


@pytest.fixture
def find(server, folder, tmp_path):
    flags = {"server": server.base_url, "data_dir": tmp_path / "data", "top": 100}
    return lambda query=QUERY, folder=folder, **own: search(query, folder, **flags | own)


@pytest.fixture
def sent(monkeypatch):
    """The files that went to the model."""
    files, content_of = [], Embedder.content_of
    monkeypatch.setattr(
        Embedder, "content_of", lambda self, data: files.append(data) or content_of(self, data)
    )
    return files


def names(matches, folder):
    return sorted(str(match.path.relative_to(folder)) for match in matches)


def test_the_command_starts_a_stack_and_scores_as_transformers_does(folder, tmp_path):
    model, before = tiny_checkpoint("siglip"), sorted(folder.rglob("*"))
    flags = ["--model", model, "--data-dir", tmp_path / "data", "--device=cpu", "--encoder-nice=0"]
    result = run("search", QUERY, folder, "--json", "--top=4", *flags)
    assert result.returncode == 0, result.stderr
    found, oracle, paths = json.loads(result.stdout), embedder_oracle.load(model), list(folder.rglob("*.png"))
    expected = dict(
        zip(map(str, paths), oracle.images(map(Image.open, paths)) @ oracle.texts([QUERY])[0], strict=True)
    )
    assert [set(each) for each in found] == [{"path", "score"}] * 4
    scores = [each["score"] for each in found]
    np.testing.assert_allclose(scores, [expected[each["path"]] for each in found], atol=0.01)
    np.testing.assert_allclose(scores, sorted(expected.values(), reverse=True)[:4], atol=0.01)
    assert scores == sorted(scores, reverse=True) and sorted(folder.rglob("*")) == before


def test_a_later_run_encodes_only_what_is_new(find, folder, sent):
    first = {match.path.name: match.score for match in find()}
    assert len(first) == len(sent) == 6
    sent.clear()
    (folder / "old").rename(folder / "moved")
    shutil.copy(folder / "0.png", folder / "copy.PNG")
    (folder / "1.png").unlink()
    dates = (folder / "2.png").stat()
    picture(20).save(folder / "2.png")
    os.utime(folder / "2.png", ns=(dates.st_atime_ns, dates.st_mtime_ns))
    picture(21).save(folder / "new.jpg")
    later = find()
    assert names(later, folder) == [
        "0.png",
        "2.png",
        "3.png",
        "copy.PNG",
        "moved/4.png",
        "moved/5.png",
        "new.jpg",
    ]
    assert sorted(sent) == sorted((folder / name).read_bytes() for name in ("2.png", "new.jpg"))
    scores = {match.path.name: match.score for match in later}
    assert (scores["4.png"], scores["copy.PNG"]) == (first["4.png"], first["0.png"]) and scores[
        "2.png"
    ] != first["2.png"]
    elsewhere = folder.rename(folder.with_name("photos 2"))
    assert names(find(folder=elsewhere / "moved"), elsewhere) == ["moved/4.png", "moved/5.png"]
    assert len(find(folder=elsewhere)) == 7 and len(sent) == 2


def test_an_example_finds_its_copy_and_a_pdf_is_searched_by_page(find, folder, tmp_path):
    pages = [picture(seed, (200, 200)) for seed in range(30, 48)]
    pages[0].save(folder / "album.pdf", save_all=True, append_images=pages[1:])
    pages[16].save(example := tmp_path / "example.jpg")
    found = find(None, like=example)
    assert (found[0].path, found[0].page) == (folder / "album.pdf", 17) and found[0].score > 0.99
    assert sorted(match.page for match in found) == [0] * 6 + list(range(1, 19))
    example.write_text("no picture")
    with pytest.raises(ImageError, match=r"example\.jpg: the file is not an image"):
        find(None, like=example)


def test_a_bad_file_is_named_and_costs_no_other(find, folder, sent, caplog):
    (folder / "cut.jpg").write_bytes(file_of(picture(1, (400, 400)), "JPEG")[:700])
    (folder / "cut.pdf").write_bytes(text_pdf(["One"])[:40])
    (folder / "empty.png").touch()
    (folder / "notes.txt").write_text("no picture")
    (folder / "._0.png").write_text("a Mac's litter")
    (folder / "gone.png").symlink_to("nothing")
    (folder / "loop").symlink_to(".")
    os.mkfifo(folder / "pipe.png")
    picture(9).save(odd := folder / os.fsdecode(b"caf\xe9\n.png"))
    for _ in range(2):
        caplog.clear()
        with caplog.at_level(logging.WARNING, "intarsia_pipelines"):
            found = find()
        assert len(found) == 7 and odd in [match.path for match in found] and len(sent) == 10
        assert "empty.png is left out: the file is empty" in caplog.text
        assert sorted(record.args[0].name for record in caplog.records) == [
            "cut.jpg",
            "cut.pdf",
            "empty.png",
            "pipe.png",
        ]
    find(retry_failed=True)
    assert len(sent) == 13


def test_a_killed_run_keeps_what_it_had_done(server, find, folder, tmp_path, sent):
    for seed in range(6, 200):
        picture(seed).save(folder / f"{seed}.png")

    def num_indexed():
        for path in (tmp_path / "data/search").glob("*.sqlite"):
            with closing(sqlite3.connect(path)) as index:
                if index.execute("SELECT 1 FROM sqlite_master WHERE name = 'items'").fetchall():
                    return index.execute("SELECT count(*) FROM items").fetchone()[0]
        return 0

    with running(
        tmp_path, "search", QUERY, folder, "--server", server.base_url, "--data-dir", tmp_path / "data"
    ) as first:
        first.wait_for(num_indexed, "a first picture")
    kept, resumed = num_indexed(), find(top=1000)
    assert 0 < kept < 200 == len(resumed) and len(sent) == 200 - kept
    assert resumed == find(top=1000, data_dir=tmp_path / "fresh", server=None, redis_url=server.redis_url)


def test_an_index_belongs_to_one_model_and_one_format(find, tmp_path, sent):
    expected = find()
    [path] = (tmp_path / "data/search").glob("*.sqlite")

    def change(script):
        with closing(sqlite3.connect(path)) as index:
            index.executescript(script)

    change("UPDATE maker SET fingerprint = 'other weights'; UPDATE items SET data = zeroblob(length(data))")
    assert find() == expected and len(sent) == 12
    change("PRAGMA user_version = 2")
    with pytest.raises(UnknownFormat, match="has format 2"):
        find()
    path.write_bytes(b"damaged" * 1000)
    with pytest.raises(UnknownFormat, match="delete it"):
        find()


def test_mistakes_get_one_line(server, find, folder, tmp_path):
    for model, words in ((server.texts, "embeds only text"), (server.chat, "is a chat model")):
        with pytest.raises(InvalidRequest, match=words):
            find(model=model)
    assert "is not a folder" in the_one_line(run("search", QUERY, folder / "0.png"))
    assert "--duplicates FOLDER" in run("search", folder).stderr
    (mine := tmp_path / "mine.html").write_text("<p>mine")
    assert "no search wrote it" in the_one_line(run("search", QUERY, folder, "--html", mine))
    assert mine.read_text() == "<p>mine"


def test_the_page_shows_each_match_and_keeps_names_as_text(find, folder, tmp_path):
    name, query = "<img src=x onerror=alert(1)> #1.png", "</title><script>x</script>"
    picture(7).save(folder / name)
    found = find(query, html=(html := tmp_path / "found.html"))
    with chromium() as browser, watched_page(browser, html.as_uri(), viewport=PHONE) as page:
        page.goto(html.as_uri())
        assert page.title() == query
        assert page.locator("h2").all_inner_texts() == [str(each.path.relative_to(folder)) for each in found]
        assert page.evaluate("[...document.links].map(a => a.href)") == [
            Path(each.path).as_uri() for each in found
        ]
        page.wait_for_function("[...document.images].filter(each => each.naturalWidth).length == 7")
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
