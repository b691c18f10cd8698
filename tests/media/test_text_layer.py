"""The words of a PDF's own layer: all that a reader sees, and nothing else."""

import asyncio
import os
import random
from contextlib import closing

import psutil
import pytest
from PIL import ImageOps

from intarsia.errors import ImageError
from intarsia.settings import Settings
from intarsia_media.page_reader import PageReader
from intarsia_media.pdf import PdfProcess
from tests.media.samples import pdf_stream, raw_pdf
from tests.support.browser import chromium

FONTS = {b"F": b"Helvetica", b"B": b"Helvetica-Bold", b"I": b"Times-Italic", b"M": b"Courier"}
SEEN = b"BT /F 12 Tf 20 170 Td (The lorry brought 4821 bricks) Tj ET "
SECRET = b"BT /F 12 Tf 20 100 Td (Pay 9356 now) Tj ET"


def pdf(content, *objects, page=b"", catalogue=b"", resources=b"", font=b""):
    """A page of 300 by 200 points, whose size is inherited. `objects` are numbered from 5."""
    fonts = b"".join(
        b"/%s<</Type/Font/Subtype/Type1/BaseFont/%s%s>>" % (*each, font) for each in FONTS.items()
    )
    return raw_pdf(
        b"<</Type/Catalog/Pages 2 0 R%s>>" % catalogue,
        b"<</Type/Pages/Kids[3 0 R]/Count 1/MediaBox[0 0 300 200]>>",
        b"<</Type/Page/Parent 2 0 R/Contents 4 0 R/Resources<</Font<<%s>>%s>>%s>>" % (fonts, resources, page),
        pdf_stream(content),
        *objects,
    )


def to_unicode(pairs):
    lines = b"".join(
        b"<%02x> <%s>\n" % (ord(a), b.encode("utf-16-be").hex().encode()) for a, b in pairs.items()
    )
    space = b"1 begincodespacerange <00> <ff> endcodespacerange"
    return pdf_stream(b"begincmap %s %d beginbfchar\n%sendbfchar endcmap" % (space, len(pairs), lines))


@pytest.fixture(scope="module")
def run():
    """Calls a method of one reader, whose processes the tests share."""
    with asyncio.Runner() as runner:
        reader = PageReader(Settings())
        yield lambda method, *arguments, **options: runner.run(getattr(reader, method)(*arguments, **options))
        reader.close()


@pytest.fixture
def read(run):
    return lambda data: run("read", data, ocr=False)


def test_a_large_sign_of_tex_is_spelt_by_its_code(read):
    font = (
        b"<</Type/Font/Subtype/Type3/BaseFont/CMEX10/Encoding<</Differences[88/summationdisplay]>>"
        b"/FontBBox[0 -1 1 0]/FontMatrix[1 0 0 1 0 0]/CharProcs<</summationdisplay 6 0 R>>"
        b"/FirstChar 88/LastChar 88/Widths[1]>>"
    )
    data = pdf(SEEN + b"BT /X 12 Tf 20 100 Td (X) Tj ET", font, pdf_stream(b"1 0 d0 0 -1 1 1 re f"))
    assert read(data.replace(b"/Font<<", b"/Font<</X 5 0 R")).words[-1].text == "∑"


@pytest.mark.parametrize(
    "hidden",
    [
        b"3 Tr " + SECRET,
        b"1 g " + SECRET,
        b"0.99 g " + SECRET,
        b"0 0 1 rg 0 90 300 30 re f " + SECRET,
        SECRET + b" 1 g 0 90 300 30 re f",
        SECRET + b" 0 99 300 9 re f",  # the tail of the y shows
        b"0 0 10 10 re W n " + SECRET,
        b"1 0 0 1 400 0 cm " + SECRET,
        b"0.05 0 0 0.05 50 50 cm " + SECRET,
        b"/Clear gs " + SECRET,
        b"/OC/Off BDC " + SECRET + b" EMC",
        b"1 0 0 1 0 70 cm 3 Tr " + SECRET,  # where the seen words are
    ],
)
def test_hidden_text_stays_out(read, hidden):
    page = read(
        pdf(
            SEEN + hidden,
            b"<</Type/OCG/Name(Off)>>",
            catalogue=b"/OCProperties<</OCGs[5 0 R]/D<</OFF[5 0 R]>>>>",
            resources=b"/ExtGState<</Clear<</ca 0>>>>/Properties<</Off 5 0 R>>",
        )
    )
    assert (page.verdict, page.text, page.num_hidden) == ("sound", "The lorry brought 4821 bricks", 3)


