"""A page looks as it does in a viewer, or the PDF is refused with the cause."""

from pathlib import Path

import numpy as np
import pytest

from intarsia.errors import ImageError
from intarsia.settings import Settings
from intarsia_media.font_check import SCRIPTS, missing_scripts, sample_pdf
from tests.media.samples import BLUE, RED, decode_all, pdf_stream, pixels_of
from tests.media.test_pdf_pages import one_page

RED_LEFT = pdf_stream(b"1 0 0 rg 0 0 50 50 re f")
XFA = pdf_stream(b"<xdp:xdp xmlns:xdp='http://ns.adobe.com/xdp/'/>")
# No font that stands in for Helvetica has Yi's syllables.
YI = b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding<</Differences[65/uniA000/uni2603]>>>>"


def written(text, font, *objects):
    return one_page(
        b"/Contents 4 0 R/Resources<</Font<</F %s>>>>" % font,
        pdf_stream(b"BT /F 24 Tf 5 15 Td %s ET" % text),
        *objects,
    )


async def test_row_26_a_dynamic_xfa_form_is_refused_and_a_static_one_is_drawn():
    form = b"/AcroForm<</Fields[]/XFA 5 0 R>>"
    with pytest.raises(ImageError, match=r"XFA.*print it to PDF"):
        await decode_all(
            one_page(b"/Contents 4 0 R", RED_LEFT, XFA, catalogue=form + b"/NeedsRendering true")
        )
    assert tuple((await pixels_of(one_page(b"/Contents 4 0 R", RED_LEFT, XFA, catalogue=form)))[9, 9]) == RED


async def test_a_portfolios_cover_is_not_taken_for_its_content():
    with pytest.raises(ImageError, match="portfolio"):
        await decode_all(one_page(b"", catalogue=b"/Collection<</Type/Collection>>"))


async def test_only_the_crop_box_is_drawn():
    pixels = await pixels_of(one_page(b"/CropBox[10 10 40 30]/Contents 4 0 R", RED_LEFT))
    assert pixels.shape == (40, 60, 3) and (pixels == RED).all()


