"""Files as people save them give the rows that clean ones give."""

import datetime
import json
import os
import unicodedata

import openpyxl
import pytest

from intarsia.errors import InvalidRequest
from intarsia_pipelines.catalogues.text_files import detect_encoding
from intarsia_pipelines.runs.folders import matching_rows
from testbed.videos import numbered_video
from tests.media.samples import BLUE, RED, colour_tiff
from tests.pipelines.catalogues.batch_inputs import SETTINGS, draw, draw_pdf, read

CLEAN = 'id,image,prompt\n1,café.png,"Größe, in €?"\n2,b.png,"Say ""hi""\nthen stop"\n'
SEMICOLONS = 'id;image;prompt\n1;café.png;Größe, in €?\n2;b.png;"Say ""hi""\nthen stop"\n'
EXPECTED = [("1", "café.png", "Größe, in €?"), ("2", "b.png", 'Say "hi"\nthen stop')]
JSON_LINES = "".join(
    json.dumps(dict(zip(("id", "image", "prompt"), row, strict=True)), ensure_ascii=False) + "\n"
    for row in EXPECTED
)
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
SPELLINGS = {
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "no final newline.csv": CLEAN.rstrip(),
    "semicolons.csv": SEMICOLONS,
    "sep line.csv": "sep=;\n" + SEMICOLONS,
    "tabs.tsv": SEMICOLONS.replace(";", "\t"),
    "tabs.txt": SEMICOLONS.replace(";", "\t"),
    "header case and spaces.csv": CLEAN.replace("id,image,prompt", " ID , Image,PROMPT\xa0"),
    "empty rows.csv": "\n,,\n" + CLEAN.replace("\n2,", "\n\n , ,\n2,") + ",,\n\n",
    "title.csv": "Spring catalogue, all images\nExported today,,\n\n" + CLEAN,
    "title and semicolons.csv": "Catalogue, part 1, final\n" + SEMICOLONS,
    "title like the column.csv": "Image\n" + CLEAN,
    "UPPER.CSV": CLEAN,
    "padded.csv": CLEAN.replace('café.png,"Größe, in €?"', ' "café.png" , "Größe, in €?" '),
    "empty columns.csv": CLEAN.replace("prompt\n", "prompt,,\n").replace('"\n2', '",,\n2'),
    "joined.csv": CLEAN.replace("\n2,", "\n\ufeffid,image,prompt\n2,"),
    "fenced.csv": f"```csv\n{CLEAN}```\n",
    "UPPER.JSONL": JSON_LINES,
    "crlf and blanks.jsonl": JSON_LINES.replace("\n", "\r\n\r\n"),
    "key case.jsonl": JSON_LINES.replace('"image"', '" Image"', 1),
    "trailing commas.jsonl": JSON_LINES.replace("}", ",},"),
    "comments.jsonl": f"```json\n// mine\n# also\n{JSON_LINES}```",
}


def table(path, **options):
    source, rows = read(path, **options)
    assert len(source.columns) == 3
    assert [row.error for row in rows] == [""] * len(rows)
    return [(str(r.cells[source.column("id")]), r.image, r.cells[source.column("prompt")]) for r in rows]