@pytest.mark.parametrize(
    ("content", "text"),
    [
        (b"0 90 300 30 re f 1 g " + SECRET, "Pay 9356 now"),
        (b"0.85 g " + SECRET, "Pay 9356 now"),
        (b"1 Tr " + SECRET, "Pay 9356 now"),
        (SECRET + b" 1 0 0 1 0.4 0 cm " + SECRET, "Pay 9356 now"),
        (SECRET + b" BT /F 12 Tf 20.5 99.5 Td (Pay ) Tj (9356 now) Tj ET", "Pay 9356 now"),
        (b"3 Tr " + SECRET + b" 0 Tr " + SECRET, "Pay 9356 now"),
        (SECRET + b" 1 g 44 95 28 16 re f 0 g BT /F 12 Tf 44 100 Td (4821) Tj ET", "Pay 4821 now"),
        (b"BT /F 12 Tf 20 100 Td [(no) -260 (spaces) -260 (writ) 30 (ten)] TJ ET", "no spaces written"),
        (b"BT /F 12 Tf 3 Tc 20 100 Td (SPACED OUT) Tj ET", "SPACED OUT"),
        (
            b"BT /F 12 Tf 20 100 Td [(W) -300 (I) -300 (D) -300 (E) -900 (O) -300 (N) -300 (E)] TJ ET",
            "WIDE ONE",
        ),
        (b"BT /F 12 Tf 40 Tc 20 100 Td (12) Tj ET", "1 2"),
        (b"BT /F 12 Tf 20 100 Td [(1) -300 (2) -300 (3) -300 (4) -300 (5)] TJ ET", "1 2 3 4 5"),
        (b"BT /F 12 Tf 20 100 Td (of\\256ce hy-) Tj 0 -14 Td (phen) Tj ET", "office hy-\nphen"),
        (b"BT /F 12 Tf 20 100 Td [(M\\310) 440 (uller)] TJ ET", "Müller"),
        (b"BT /F 6 Tf 20 100 Td (a . b , _ - l) Tj ET", "a . b , _ - l"),
        (b"BT /F -12 Tf -1 0 0 -1 20 100 Tm (twice turned) Tj ET", "twice turned"),
    ],
)
def test_seen_text_is_read_as_it_looks(read, content, text):
    assert read(pdf(content)).text == text


def test_values_join_their_labels_and_prose_keeps_its_columns(read):
    def column(x, y, *lines):
        return b"BT /F 8 Tf 10 TL %d %d Td %s ET " % (x, y, b"".join(b"(%s)'" % line for line in lines))

    form = column(20, 190, b"Name:", b"Total:") + column(90, 190, b"Ada King", b"12.50")
    prose = column(20, 100, b"one two three four five", b"six.") + column(160, 100, b"a b c d e f", b"g.")
    assert read(pdf(form + prose)).text.splitlines() == [
        *("Name: Ada King", "Total: 12.50"),
        *("one two three four five", "six.", "a b c d e f", "g."),
    ]


def test_words_have_their_places_and_styles(read):
    content = b"BT /B 10 Tf 2 0 0 2 20 150 Tm (10) Tj /F 6 Tf 4 Ts (6) Tj 0 Ts "
    content += b"/I 10 Tf ( so) Tj /M 10 Tf ( x) Tj ET"
    ten, six, so, x = read(pdf(content)).words
    assert (ten.text, ten.size, ten.baseline, ten.bold, ten.glued) == ("10", 20, 50, True, False)
    assert ten.box == pytest.approx((20, 34, 42.2, 54), abs=0.1)
    assert (six.text, six.size, six.baseline, six.bold, six.glued) == ("6", 12, 42, False, True)
    assert (so.italic, so.glued, so.monospace, x.monospace) == (True, False, False, True)


