"""What a journal lets a later run keep, and what it protects."""

import csv
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from intarsia.errors import ConfigError, UnknownFormat
from intarsia.settings import load_settings
from intarsia_cli.summaries import run_batch
from intarsia_pipelines.catalogues.resume import note_weights
from intarsia_pipelines.runs.journal import open_journal
from intarsia_runtime.models import load_family
from intarsia_worker.facts import model_facts
from testbed.tiny_models import tiny_checkpoint
from tests.pipelines.catalogues.batch_inputs import options_for, records

STORED = Path(__file__).parent / "fixtures" / "format-1"
# No stack can start with it, so each answer below comes from the journal.
SETTINGS = load_settings(model="some/model")


@pytest.fixture
def folder(tmp_path):
    """A finished run of the first release, without its output."""
    return shutil.copytree(STORED, tmp_path / "run")


def resume(folder, **options):
    options = {"prompts": ("What is {name}?",), "out": folder / "out.jsonl", **options}
    return run_batch(options_for(folder / "input.csv", **options), SETTINGS)


def test_a_journal_of_format_1_still_opens(folder):
    assert resume(folder) == 3
    assert [(r["name"], r["answer"], r["error"]) for r in records(folder / "out.jsonl")] == [
        ("première", "A red square.", None),
        ("second", None, "cannot read gone.png: No such file or directory"),
        ("première", "A red tile.", None),
    ]
    assert resume(folder) == 3  # its own output is no obstacle


def test_a_hub_model_that_was_updated_is_refused(folder, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository = tmp_path / "models--some--model"
    (repository / "refs").mkdir(parents=True)
    for commit in ("old", "new"):
        snapshot = shutil.copytree(tiny_checkpoint("idefics3"), repository / "snapshots" / commit)
        weights = next(snapshot.glob("*.safetensors"))
        weights.write_bytes(weights.read_bytes()[:-3] + commit.encode())
    (repository / "refs/main").write_text("old")
    assert resume(folder) == 3
    (repository / "refs/main").write_text("new")
    with pytest.raises(ConfigError, match=r"other weights.*--overwrite"):
        resume(folder)
    (repository / "refs/main").write_text("old")
    assert resume(folder) == 3


def test_a_text_model_announces_its_weights_so_a_change_is_refused(folder):
    models = (load_settings(model=str(tiny_checkpoint("llama", seed))) for seed in (0, 1))
    old, new = (model_facts(load_family(settings)).fingerprint for settings in models)
    with open_journal(folder / "out.jsonl.journal") as journal:
        note_weights(journal, old, options_for(), SETTINGS)
        with pytest.raises(ConfigError, match="other weights"):
            note_weights(journal, new, options_for(), SETTINGS)


def test_changed_settings_are_refused_by_name(folder):
    with pytest.raises(ConfigError, match=r"--prompt was \['What is \{name\}\?'\].*--overwrite"):
        resume(folder, prompts=("Other",))
    with pytest.raises(ConfigError, match=r"--max-tokens was 1024.*--retry-failed"):
        resume(folder, max_tokens=2000)
    with pytest.raises(ConfigError, match="--max-pixels was not given"):
        resume(folder, max_pixels=5000)
    assert resume(folder) == 3


def test_changed_rows_need_update_which_keeps_the_rest(folder):
    lines = (folder / "input.csv").read_text().splitlines(keepends=True)
    (folder / "input.csv").write_text("".join(lines[:2] + lines[3:]))
    with pytest.raises(ConfigError, match=r"its rows differ.*--update"):
        resume(folder)
    assert resume(folder, update=True) == 0
    assert [r["answer"] for r in records(folder / "out.jsonl")] == ["A red square.", "A red tile."]


def test_a_table_saved_in_another_encoding_is_the_same_input(folder):
    (folder / "input.csv").write_text((folder / "input.csv").read_text().replace(",", ";"), "utf-16")
    assert resume(folder) == 3


def test_an_image_with_other_content_is_a_change_and_loses_nothing(folder):
    content = (folder / "red.png").read_bytes()
    (folder / "red.png").write_bytes(content + b"x")
    with pytest.raises(ConfigError, match=r"red\.png has other content"):
        resume(folder)
    (folder / "red.png").write_bytes(content)
    assert resume(folder) == 3


@pytest.mark.parametrize("name", ["out.jsonl", "out.html"])
def test_an_unrelated_or_edited_file_is_left_alone(folder, name):
    (folder / name).write_text("mine")
    with pytest.raises(ConfigError, match="not written by this batch"):
        resume(folder, html=folder / "out.html")
    assert (folder / name).read_text() == "mine"


def test_after_an_edit_the_message_says_what_each_remedy_does_to_the_answers(folder):
    resume(folder)
    answers = records(out := folder / "out.jsonl")
    out.write_text("edited")
    with pytest.raises(ConfigError, match=r"Move it away.*keeps the answers.*--overwrite.*discards those"):
        resume(folder)
    out.rename(folder / "mine.jsonl")
    assert resume(folder) == 3 and records(out) == answers


def test_the_input_is_never_the_output(folder):
    with pytest.raises(ConfigError, match="is the input"):
        resume(folder, out=folder / "input.csv", overwrite=True)


def test_a_failed_write_leaves_the_old_output_whole(folder, monkeypatch):
    resume(folder)
    before = {path: path.read_bytes() for path in folder.iterdir() if path.suffix != ".journal"}

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        resume(folder)
    assert {path: path.read_bytes() for path in folder.iterdir() if path.suffix != ".journal"} == before


def test_one_run_at_a_time(folder):
    with (
        open_journal(folder / "out.jsonl.journal"),
        pytest.raises(ConfigError, match="another `intarsia batch`"),
    ):
        resume(folder)


def test_a_later_format_and_a_strangers_file_are_refused(folder):
    path = folder / "out.jsonl.journal"
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 2")
    with pytest.raises(UnknownFormat, match="has format 2"):
        resume(folder)
    path.write_text("Dear diary, " * 100)
    with pytest.raises(UnknownFormat, match="not a batch journal"):
        resume(folder, overwrite=True)
    assert path.read_text() == "Dear diary, " * 100


def test_a_csv_has_the_mark_by_which_excel_knows_utf8(folder):
    (folder / "out.jsonl.journal").rename(folder / "out.csv.journal")
    resume(folder, out=folder / "out.csv")
    assert (folder / "out.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    with (folder / "out.csv").open(encoding="utf-8-sig") as file:
        assert next(csv.DictReader(file))["name"] == "première"


def test_a_run_keeps_the_default_prompt_that_it_began_with(folder):
    with open_journal(folder / "out.jsonl.journal") as journal:
        journal.set("settings", journal.get("settings") | {"--prompt": []})
    for name in ("first.html", "second.html"):
        resume(folder, prompts=(), html=folder / name)
        assert '"prompts": ["Describe this image."]' in (folder / name).read_text()


def test_the_answer_of_a_row_that_was_removed_leaves_the_journal(folder):
    *kept, _ = (folder / "input.csv").read_bytes().splitlines(keepends=True)
    (folder / "input.csv").write_bytes(b"".join(kept))
    assert resume(folder, update=True) == 3
    stored = b"".join(path.read_bytes() for path in folder.glob("out.jsonl.journal*"))
    assert b"A red square." in stored and b"A red tile." not in stored