@pytest.mark.parametrize(("unit", "width"), [(b"2.5", 500), (b"5 0 R", 600), (b"0", 200)])
async def test_a_page_in_larger_units_is_drawn_at_its_true_size(unit, width):
    pixels = await pixels_of(one_page(b"/UserUnit %s/Contents 4 0 R" % unit, RED_LEFT, b"3"))
    assert pixels.shape == (width // 2, width, 3)
    assert np.mean((pixels == RED).all(axis=2)) == 0.5


@pytest.mark.parametrize(("flags", "is_shown"), [(4, True), (0, True), (2, False), (36, False)])
async def test_an_annotation_is_drawn_if_a_screen_shows_it(flags, is_shown):
    square = b"<</Type/Annot/Subtype/Square/Rect[0 0 100 50]/IC[0 0 1]/F %d>>" % flags
    assert (tuple((await pixels_of(one_page(b"/Annots[4 0 R]", square)))[50, 100]) == BLUE) == is_shown


@pytest.mark.parametrize("script", SCRIPTS)
async def test_row_29_text_is_drawn_or_its_font_is_named_as_the_doctor_foretells(script):
    page = str(list(SCRIPTS).index(script) + 1)
    if script in missing_scripts(Settings()):
        with pytest.raises(ImageError, match=rf"page {page} uses the font (STSong|Heisei|HYSMyeongJo|Arial)"):
            await decode_all(sample_pdf(), pages=page)
    else:
        assert np.mean(await pixels_of(sample_pdf(), pages=page) < 128) > 0.02


@pytest.mark.skipif(not Path("/usr/share/fonts/truetype/dejavu").is_dir(), reason="needs fonts-dejavu-core")
@pytest.mark.parametrize("name", [b"Arial", b"Arial,BoldItalic", b"TimesNewRoman", b"CourierNew", b"Verdana"])
async def test_a_font_of_the_systems_stands_in_for_cyrillic(name):
    font = b"<</Type/Font/Subtype/TrueType/BaseFont/%s/Encoding<</Differences[65/uni0416]>>>>" % name
    ink = (await pixels_of(written(b"(A) Tj", font)) < 128).any(axis=2)
    rows, columns = np.nonzero(ink)
    assert ink[
        rows.min() : rows.min() + 3, columns.min() : columns.min() + 8
    ].any()  # Zhe has a top left; A has none


async def test_a_letter_that_no_font_has_is_named():
    with pytest.raises(ImageError, match=r"the font Helvetica.*\(\ua000\).*embedded"):
        await decode_all(written(b"(xAy) Tj", YI))


def type_1(name, encoding=b""):
    return b"<</Type/Font/Subtype/Type1/BaseFont/%s%s>>" % (name, encoding)


@pytest.mark.parametrize(
    "font", [*map(type_1, (b"Helvetica", b"Times-Roman", b"Arial-BoldMT", b"Symbol", b"ZapfDingbats"))]
)
async def test_any_byte_in_a_standard_font_leaves_the_page_readable(font):
    every_byte = b"(abc) Tj <%s> Tj" % bytes(range(256)).hex().encode()
    assert (await pixels_of(written(every_byte, font)) < 128).any()


@pytest.mark.parametrize(
    ("name", "glyphs"), [(b"Helvetica", b"/k/Omega"), (b"Absent", b"/g1/g2")], ids=["ohm", "unnamed"]
)
async def test_lost_letters_do_not_pass_for_undefined_bytes(name, glyphs):
    font = type_1(name, b"/Encoding<</Differences[192%s]>>" % glyphs)
    with pytest.raises(ImageError, match=f"the font {name.decode()}"):
        await decode_all(written(b"<78C0C178> Tj", font))


@pytest.mark.parametrize(("name", "codes"), [(b"Absent", b"00440045"), (b"Arial", b"00C000C9")])
async def test_glyph_numbers_of_an_absent_font_are_not_drawn_as_other_letters(name, codes):
    system = b"/CIDSystemInfo<</Registry(Adobe)/Ordering(Identity)/Supplement 0>>"
    inner = b"<</Type/Font/Subtype/CIDFontType2/BaseFont/Absent%s/FontDescriptor<</Flags 32>>>>" % system
    font = b"<</Type/Font/Subtype/Type0/BaseFont/Absent/Encoding/Identity-H/DescendantFonts[%s]>>" % inner
    with pytest.raises(ImageError, match=f"the font {name.decode()}"):
        await decode_all(written(b"<%s> Tj" % codes, font.replace(b"Absent", name)))


@pytest.mark.parametrize(
    "text", [b"3 Tr (A) Tj 0 Tr (xy) Tj", b"(B xy) Tj"], ids=["invisible", "an ornament"]
)
async def test_what_no_reader_would_miss_needs_no_font(text):
    assert (await pixels_of(written(text, YI)) < 128).any()


async def test_a_font_that_the_pdf_draws_itself_is_not_missing():
    font = (
        b"<</Type/Font/Subtype/Type3/FontBBox[0 0 1 1]/FontMatrix[1 0 0 1 0 0]/CharProcs<</A 5 0 R>>"
        b"/Encoding<</Differences[65/A]>>/FirstChar 65/LastChar 65/Widths[1]>>"
    )
    assert (await pixels_of(written(b"(A) Tj", font, pdf_stream(b"1 0 d0 0 0 1 1 re f"))) < 128).any()


def font_with(letter, kind=b"TrueType"):
    return b"<</Type/Font/Subtype/%s/BaseFont/Arial/Encoding<</Differences[65/uni%04X]>>>>" % (
        kind,
        ord(letter),
    )


def filled_in(value):
    """As programs fill a form, leaving it to the viewer to write the value out."""
    field = b"<</Type/Annot/Subtype/Widget/FT/Tx/T(n)/V<FEFF%s>/DA(/Helv 24 Tf 0 g)/Rect[0 0 100 50]/F 4>>"
    form = b"/AcroForm<</Fields[4 0 R]/NeedAppearances true/DR<</Font<</Helv 5 0 R>>>>>>"
    field %= value.encode("utf-16-be").hex().encode()
    return one_page(b"/Annots[4 0 R]", field, type_1(b"Helvetica"), catalogue=form)


def annotated(kind, letter):
    annotation = b"<</Type/Annot/Subtype/%s/Rect[0 0 100 50]/F 4/AP<</N 5 0 R>>>>" % kind
    form = b"/Subtype/Form/BBox[0 0 100 50]/Resources<<%s>>"
    outer = pdf_stream(b"/X Do", form % b"/XObject<</X 6 0 R>>")
    inner = pdf_stream(b"BT /F 24 Tf 5 15 Td (A) Tj ET", form % (b"/Font<</F %s>>" % font_with(letter)))
    return one_page(b"/Annots[4 0 R]", annotation, outer, inner)


@pytest.mark.parametrize("sign", "≤₹☑")
async def test_a_sign_that_no_font_has_is_named(sign):
    with pytest.raises(ImageError, match=sign):
        await decode_all(written(b"(xA5) Tj", font_with(sign, b"Type1")))


@pytest.mark.skipif(not Path("/usr/share/fonts/truetype/dejavu").is_dir(), reason="needs fonts-dejavu-core")
@pytest.mark.parametrize(
    "pdf",
    [filled_in("Ж"), annotated(b"FreeText", "Ж"), annotated(b"Stamp", "≤")],
    ids=["field", "comment", "stamp"],
)
async def test_a_font_of_the_systems_stands_in_for_fields_and_comments(pdf):
    assert np.mean(await pixels_of(pdf) < 128) > 0.005


@pytest.mark.parametrize(
    "pdf",
    [filled_in("\ua000"), filled_in("a\ua000"), annotated(b"FreeText", "\ua000")],
    ids=["field", "part of a field", "comment"],
)
async def test_a_letter_of_a_field_or_a_comment_that_no_font_has_is_named(pdf):
    with pytest.raises(ImageError, match="\ua000"):
        await decode_all(pdf)