def saved(folder, name, text, encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    return folder / name


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_reads_like_the_clean_file(tmp_path, name):
    assert table(saved(tmp_path, name, SPELLINGS[name])) == EXPECTED


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(("name", "text"), [("a.csv", CLEAN), ("a.jsonl", JSON_LINES)], ids=["csv", "jsonl"])
def test_each_encoding_reads_like_utf8(tmp_path, name, text, encoding):
    assert table(saved(tmp_path, name, text, encoding)) == EXPECTED


@pytest.mark.parametrize(
    ("encoding", "name"),
    [
        *(("cp1252", name) for name in ("Noël", "café", "Hélène", "£20")),
        ("cp1250", "Łódź"),
        ("cp1257", "Klaipėda"),
        ("cp1251", "чек"),
        ("cp932", "領収書"),
        ("gbk", "发票"),
    ],
)
def test_a_code_page_is_never_guessed_and_is_read_once_it_is_named(tmp_path, encoding, name):
    path = saved(tmp_path, "a.csv", f"image\n{name}.png\n", encoding)
    with pytest.raises(InvalidRequest, match=r"line 2, is not utf-8.*--encoding"):
        read(path)
    assert read(path, encoding=encoding)[1][0].image == f"{name}.png"


def test_the_only_accent_may_be_in_the_last_row_of_a_large_file(tmp_path):
    path = saved(tmp_path, "a.txt", f"{'a' * 200}.jpg\n" * 2000 + "café.jpg\n")
    assert read(path)[1][-1].image == "café.jpg"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_the_sample_may_end_inside_a_character(tmp_path, encoding):
    for padding in ("", "x", "xx"):
        path = saved(tmp_path, "a.txt", padding + "この写真には何が写っていますか。" * 3000, encoding)
        assert path.read_text(detect_encoding(path)) == path.read_text(encoding)


def test_a_byte_that_the_encoding_lacks_is_refused_with_its_line(tmp_path):
    (path := tmp_path / "a.csv").write_bytes(("image\n" + "é.png\n" * 10_000).encode() + b"\xe9.png\n")
    with pytest.raises(InvalidRequest, match="line 10002, is not utf-8"):
        read(path)


def test_a_workbook_with_a_title_a_margin_and_other_sheets(tmp_path):
    rows = [["Catalogue"], [], [None, "ID", " Image ", "Prompt"], [None, 1.0, *EXPECTED[0][1:]], []]
    path = workbook(tmp_path / "A.XLSX", Notes=[["Read me"]], Data=[*rows, [None, 2, *EXPECTED[1][1:]]])
    assert table(path) == EXPECTED


def test_a_workbook_keeps_numbers_dates_and_padded_codes(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["image", "code", "price", "day"])
    book.active.append(["a.png", 42, 1.5, datetime.date(2024, 3, 1)])
    book.active["B2"].number_format = "00000"
    book.save(tmp_path / "a.xlsx")
    _, [row] = read(tmp_path / "a.xlsx")
    assert row.cells == {"image": "a.png", "code": "00042", "price": 1.5, "day": "2024-03-01"}


def test_two_sheets_with_images_need_a_choice(tmp_path):
    path = workbook(tmp_path / "a.xlsx", May=[["image"], ["a.png"]], June=[["image"], ["b.png"]])
    with pytest.raises(InvalidRequest, match="'May', 'June'; pass --sheet"):
        read(path)
    assert [row.image for row in read(path, sheet="june")[1]] == ["b.png"]


def test_a_list_under_a_heading_keeps_the_commas_and_spaces_in_its_names(tmp_path):
    (path := tmp_path / "a.csv").write_text('image\nSmith, John.png\n"a, b.png"\nc ; d.png\n')
    assert [row.image for row in read(path)[1]] == ["Smith, John.png", "a, b.png", "c ; d.png"]


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("a.csv", b'sku;photo\n1;"a;b;c.png"\n', "no column 'image'.*'sku', 'photo'.*--image-column"),
        ("a.csv", b"file,type\na.png,image\nb.png,image\nc.pdf,scan\n", "no column 'image'.*'file', 'type'"),
        ("a.csv", b"image,Image\na.png,b.png\n", "2 columns are named 'image'"),
        ("a.csv", b'image,prompt\na.png,"open\nb.png,x\n', "line 2: a quote"),
        ("a.csv", b'image,prompt\na.png,"open\nb.png,"x"\n', "line 2: a quote"),
        ("a.csv", b"image\n\x01\x02\0\x03\xff\x04\n", "does not look like text"),
        ("a.csv", b"", "is empty"),
        ("a.xls", b"\xd0\xcf\x11\xe0\xa1\xb1", "save it as .xlsx"),
        ("a.xlsx", b"PK\x03\x04 cut short", "is damaged"),
        ("a.json", b'[{"image": "a.png"}]', "one object on each line"),
        ("a.jsonl", b'{"url": "a.png"}', "no key 'image', only 'url'"),
    ],
)
def test_an_ambiguous_file_is_refused_with_the_cause(tmp_path, name, data, cause):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(InvalidRequest, match=cause):
        read(tmp_path / name)


def test_a_bad_row_fails_alone(tmp_path):
    _, rows = read(saved(tmp_path, "a.csv", "image,prompt\na.png,one, two\n,Total\nb.png\n"))
    assert [row.error[:21] for row in rows] == ["line 2 has 3 cells an", "the row names no imag", ""]
    _, rows = read(saved(tmp_path, "a.jsonl", '{"image": "a.png"}\n{"image": \n[1]\n{"image": 3}\n'))
    assert [row.error[:6] for row in rows] == ["", "line 2", "line 3", "line 4"]


@pytest.mark.parametrize("heading", ["", "# mine\n", "image\n"])
@pytest.mark.parametrize("name", ["urls.txt", "urls.csv"])
def test_a_list_keeps_commas_in_its_urls(tmp_path, name, heading):
    images = ["https://example.com/w_1,h_2/x", "data:image/png;base64,AAAA", "local.JPG"]
    path = saved(tmp_path, name, heading + "\r\n\r\n".join(images), "utf-16")
    assert [row.image for row in read(path)[1]] == images


