"""Files for batches, and reading them without a stack."""

import json

from intarsia.settings import load_settings
from intarsia_pipelines.catalogues.inputs import open_source
from intarsia_pipelines.catalogues.options import Options
from testbed.vision import picture
from tests.media.samples import pdf_stream, raw_pdf

SETTINGS = load_settings(model="some/model")


def options_for(*inputs, out="out.jsonl", **options):
    return Options(tuple(map(str, inputs)), out, **options)


def read(*inputs, **options):
    """The source, and its rows."""
    source = open_source(options_for(*inputs, **options), SETTINGS)
    return source, list(source.rows)


def draw(folder, *names):
    """A different picture under each name."""
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture(seed, (64, 64)).save(folder / name, "PNG")
    return folder


def draw_pdf(path, num_pages):
    first, *rest = (picture(100 + seed, (64, 64)) for seed in range(num_pages))
    first.save(path, "PDF", save_all=True, append_images=rest)


def form_pdf(*pages):
    """Each page is a text, in which `|` goes on to the next column. A line is 20 points, and a page 600."""
    kids = b" ".join(b"%d 0 R" % (3 + 2 * index) for index in range(len(pages)))
    objects = [b"<</Type/Catalog/Pages 2 0 R>>", b"<</Type/Pages/Kids[%s]/Count %d>>" % (kids, len(pages))]
    font = b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica/Encoding/WinAnsiEncoding>>"
    for text in pages:
        shown = (
            b"BT /F 10 Tf %d %d Td <%s> Tj ET "
            % (30 + 110 * x, 540 - 20 * y, cell.encode("cp1252").hex().encode())
            for y, line in enumerate(text.splitlines())
            for x, cell in enumerate(line.split("|"))
            if cell
        )
        page = b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 600]/Contents %d 0 R/Resources<</Font<</F%s>>>>>>"
        objects += [page % (len(objects) + 2, font), pdf_stream(b"".join(shown))]
    return raw_pdf(*objects)


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
