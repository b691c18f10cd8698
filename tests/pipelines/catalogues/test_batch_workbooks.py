"""A workbook gives the rows that a spreadsheet program shows."""

import datetime
import zipfile

import openpyxl
import pytest

from intarsia.errors import InvalidRequest
from tests.pipelines.catalogues.batch_inputs import draw, read


@pytest.fixture
def sheet():
    sheet = openpyxl.Workbook().active
    sheet.append(["image", "value"])
    return sheet


def rows_of(sheet, folder, *edits):
    """An edit replaces some of the sheet's XML, for what openpyxl cannot write."""
    sheet.parent.save(folder / "plain.xlsx")
    with zipfile.ZipFile(folder / "plain.xlsx") as plain, zipfile.ZipFile(folder / "a.xlsx", "w") as edited:
        for name in plain.namelist():
            data = plain.read(name)
            for old, new in edits if name.endswith("sheet1.xml") else ():
                assert old in data
                data = data.replace(old, new)
            edited.writestr(name, data)
    return [(row.image, row.cells["value"]) for row in read(folder / "a.xlsx")[1]]


@pytest.mark.parametrize(
    ("value", "number_format", "shown"),
    [
        (0.25, "0%", "25%"),
        (-0.12345, "0.00%;[Red]-0.00%", "-12.35%"),
        (1, "0.0%", "100.0%"),
        (25, '0"%"', 25),
        (12345678, "000-00-0000", "012-34-5678"),
        (42, '"INV-"0000', "INV-0042"),
        (123456, "0000", "123456"),
        (5551234, "[<=9999999]###-####;(###) ###-####", "555-1234"),
        (2125551234, "[<=9999999]###-####;(###) ###-####", "(212) 555-1234"),
        (1234.5, '"$"#,##0.00', 1234.5),
        (1234, "#,##0 [$€-407]", 1234),
        (7, "General", 7),
        (0.1 + 0.2, "General", 0.3),
        (datetime.timedelta(hours=26, minutes=5), "[h]:mm:ss", "26:05:00"),
    ],
)
def test_percentages_and_codes_are_read_as_shown_and_amounts_as_numbers(
    sheet, tmp_path, value, number_format, shown
):
    sheet.append(["a.png", value])
    sheet["B2"].number_format = number_format
    assert rows_of(sheet, tmp_path) == [("a.png", shown)]


def test_hidden_rows_are_skipped_and_a_merged_cell_counts_in_each_of_its_rows(sheet, tmp_path, caplog):
    for row in (["a.png", "shoes"], ["b.png"], ["c.png"], ["d.png"]):
        sheet.append(row)
    sheet.merge_cells("B2:B4")
    sheet.row_dimensions[2].hidden = True
    assert rows_of(sheet, tmp_path) == [("b.png", "shoes"), ("c.png", "shoes"), ("d.png", "")]
    assert "hidden or filtered out in 'Sheet' are skipped: 1" in caplog.text


def test_a_link_names_the_image_unless_the_cells_text_does(sheet, tmp_path):
    draw(tmp_path, "here.png")
    links = {"Photo": "https://example.com/a%20b.png", "Scan": "my%20scans/1.png", "here.png": "stale.png"}
    for number, (text, target) in enumerate(links.items(), 2):
        sheet.append([text, number])
        sheet.cell(number, 1).hyperlink = target
    sheet.append(['=HYPERLINK("https://example.com/c.png", "See")', 5])
    sheet.append(['=_xlfn.IMAGE("https://example.com/d.png")', 6])
    assert [image for image, _ in rows_of(sheet, tmp_path)] == [
        "https://example.com/a%20b.png",
        "my scans/1.png",
        "here.png",
        "https://example.com/c.png",
        "https://example.com/d.png",
    ]


def test_a_formula_counts_as_its_saved_value_and_is_refused_without_one(sheet, tmp_path):
    sheet.append(["a.png", "=1+1"])
    with pytest.raises(InvalidRequest, match="B2 of 'Sheet' has a formula with no saved value"):
        rows_of(sheet, tmp_path)
    assert rows_of(sheet, tmp_path, (b"<f>1+1</f>", b"<v>2</v><f>1+1</f>")) == [("a.png", 2)]


def test_a_picture_in_a_cell_is_refused_by_its_place(sheet, tmp_path):
    sheet.append(["#VALUE!", 1])
    with pytest.raises(InvalidRequest, match="A2 of 'Sheet' holds a picture"):
        rows_of(sheet, tmp_path, (b'r="A2"', b'r="A2" vm="1"'))
