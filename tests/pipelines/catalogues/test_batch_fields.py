"""Field by field: a schema's questions, the choice among values, and runs with the tiny model."""
# ruff: noqa: F811

import enum
import json
import math
import signal

import jsonschema
import openpyxl
import pytest
from pydantic import BaseModel, Field

from intarsia.errors import ConfigError, InvalidRequest
from intarsia.jobs.results import Choice, Result
from intarsia.v1.jobs_pb2 import Logprob, Logprobs
from intarsia_cli.summaries import run_batch
from intarsia_pipelines.catalogues.defaults import with_defaults
from intarsia_pipelines.catalogues.field_questions import FieldQuestions
from intarsia_pipelines.catalogues.fields import MAX_FIELDS, MAX_SCORED_VALUES, fields_of
from intarsia_pipelines.catalogues.options import FORMS_MODEL
from intarsia_pipelines.runs.journal import Answer, Entry, journal_path, open_journal
from testbed.vision import picture
from tests.cli.commands import run, running
from tests.pipelines.catalogues.batch_inputs import SETTINGS, draw, options_for, read, records
from tests.pipelines.catalogues.test_batch_command import NewJobs, batch  # noqa: F401


class Kind(enum.Enum):
    """The docstring of a class."""

    RED = "red"
    RED_PANDA = "red_panda"
    NONE = "none"


class Place(BaseModel):
    isOutdoors: bool | None
    stars: int = Field(ge=1, le=5, description="Out of five.")


class Photo(BaseModel):
    kind: Kind | None = Field(None, description="Which is it?")
    place: Place
    tags: list[Kind] = Field(max_length=2)


PHOTO = json.dumps(Photo.model_json_schema())


def schema_of(**fields):
    return json.dumps({"properties": fields})


def questions_for(tmp_path, schema, **options):
    source, [row] = read(draw(tmp_path, "a.png"))
    return FieldQuestions(
        source, options_for(tmp_path, schema=schema, per_field=True, **options), SETTINGS
    ), row


def test_a_pydantic_model_as_questions():
    kind, outdoors, stars, tags = fields_of(Photo.model_json_schema())
    assert kind.choices == {"Red": "red", "Red panda": "red_panda", "None": "none", "Unknown": None}
    assert kind.question.startswith("Which is it?\n")
    assert outdoors.choices == {"Yes": True, "No": False, "Unknown": None}
    assert (outdoors.name, outdoors.question) == ("place.isOutdoors", "Place is outdoors?\nAnswer yes or no.")
    assert stars.question == "What is the place stars? Out of five."
    fits = jsonschema.Draft202012Validator(json.loads(tags.schema)).is_valid
    assert (fits({"tags": ["red"]}), fits({"tags": ["blue"]}), fits({})) == (True, False, False)


@pytest.mark.parametrize("values", [["a", "A"], [1, "1"], ["yes", True], ["", " ", None, "null"], [0, False]])
def test_values_that_read_alike_stay_apart(values):
    [field] = fields_of({"properties": {"x": {"enum": values}}})
    assert json.dumps(list(field.choices.values())) == json.dumps(values)


def test_limits(tmp_path, caplog):
    [field] = fields_of({"properties": {"x": {"enum": list(range(MAX_SCORED_VALUES + 1))}}})
    assert (field.choices, "no probability" in caplog.text) == ({}, True)
    [field] = fields_of({"properties": {"next": {"$ref": "#"}}})
    assert field.name == "next.next.next.next"
    for schema, options, cause in (
        (schema_of(**{f"f{n}": {} for n in range(MAX_FIELDS + 1)}), {}, "more than 128 fields"),
        ('{"type": "array"}', {}, "one object"),
        (None, {}, "needs --schema"),
        (PHOTO, {"prompts": ("A", "B")}, "one --prompt"),
    ):
        with pytest.raises(InvalidRequest, match=cause):
            questions_for(tmp_path, schema, **options)


def test_a_value_is_chosen_by_all_its_tokens_against_the_blank_image(tmp_path):
    def choice(*chances):
        logprobs = [Logprobs(chosen=Logprob(logprob=math.log(chance))) for chance in chances]
        return Choice(0, logprobs=logprobs, finish_reason="stop")

    def cells():
        result = Result("", choices=[choice(0.6, 0.1), choice(0.4, 0.6)])
        answer = questions.field_answer(row, 0, result, Answer())
        return questions.cells(Entry(1, "", row, {0: answer}))

    questions, row = questions_for(tmp_path, schema_of(kind={"enum": ["cat", "dog"]}))
    questions.baselines[0] = [math.log(0.5)] * 2
    assert cells() == {"image": "a.png", "kind": "dog", "kind_probability": 0.8, "error": None}
    questions.baselines[0] = [math.log(0.01), math.log(0.12)]
    assert (cells()["kind"], cells()["kind_probability"]) == ("cat", 0.75)


