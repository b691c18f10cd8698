"""PDFs with a text layer."""

from tests.media.samples import pdf_stream, raw_pdf

SIDE = 500  # points, so that a point is one of DocTags' coordinates
LEFT, LINE = 50, 20


def text_pdf(*pages, height=SIDE):
    """Each page is a list of lines. Line `n`, from 0, lies within `line_box(n)`."""
    kids = b" ".join(b"%d 0 R" % (3 + 2 * index) for index in range(len(pages)))
    objects = [b"<</Type/Catalog/Pages 2 0 R>>", b"<</Type/Pages/Kids[%s]/Count %d>>" % (kids, len(pages))]
    font = b"/Resources<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    for lines in pages:
        shown = b"".join(b"<%s> ' " % line.encode("latin-1").hex().encode() for line in lines)
        page = b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 %d %d]/Contents %d 0 R%s>>"
        content = b"BT /F 12 Tf %d TL %d %d Td %s ET" % (LINE, LEFT, height - 14, shown)
        objects += [page % (SIDE, height, len(objects) + 2, font), pdf_stream(content)]
    return raw_pdf(*objects)


def line_box(first, last=None):
    """As DocTags."""
    bottom = LINE * (2 + (first if last is None else last))
    return f"<loc_{LEFT - 5}><loc_{LINE * (1 + first)}><loc_{SIDE - 5}><loc_{bottom}>"
