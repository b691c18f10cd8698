"""Prompts, schemas and the written table, without a stack."""

import csv
import json

import openpyxl
import pytest

from intarsia.errors import InvalidRequest
from intarsia_pipelines.catalogues.outputs import WRITERS
from intarsia_pipelines.catalogues.questions import TableQuestions
from intarsia_pipelines.runs.journal import Answer, Entry
from tests.pipelines.catalogues.batch_inputs import SETTINGS, draw, options_for, read, records

FORMULAS = ["=1+1", "+A1", "-2+3", "@SUM(A1)", "\t=1", " \n=1", "＝1", '=HYPERLINK("x")']


def questions_for(tmp_path, text, **options):
    (tmp_path / "a.csv").write_text(text)
    source, rows = read(tmp_path / "a.csv")
    return TableQuestions(source, options_for("a.csv", **options), SETTINGS), rows


def written(tmp_path, suffix, values):
    path = tmp_path / f"out{suffix}"
    WRITERS[suffix](path, ["=name"], ({"=name": value} for value in values))
    return path


def test_a_prompt_takes_cells_once_and_leaves_other_braces(tmp_path):
    prompts = ("A {product name}, {{id}}", 'As {"a": {"b": 1}} for {ID}')
    questions, [row] = questions_for(tmp_path, "id,image,Product Name\n7,a.png,{id}\n", prompts=prompts)
    assert questions.prompts(row) == ["A {id}, {id}", 'As {"a": {"b": 1}} for 7']


def test_a_misspelt_column_is_refused(tmp_path):
    with pytest.raises(InvalidRequest, match=r"\{nmae\}, which is no column; the input has 'image', 'name'"):
        questions_for(tmp_path, "image,name\na.png,x\n", prompts=("{nmae}",))
    with pytest.raises(InvalidRequest, match="no column 'sku'"):
        questions_for(tmp_path, "image\na.png\n", id_column="sku")


@pytest.mark.parametrize(
    ("prompts", "expected"),
    [
        ((), [["Own {image}"], ["Describe this image in one sentence."]]),
        (("Other",), [["Own {image}"], ["Other"]]),
        (("{prompt}!",), [["Own {image}!"], ["!"]]),
        (("A", "B"), [["A", "B"], ["A", "B"]]),
    ],
)
def test_a_rows_own_prompt(tmp_path, prompts, expected):
    questions, rows = questions_for(tmp_path, "image,prompt\na.png,Own {image}\nb.png,\n", prompts=prompts)
    assert list(map(questions.prompts, rows)) == expected


def test_result_columns_never_replace_the_inputs(tmp_path):
    schema = json.dumps({"$ref": "#/$defs/R", "$defs": {"R": {"properties": {"total": {}, "items": {}}}}})
    questions, [row] = questions_for(tmp_path, "image,Total,error\na.png,1,x\n", schema=schema)
    cells = questions.cells(Entry(1, "", row, {0: Answer('{"total": 2, "items": ["a"]}', "stop")}))
    inputs = {"image": "a.png", "Total": "1", "error": "x"}
    assert cells == {**inputs, "result_total": 2, "items": ["a"], "result_error": None}


def test_an_open_schema_keeps_the_whole_answer(tmp_path):
    schema = json.dumps({"type": "object", "properties": {"a": {}}, "additionalProperties": True})
    questions, _ = questions_for(tmp_path, "image\na.png\n", schema=schema)
    assert questions.columns == ["image", "a", "answer", "error"]


def test_a_schema_that_cannot_be_enforced_is_refused_at_once(tmp_path):
    with pytest.raises(InvalidRequest, match="cannot be enforced"):
        questions_for(tmp_path, "image\na.png\n", schema='{"type": "strnig"}')


def test_csv_holds_no_formula_and_keeps_numbers(tmp_path):
    path = written(tmp_path, ".csv", [*FORMULAS, "a;=1+1", "-1.5", -2, "a - b\n- c", "caf\udce9"])
    with path.open(newline="", encoding="utf-8-sig") as file:
        header, *cells = (cell for [cell] in csv.reader(file))
    assert header == "'=name"
    assert all(cell.startswith("'") for cell in cells[: len(FORMULAS)])
    assert cells[len(FORMULAS) :] == ["a;'=1+1", "-1.5", "-2", "a - b\n- c", "caf\\udce9"]


def test_xlsx_holds_text_as_text(tmp_path, caplog):
    values = [*FORMULAS, "#N/A", "007", 2.5, True]
    path = written(tmp_path, ".xlsx", [*values, 10**17 + 1, "a\x01", {"k": "é"}, "x" * 40_000])
    cells = [cell for [cell] in openpyxl.load_workbook(path).active.iter_rows()]
    assert {cell.data_type for cell in cells} == {"s", "n", "b"}
    changed = [str(10**17 + 1), "a\ufffd", '{"k": "é"}', "x" * 32_767]
    assert [cell.value for cell in cells] == ["=name", *values, *changed]
    assert "1 cells were cut" in caplog.text


def test_jsonl_keeps_every_value_on_one_line(tmp_path):
    values = [*FORMULAS, "a\u2028b\x85", "caf\udce9", {"k": [1, None]}]
    assert [record["=name"] for record in records(written(tmp_path, ".jsonl", values))] == values


def test_only_the_default_caption_ends_with_its_first_paragraph(tmp_path):
    (table := draw(tmp_path, "a.png") / "in.csv").write_text("image,prompt\na.png,\na.png,Write a report.\n")
    source, rows = read(table)
    questions = TableQuestions(source, options_for(table), SETTINGS)
    caption, report = (questions.prepare(row).submissions[0].job.sampling for row in rows)
    assert (caption.stop, caption.include_stop_str_in_output, report.stop) == ([".\n"], True, [])


@pytest.mark.parametrize(("begun_with", "is_shown"), [((), True), (("Describe this image.",), False)])
def test_one_answer_is_shown_its_schema_unless_a_release_began_the_run(tmp_path, begun_with, is_shown):
    source, [row] = read(draw(tmp_path, "a.png"))
    options = options_for(tmp_path, schema='{"properties": {"ok": {"type": "boolean"}}}', one_answer=True)
    [submission] = TableQuestions(source, options, SETTINGS, *begun_with).prepare(row).submissions
    assert submission.job.sampling.shows_schema == is_shown