@pytest.mark.parametrize(
    ("kind", "chance", "expected"),
    [
        (["string", "null"], 0.6, ("2026-03-14", 0.3, None)),
        (["string", "null"], 0.002, (None, 0.001, 'day: "03/14/2026" is probably made up')),
        ("string", 0.002, (None, 0.001, 'day: "03/14/2026" is probably made up')),
    ],
)
def test_a_date_has_the_probability_of_its_digits(tmp_path, kind, chance, expected):
    questions, row = questions_for(tmp_path, schema_of(day={"type": kind, "format": "date"}))
    [submission], blank = questions.prepare_fields(row)
    sampling = submission.job.sampling
    assert sampling.HasField("logprobs") and "format" not in sampling.json_schema
    tokens = {"" if kind == "string" else ' "': 0.1, "03/14": 0.5, "/2026": chance, '"}': 0.01}
    logprobs = [
        Logprobs(chosen=Logprob(token_bytes=t.encode(), logprob=math.log(p))) for t, p in tokens.items()
    ]
    result = Result("", choices=[Choice(0, text="".join(tokens), logprobs=logprobs, finish_reason="stop")])
    cells = questions.cells(Entry(1, "", row, {0: questions.field_answer(row, 0, result, blank)}))
    assert (cells["day"], cells["day_probability"], cells["notes"]) == expected


def test_yes_and_no_are_not_weighed_against_the_blank_image(tmp_path):
    schema = schema_of(a={"type": "boolean"}, b={"enum": ["yes", "no"]}, c={"enum": ["cat", "dog"]})
    assert list(questions_for(tmp_path, schema)[0].baseline_jobs()) == [2]


def test_fields_share_the_image_and_fit_the_schema_however_they_are_sent(
    batch, tiny_stack, tmp_path, monkeypatch
):
    picture(31_337, (128, 128)).save(tmp_path / "new.png")
    jobs = NewJobs(tiny_stack)
    assert batch(tmp_path / "new.png", tmp_path / "o.jsonl", schema=PHOTO, max_tokens=64) == 0
    [row] = records(tmp_path / "o.jsonl")
    assert list(row) == [
        "image",
        *Photo.model_fields,
        "kind_probability",
        "place.isOutdoors_probability",
        "place.stars_probability",
        "tags_probability",
        "error",
    ]
    assert Photo.model_validate(row) and 1 / 4 <= row["kind_probability"] <= 1
    with tiny_stack.client() as client:
        usages = [client.wait(job).usage for job in jobs.ids()]
    assert len(usages) == 1 + 4  # the blank image's, and the row's
    assert sum(usage.cached_tokens == 0 for usage in usages) <= 2

    monkeypatch.setattr("intarsia_pipelines.catalogues.field_feeder.GROUP_BYTES", 1)
    options = {"schema": PHOTO, "per_field": True, "max_tokens": 64}
    assert batch(tmp_path / "new.png", tmp_path / "p.jsonl", {"max_queued_batch_jobs": 2}, **options) == 0
    [again] = records(tmp_path / "p.jsonl")
    assert Photo.model_validate(again) == Photo.model_validate(row)


def test_a_field_fails_alone_and_is_retried_alone(batch, tiny_stack, tmp_path):
    schema = schema_of(ok={"type": "boolean"}, code={"type": "string", "pattern": "^[a-z]{12}$"})
    folder, out = draw(tmp_path / "in", "a.png"), tmp_path / "o.xlsx"
    (folder / "bad.jpg").write_text("not a picture")
    options = {"schema": schema, "per_field": True, "html": tmp_path / "o.html"}
    assert batch(folder, out, max_tokens=2, **options) == 3
    _, (_, ok, code, *_, error), bad = openpyxl.load_workbook(out).active.values
    assert (type(ok), code, error) == (
        bool,
        None,
        "field code: the answer was cut after 2 tokens (--max-tokens)",
    )
    assert bad[-1].count("is not an image") == 1
    assert "ok_probability" in (tmp_path / "o.html").read_text()
    (folder / "bad.jpg").unlink()
    jobs = NewJobs(tiny_stack)
    assert batch(folder, out, max_tokens=64, retry_failed=True, update=True, **options) == 0
    _, (_, same, code, *_, error) = openpyxl.load_workbook(out).active.values
    assert (same, len(code), error, len(jobs.states())) == (ok, 12, None, 1 + 2)  # 2 ask what the field means


@pytest.mark.parametrize("per_field", [False, True])
def test_a_change_of_mode_reuses_nothing(batch, tmp_path, per_field):
    folder, options = (
        draw(tmp_path / "in", "a.png"),
        {"schema": schema_of(ok={"type": "boolean"}), "max_tokens": 32},
    )
    assert batch(folder, tmp_path / "o.csv", per_field=per_field, one_answer=not per_field, **options) == 0
    with pytest.raises(ConfigError, match="--per-field was"):
        batch(folder, tmp_path / "o.csv", per_field=not per_field, one_answer=per_field, **options)


