import asyncio
import sys
import zlib
from contextlib import aclosing, closing

import numpy as np
import psutil
import pytest

from intarsia.errors import ImageError
from intarsia.settings import Settings
from intarsia.v1.common_pb2 import ImageSource
from intarsia_media.decoder import ImageDecoder
from intarsia_media.pages import parse_pages, select_pages
from intarsia_media.pdf import PdfProcess
from tests.media.samples import (
    BLUE,
    GREEN,
    RED,
    WHITE,
    colour_pdf,
    decode_all,
    pdf_stream,
    pixels_of,
    raw_pdf,
    summary,
)

THREE_PAGES = colour_pdf([RED, GREEN, BLUE])


def one_page(entries, *objects, catalogue=b"", trailer=b""):
    """`objects` are numbered from 4."""
    return raw_pdf(
        b"<</Type/Catalog/Pages 2 0 R%s>>" % catalogue,
        b"<</Type/Pages/Kids[3 0 R]/Count 1>>",
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 100 50]%s>>" % entries,
        *objects,
        trailer=trailer,
    )


# Thousands of translucent fills of the whole page.
SLOW = one_page(
    b"/Contents 4 0 R/Resources<</ExtGState<</G<</ca 0.5/BM/Multiply>>>>>>",
    pdf_stream(zlib.compress(b"/G gs " + b"0 0 m 200 0 l 0 200 l f " * 50_000), b"/Filter/FlateDecode"),
)


def drawing_processes():
    return [child for child in psutil.Process().children() if "pdf_process" in " ".join(child.cmdline())]


async def test_each_page_is_a_picture():
    assert summary(await decode_all(THREE_PAGES)) == [((144, 72), colour) for colour in (RED, GREEN, BLUE)]
    assert not drawing_processes()


async def test_a_request_overrides_the_settings_for_pages_and_dpi():
    settings = {"pdf_pages": "2", "pdf_dpi": 50}
    assert summary(await decode_all(b"\r\n" + THREE_PAGES, **settings)) == [((50, 25), GREEN)]
    chosen = await decode_all(THREE_PAGES, pages="3,1", dpi=102, **settings)
    assert summary(chosen) == [((102, 51), BLUE), ((102, 51), RED)]


def test_the_fingerprint_covers_the_pdf_settings():
    variants = [Settings(), Settings(pdf_dpi=72), Settings(pdf_pages="1")]
    assert len({ImageDecoder(settings).fingerprint for settings in variants}) == 3


async def test_a_page_is_drawn_smaller_where_less_is_needed():
    (picture,) = await decode_all(THREE_PAGES, needed=(50, 50), pages="1", dpi=1000)
    assert (picture.width, picture.height, picture.image.size) == (1000, 500, (200, 100))


async def test_a_rotated_page_comes_upright_on_white():
    pixels = await pixels_of(one_page(b"/Rotate 90/Contents 4 0 R", pdf_stream(b"1 0 0 rg 0 0 50 50 re f")))
    assert pixels.shape == (200, 100, 3)
    assert (pixels[:100] == RED).all() and (pixels[100:] == WHITE).all()


async def test_a_filled_in_form_field_is_drawn():
    field = b"<</Type/Annot/Subtype/Widget/FT/Tx/T(name)/V(WWWW)/DA(/Helv 24 Tf 0 g)/Rect[0 0 100 50]/F 4>>"
    form = b"/AcroForm<</Fields[4 0 R]/NeedAppearances true/DR<</Font<</Helv 5 0 R>>>>>>"
    font = b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>"
    pixels = await pixels_of(one_page(b"/Annots[4 0 R]", field, font, catalogue=form))
    assert 0.02 < np.mean(pixels < 64) < 0.5
    assert tuple(pixels[5, -5]) == WHITE


@pytest.mark.parametrize(
    ("text", "pages"), [("1-", [1, 2, 3, 4]), (" 2 - 3 , 1", [2, 3, 1]), ("3-99", [3, 4]), ("4,9", [4])]
)
def test_page_ranges(text, pages):
    assert select_pages(parse_pages(text), 4, limit=4) == pages


@pytest.mark.parametrize("text", ["0", "3-1", "1,,2", "-", "one", "1 2", "٣", "9" * 5000, "5-"])
def test_bad_page_ranges_are_refused(text):
    with pytest.raises(ImageError, match="page"):
        select_pages(parse_pages(text), 4, limit=4)


LOCK = b"<</Filter/Standard/V 1/R 2/P -4/O(%s)/U(%s)>>" % (b"o" * 32, b"u" * 32)


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        (THREE_PAGES, {"max_pdf_pages": 2}, r"3 pages .* the limit is 2 \(--max-pdf-pages\)"),
        (
            THREE_PAGES,
            {"dpi": 100_000},
            r"page 1 has 100000x50000 = 5,000,000,000 pixels.*--max-image-pixels",
        ),
        (THREE_PAGES[:60], {}, "damaged, cut short"),
        (one_page(b"", LOCK, trailer=b"/Encrypt 4 0 R/ID[(a)(a)]"), {}, "needs a password"),
        (SLOW, {"dpi": 2000, "pdf_timeout": 0.2}, r"longer than 0.2 s .*--pdf-timeout"),
    ],
    ids=["pages", "pixels", "damaged", "locked", "slow"],
)
async def test_a_refused_pdf_says_why_and_leaves_no_process(data, options, cause):
    with pytest.raises(ImageError, match=cause):
        await decode_all(data, **options)
    assert not drawing_processes()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits a process's address space")
async def test_a_pdf_that_needs_too_much_memory_fails_alone():
    with pytest.raises(ImageError, match=r"more than 100 MiB \(--pdf-memory-mb\)"):
        await decode_all(THREE_PAGES, dpi=10_000, pdf_memory_mb=100)


async def test_cancelling_stops_the_drawing_at_once():
    decoder = ImageDecoder(Settings(pdf_timeout=600))
    async with (
        asyncio.timeout(30),
        aclosing(decoder.decode(SLOW, ImageSource(dpi=2000), lambda *_: None)) as pages,
    ):
        task = asyncio.ensure_future(anext(pages))
        while not decoder.budget.used:
            await asyncio.sleep(0.01)
        assert drawing_processes()
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    assert not drawing_processes()
    assert decoder.budget.used == 0


def text_page(content, entries=b""):
    font = b"/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    return one_page(b"/Contents 4 0 R" + font + entries, pdf_stream(b"BT /F 8 Tf %s ET" % content))


async def test_a_page_brings_the_text_that_lies_on_it():
    content = b"5 40 Td (Net sales: 1,136) Tj 0 -10 Td (Costs) Tj 0 -200 Td (Off the page) Tj"
    (picture,) = await decode_all(text_page(content))
    assert picture.text == "Net sales: 1,136\nCosts"
    assert [picture.text for picture in await decode_all(THREE_PAGES)] == [""] * 3


def test_a_file_is_read_whatever_its_name(tmp_path):
    path = tmp_path / "caf\udce9.pdf"
    path.write_bytes(text_page(b"5 40 Td (Net) Tj", b"/Rotate 90"))
    with closing(PdfProcess(Settings())) as pdf:
        pdf.open(path)
        assert pdf.text(1) == "Net"


async def test_pages_are_drawn_though_their_text_kills_the_process(monkeypatch):
    real = PdfProcess.text
    monkeypatch.setattr(PdfProcess, "text", lambda pdf, page: pdf.kill() or real(pdf, page))
    assert [colour for _, colour in summary(await decode_all(THREE_PAGES))] == [RED, GREEN, BLUE]
    assert not drawing_processes()