@pytest.mark.parametrize("rotate", [0, 90, 180, 270])
@pytest.mark.parametrize("matrix", [b"1 0 0 1", b"0 1 -1 0", b"-1 0 0 -1", b"0 -1 1 0"])
def test_a_turned_and_cropped_page_is_upright_and_its_picture_agrees(run, read, rotate, matrix):
    content = b"BT /F 20 Tf %s 150 100 Tm (HELM) Tj ET BT /F 9 Tf 2 2 Td (cut off) Tj ET" % matrix
    data = pdf(content, page=b"/Rotate %d/CropBox[50 20 290 190]" % rotate)
    page = read(data)
    [word] = page.words
    assert (word.text, word.angle) == ("HELM", 0)
    left, _, right, bottom = ImageOps.invert(run("draw", data, page, 72)).getbbox()
    assert (left, right, bottom) == pytest.approx((word.box.left, word.box.right, word.baseline), abs=2)
    assert run("draw", data, page, 144, word.box).size == pytest.approx((2 * word.box.width, 40), abs=2)


def test_a_wrong_mapping_is_not_trusted(read):
    letters = "abcdefghijklmnopqrstuvwxyz"
    content = b"BT /F 12 Tf 20 100 Td (the quick brown fox jumps over a lazy dog) Tj ET"
    mappings = [
        *(random.Random(seed).sample(letters, 26) for seed in range(5)),
        [chr(0xE000 + at) for at in range(26)],
        [chr(0xE0 + at) for at in range(26)],
    ]
    for wrong in mappings:
        page = read(
            pdf(content, to_unicode(dict(zip(letters, wrong, strict=True))), font=b"/ToUnicode 5 0 R")
        )
        assert (page.verdict, page.words) == ("unmapped", [])


@pytest.mark.parametrize(("spelt", "wanted"), [("i", "\ufffdnal"), ("fi", "final")])
def test_a_ligature_that_is_mapped_to_its_last_letter_is_not_trusted(read, spelt, wanted):
    content = b"BT /F 12 Tf 20 100 Td (this is his \\256nal visit in spring) Tj ET"
    page = read(pdf(content, to_unicode({"\xae": spelt}), font=b"/ToUnicode 5 0 R"))
    assert [word.text for word in page.words] == ["this", "is", "his", wanted, "visit", "in", "spring"]


def test_rules_fills_pictures_and_drawings(read):
    picture = b"q 40 0 0 30 200 20 cm BI /W 2/H 1/BPC 8/CS/G/F/AHx ID 0080> EI Q "
    shapes = (
        b"10 150 m 110 150 l S 10 140 100 0.5 re f 1 0 0 rg 10 100 50 20 re f 10 10 m 20 40 30 40 40 10 c S "
    )
    page = read(pdf(SEEN + picture + shapes + b"1 G 10 60 m 110 60 l S"))
    assert page.rules == [(10, 50, 110, 50), (10, 59.5, 110, 60)]
    assert page.fills == [((10, 80, 60, 100), 0xFF0000)]
    assert (page.pictures, page.drawings) == ([(200, 150, 240, 180)], [(10, 160, 40, 190)])