@pytest.mark.parametrize(
    ("mode", "stored"),
    [
        ({}, '{"total": "1.234,50"}'),
        ({"--per-field": True}, '{"value": "1.234,50", "": "", "probability": 0.002}'),
    ],
)
def test_a_run_that_0_2_began_ends_as_it_began(batch, tmp_path, mode, stored):
    folder, out = draw(tmp_path / "in", "a.png"), tmp_path / "o.jsonl"
    options = {"schema": schema_of(total={"type": "number"}), "max_tokens": 64}
    batch(folder, out, one_answer=True, **options)
    source, rows = read(folder)
    with open_journal(journal_path(out)) as journal:
        journal.stage(rows)
        journal.set("settings", journal.get("settings") | {"--detail": "auto"} | mode)
        journal.record(next(journal.entries()).key, 0, Answer(stored, "stop"))
    picture(5, (64, 64)).save(source.folder / "b.png")
    batch(folder, out, update=True, per_field=bool(mode), **options)
    old, new = records(out)
    assert (old["total"], old["notes"], new["image"]) == (1234.5, None, "b.png")
    assert ("total_probability" in old) == bool(mode)


@pytest.mark.parametrize(
    ("schema", "options", "begun", "expected"),
    [
        (schema_of(a={"type": "string"}), {}, None, (True, None, FORMS_MODEL)),
        (schema_of(a={"type": "boolean"}), {"detail": "high"}, None, (True, "high", "")),
        (schema_of(a={"type": "string"}), {"one_answer": True}, None, (False, "auto", "")),
        (schema_of(a={"type": "string"}), {"prompts": ("A", "B")}, None, (False, "auto", "")),
        ('{"properties": {"a": {}}, "additionalProperties": true}', {}, None, (False, "auto", "")),
        ('{"type": "array"}', {}, None, (False, "auto", "")),
        (schema_of(a={"type": "string"}), {}, {"--model": "old", "--detail": "auto"}, (False, "auto", "old")),
    ],
)
def test_what_a_schema_gets_with_no_flag(tmp_path, schema, options, begun, expected):
    with open_journal(tmp_path / "journal") as journal:
        if begun:
            journal.set("settings", begun | {"--schema": schema})
            journal.record("key", 0, Answer())
        settled, model = with_defaults(options_for("in", schema=schema, **options), journal)
    assert (settled.per_field, settled.detail, model) == expected


def test_new_weights_under_the_same_name_are_refused(batch, tiny_stack, tmp_path):
    folder, out = draw(tmp_path / "in", "a.png"), tmp_path / "o.jsonl"
    assert batch(folder, out) == 0
    # The same folder with no fleet: its files give the fingerprint that the worker announced.
    alone = tiny_stack.settings.model_copy(update={"redis_url": None})
    assert run_batch(options_for(folder, out=out, max_tokens=8), alone) == 0
    with open_journal(journal_path(out)) as journal:
        journal.set("fingerprint", "before it was retrained")
    with pytest.raises(ConfigError, match=r"other weights.*--overwrite"):
        batch(folder, out)
    jobs = NewJobs(tiny_stack)
    assert (batch(folder, out, overwrite=True), batch(folder, out), len(jobs.states())) == (0, 0, 1)


@pytest.mark.slow
def test_it_resumes_after_a_kill_and_after_ctrl_c(tiny_stack, tmp_path):
    table, out, jobs = draw(tmp_path, "a.png") / "in.csv", tmp_path / "out.jsonl", NewJobs(tiny_stack)
    table.write_text("id,image\n" + "".join(f"{n},a.png\n" for n in range(30)))
    (tmp_path / "s.json").write_text(schema_of(ok={"type": "boolean"}, kind={"enum": ["cat", "dog"]}))
    arguments = ["batch", table, "--out", out, "--schema", tmp_path / "s.json"]
    arguments += ["--redis-url", tiny_stack.settings.redis_url]
    for number, status in ((signal.SIGKILL, -9), (signal.SIGINT, 130)):
        enough = len(jobs.states()) + 8
        with running(tmp_path, *arguments, "--window=1") as command:
            command.wait_for(lambda: len(jobs.states()) >= enough, "some rows")  # noqa: B023
            command.process.send_signal(number)
            assert command.process.wait(60) == status
    assert "Resuming" in run(*arguments).stderr
    first, *rest = rows = records(out)
    assert [(row["id"], row["error"]) for row in rows] == [(str(n), None) for n in range(30)]
    assert all(row == pytest.approx(first | {"id": row["id"]}, abs=0.01) for row in rest)
    assert len(jobs.states()) <= 30 * 2 + 3 + 2  # each run's blank image, and what Ctrl-C cancelled