def test_another_column_can_hold_the_image(tmp_path):
    _, [row] = read(saved(tmp_path, "a.csv", "Photo URL,image\na.png,no\n"), image_column="photo_url")
    assert row.image == "a.png"


def test_paths_start_at_the_table_however_they_are_spelt(tmp_path):
    name = unicodedata.normalize("NFD", "my café.JPG")
    draw(tmp_path, f"sub/{name}")
    source, _ = read(saved(tmp_path, "a.csv", "image\n"))
    for spelling in (
        f"sub/{name}",
        "sub\\my café.jpg",
        '"sub/my\xa0café.JPG"',
        (tmp_path / "sub" / name).as_uri(),
    ):
        assert source.locate(spelling).samefile(tmp_path / "sub" / name)


def test_a_folder_is_read_in_natural_order_without_its_litter(tmp_path, caplog):
    wanted = ["2.PNG", "10.jpg", "no extension", "sub/a.Jpeg"]
    draw(tmp_path, *wanted, "._2.PNG", "__MACOSX/x.png", ".git/x.png")
    for name in (".DS_Store", "Thumbs.db", "desktop.ini", "notes.txt"):
        (tmp_path / name).write_text("x")
    (tmp_path / "sub" / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    assert [row.image for row in read(tmp_path)[1]] == wanted
    assert "not videos, images or PDFs: 2" in caplog.text


def test_a_glob_matches_upper_case_extensions_and_each_file_once(tmp_path, monkeypatch):
    monkeypatch.chdir(draw(tmp_path, "a.jpg", "b.JPG", "c.png", "sub/d.jpg", "[x]/e.png"))
    assert [row.image for row in read("**/*.jpg", "a.jpg")[1]] == ["a.jpg", "b.JPG", "sub/d.jpg"]
    assert [row.image for row in read("[x]")[1]] == ["e.png"]
    with pytest.raises(InvalidRequest, match="no such file or folder"):
        read("*.gif")


def test_a_pdf_is_one_row_or_one_for_each_page(tmp_path):
    draw_pdf(draw(tmp_path, "a.png") / "b.PDF", 3)
    (tmp_path / "c.pdf").write_bytes(b"%PDF-1.4 cut")
    assert [row.page for row in read(tmp_path)[1]] == [0, 0, 0]
    _, rows = read(tmp_path, per_page=True, pages="2-")
    assert [(row.image, row.page) for row in rows] == [("a.png", 0), ("b.PDF", 2), ("b.PDF", 3), ("c.pdf", 0)]
    assert "damaged" in rows[-1].error


def test_row_25_a_tiff_with_several_pages_is_a_row_for_each(tmp_path):
    (tmp_path / "fax.TIF").write_bytes(colour_tiff([RED, BLUE]))
    (tmp_path / "photo.tiff").write_bytes(colour_tiff([RED]))
    rows = read(tmp_path, per_page=True)[1]
    assert [(row.image, row.page) for row in rows] == [("fax.TIF", 1), ("fax.TIF", 2), ("photo.tiff", 0)]


def test_videos_are_rows_with_no_pages_and_are_no_documents(tmp_path):
    draw(tmp_path, "a.png")
    for name in ("b.MOV", "no extension"):
        (tmp_path / name).write_bytes(numbered_video(2))
    rows = read(tmp_path, per_page=True)[1]
    assert [(row.image, row.error) for row in rows] == [("a.png", ""), ("b.MOV", ""), ("no extension", "")]
    assert [row.image for row in read(tmp_path / "b.MOV")[1]] == [str(tmp_path / "b.MOV")]
    assert [row.image for row in read(saved(tmp_path, "list.txt", "b.MOV\n"))[1]] == ["b.MOV"]
    assert [row.image for row in matching_rows([str(tmp_path)])] == [str(tmp_path / "a.png")]


def test_an_openai_file_for_another_checkpoint_is_refused(tmp_path):
    def rows(*models):
        bodies = ({"model": model, "messages": [{"role": "user", "content": "Hi"}]} for model in models)
        request = {"method": "POST", "url": "/v1/chat/completions"}
        lines = (json.dumps(request | {"custom_id": str(n), "body": body}) for n, body in enumerate(bodies))
        (tmp_path / "in.jsonl").write_text("\n".join(lines))
        return read(tmp_path / "in.jsonl")[1]

    assert [row.error for row in rows("gpt-4o", SETTINGS.model, "")] == [""] * 3
    with pytest.raises(InvalidRequest, match=r"line 2 names the model 'qwen3-vl:2b'.*--model"):
        rows("gpt-4o", "qwen3-vl:2b")
