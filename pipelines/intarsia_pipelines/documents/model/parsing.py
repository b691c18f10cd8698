"""From DocTags to a document of `docling-core`, with none of the text that it would silently drop."""

import math
import re
from collections import Counter
from collections.abc import Iterator

from docling_core.types.doc.doctags import DocTagsDocument
from docling_core.types.doc.document import DoclingDocument
from docling_core.types.doc.items.table.table_data import TableCell
from docling_core.types.doc.items.text import ListItem
from docling_core.types.doc.labels import DocItemLabel, GroupLabel, PictureClassificationLabel
from docling_core.types.doc.tokens import DocumentToken, TableToken
from PIL import Image

from intarsia_pipelines.documents.model import doctags
from intarsia_pipelines.documents.model.pages import MAX_SIDE

_LEAST_SIDE = 2 * doctags.GRID  # the parser fails on a box of less than a pixel
_NAMES = {
    *(label.value for kind in (DocItemLabel, GroupLabel, PictureClassificationLabel) for label in kind),
    *(token.value.strip("<>") for kind in (DocumentToken, TableToken) for token in kind),
    r"(?:loc|key|value|link|section_header_level)_\d+",
    "line|dot_line|[hv]bar_categorical",  # older names for kinds of chart
    "_[^<>]{1,40}_",  # a language of code
}
_TAG = re.compile(f"</?(?:{'|'.join(sorted(_NAMES))})>")
_STRAY_LESS_THAN = re.compile(f"<(?!/?(?:{'|'.join(sorted(_NAMES))})>)")
# The elements that the parser looks for. It skips whatever stands between them.
_ROOTS = (
    r"title|document_index|checkbox_(?:un)?selected|text|page_header|page_footer|inline|formula|caption"
    r"|picture|footnote|code|section_header_level_[1-6]|(?:un)?ordered_list|key_value_region|chart|otsl"
)
_ROOT = re.compile(rf"<({_ROOTS})>(.*?)</\1>", re.DOTALL)
_NEXT_ROOT = re.compile(f"<(?!caption|footnote)(?:{_ROOTS})><loc_")
_NOTE = re.compile(r"<(caption|footnote)>.*?</\1>", re.DOTALL)
_LIST_TAG = re.compile("</?(?:un)?ordered_list>")
_ITEMS = re.compile(r"((?:\s*<list_item>.*?</list_item>)+)", re.DOTALL)
_TAG_IN_CODE = re.compile("<(?!loc_|_|/?caption>|/?footnote>)")
_EMPTY_CELL = re.compile(r"<(?:fcel|ched|rhed|srow)>(?=\s*(?:<|\Z))")  # the next tag would be its text
_EMPTY_ROWS = re.compile(r"(<nl>|<loc_\d+>)(?:\s*<nl>)+")  # each would push a row out of the table
_ITEM_NUMBER = re.compile(r"(\d{1,9}\.) +")


def parse(text: str, size: tuple[int, int]) -> DoclingDocument:
    """One page of `size` pixels, or a multiple if that is small. It holds no images.

    Raises ValueError or LookupError if the tags are so malformed that text would be lost.
    """
    scale = math.ceil(_LEAST_SIDE / min(size))
    size = min(size[0] * scale, MAX_SIDE), min(size[1] * scale, MAX_SIDE)
    text = "".join(_as_roots(_STRAY_LESS_THAN.sub(doctags.LESS_THAN, doctags.BULLET.sub(r"\1", text))))
    # The parser needs an image to place things on, and encodes it. A blank one makes that quick.
    tags = DocTagsDocument.from_doctags_and_image_pairs([doctags.upright(text)], [Image.new("1", size)])
    document = DoclingDocument.load_from_doctags(tags)
    document.pages[1].image = None
    for picture in document.pictures:
        picture.image = None
    if _characters(_TAG.sub("", text)) - _characters("".join(_texts(document))):
        raise ValueError("the parser dropped text")
    for item in document.texts:  # the parser counts every list from 1
        if isinstance(item, ListItem) and item.enumerated and (number := _ITEM_NUMBER.match(item.text)):
            item.marker, item.text = number[1], item.text[number.end() :]
    if doctags.LESS_THAN not in text:
        return document
    return DoclingDocument.model_validate_json(document.model_dump_json().replace(doctags.LESS_THAN, "<"))


def cells(document: DoclingDocument) -> list[TableCell]:
    """Those that its tables and charts show, each once."""
    charts = (each.meta.tabular_chart for each in document.pictures if each.meta)
    tables = [table.data for table in document.tables] + [chart.chart_data for chart in charts if chart]
    return list({id(cell): cell for table in tables for row in table.grid for cell in row}.values())


def _texts(document: DoclingDocument) -> Iterator[str]:
    yield from (item.text for item in document.texts)
    yield from (cell.text for cell in cells(document))
    yield from (cell.text for item in document.key_value_items for cell in item.graph.cells)


def _characters(text: str) -> Counter[str]:
    return Counter(filter(str.isalnum, text))


def _as_roots(text: str) -> Iterator[str]:
    end = 0
    while root := _ROOT.search(text, end):
        yield _as_paragraphs(text[end : root.start()])
        tag, content, end = root[1], root[2], root.end()
        if tag.endswith("_list"):
            for index, part in enumerate(_ITEMS.split(_LIST_TAG.sub("", content))):
                yield from [f"<{tag}>{part}</{tag}>"] if index % 2 else _as_roots(part)
            continue
        if tag not in ("inline", "chart") and (following := _NEXT_ROOT.search(content)):  # it was left open
            content, end = content[: following.start()], root.start(2) + following.start()
        yield _mended(tag, content)
    yield _as_paragraphs(text[end:])


def _mended(tag: str, content: str) -> str:
    content = _NOTE.sub(lambda note: note[0].replace("\n", " "), content)  # or a caption is dropped
    if doctags.CELL.search(content):
        tag = "chart" if tag in ("chart", "picture") else "otsl"
        content = _EMPTY_ROWS.sub(r"\1", _EMPTY_CELL.sub("<ecel>", content))
    elif tag == "code":
        content = _TAG_IN_CODE.sub(doctags.LESS_THAN, content)
    elif tag == "picture":  # of which the parser keeps only the notes
        rest, notes = _NOTE.sub("", content), "".join(note[0] for note in _NOTE.finditer(content))
        return f"<picture>{''.join(_TAG.findall(rest))}{notes}</picture>{_as_paragraphs(rest)}"
    return f"<{tag}>{content}</{tag}>"


def _as_paragraphs(text: str) -> str:
    if doctags.CELL.search(text):
        raise ValueError("cells stand outside a table")
    return doctags.paragraphs(_TAG.sub(" ", text))