def test_fields_links_and_comments(read):
    helvetica = b"<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    data = pdf(
        SEEN + SECRET,
        b"<</Subtype/Widget/FT/Tx/T(name)/TU(Your name)/V(Ada King)/DA(/F 10 Tf 0 g)/Rect[20 40 120 56]>>",
        b"<</Subtype/Widget/FT/Btn/T(paid)/V/Yes/AS/Yes/AP<</N<</Yes 9 0 R>>>>/Rect[130 40 142 52]>>",
        b"<</Subtype/Link/Rect[20 168 60 180]/A<</S/URI/URI(https://example.com/a)>>>>",
        b"<</Subtype/FreeText/Contents(Late)/AP<</N 9 0 R>>/Rect[200 10 260 30]>>",
        pdf_stream(
            b"BT /F 12 Tf 2 5 Td (Late) Tj ET", b"/Subtype/Form/BBox[0 0 60 20]/Resources" + helvetica
        ),
        b"<</Subtype/Square/IC[0 0 0]/Rect[10 90 200 120]>>",
        b"<</Subtype/FreeText/F 32/Contents(Unseen)/AP<</N 9 0 R>>/Rect[200 50 260 70]>>",
        page=b"/Annots[5 0 R 6 0 R 7 0 R 8 0 R 10 0 R 11 0 R]",
        catalogue=b"/AcroForm<</Fields[5 0 R 6 0 R]/DR%s>>" % helvetica,
    )
    for page in (read(data), read(data)):
        added = [(word.text, word.source) for word in page.words[5:]]
        assert added == [("Ada", "field"), ("King", "field"), ("Late", "annotation")]
        assert page.fields[0] == ((20, 144, 120, 160), "text", "name", "Your name", "Ada King", False)
        assert (page.fields[1].kind, page.fields[1].ticked) == ("checkbox", True)
        assert page.links == [((20, 20, 60, 32), "https://example.com/a")]
        assert [(each.kind, each.text) for each in page.annotations] == [("text", "Late")]


PRINTED = [
    "The office staff find fluffy waffles.",
    "Zażółć gęślą jaźń, сказал Ἀλέξανδρος",
    "שלום עולם (בדיקה) 12.50 ואז Big Apple בסוף.",
    "السلام عليكم، هذه المشكلات في 2024 لا تنتهي",
    "لا يوجد إلا 25 طالبا في الأصل بنسبة 12.5% فقط",
    "He said שלום עולם to all.",
]


@pytest.fixture(scope="module")
def printed():
    title = "<h1 style='letter-spacing:8px'>Wide title</h1>"
    lines = "".join(f"<p dir=auto>{line}" for line in PRINTED)
    table = "<table><tr><th colspan=2>Head<tr><td>a<td>b</table>"
    with chromium() as browser:
        page = browser.new_page()
        page.set_content(f"<body style='font-family:DejaVu Sans'>{title}{lines}{table}")
        return page.pdf(tagged=True)


def test_a_browsers_page_in_many_scripts(printed, read):
    page = read(printed)
    assert page.text.splitlines() == ["Wide title", *PRINTED, "Head", "a b"]

    def flat(elements):
        return [each for element in elements for each in (element, *flat(element.children))]

    def text(element):
        marks = {mark for each in flat([element]) for mark in each.marks}
        return " ".join(word.text for word in page.words if word.mark in marks)

    found = {(each.role, text(each), each.column_span) for each in flat(page.structure)}
    assert found >= {("H1", "Wide title", 1), ("TH", "Head", 2), ("TD", "b", 1)}


def test_a_reader_gives_way_by_its_nice_value_and_gets_no_ctrl_c():
    with closing(PdfProcess(Settings())) as pdf_process:
        pid = pdf_process._process.pid
        assert os.getsid(pid) == os.getsid(0) and os.getpgid(pid) != os.getpgid(0)


def test_a_bad_file_fails_alone_and_processes_are_few(tmp_path):
    async def read_all():
        before, reader = set(psutil.Process().children()), PageReader(Settings())
        files = [pdf(b"BT /F 12 Tf 20 100 Td (file %d) Tj ET" % number) for number in range(12)]
        bad = [reader.read(b"%PDF-1.7 cut"), reader.read(files[0], 2), reader.read(tmp_path / "gone.pdf")]
        results = await asyncio.gather(*bad, *map(reader.read, files), return_exceptions=True)
        assert len(set(psutil.Process().children()) - before) <= reader.width
        reader.close()
        assert set(psutil.Process().children()) <= before
        return results

    damaged, beyond, gone, *pages = asyncio.run(read_all())
    assert all(isinstance(each, ImageError) for each in (damaged, beyond, gone))
    assert "damaged" in damaged.message and "no page 2" in beyond.message and "No such" in gone.message
    assert [page.text for page in pages] == [f"file {number}" for number in range(12)]
