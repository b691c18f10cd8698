"""Blocks from a document of `docling-core`, which takes a second to import."""

from collections.abc import Iterator

from docling_core.types.doc.common.content_layer import ContentLayer
from docling_core.types.doc.document import (
    CodeItem,
    DocItem,
    DoclingDocument,
    FloatingItem,
    KeyValueItem,
    ListItem,
    PictureItem,
    SectionHeaderItem,
    TableData,
    TableItem,
    TextItem,
)
from docling_core.types.doc.labels import CodeLanguageLabel

from intarsia_media.words import Box
from intarsia_pipelines.documents.blocks import TICKED, UNTICKED, Block, Cell, Kind, Span

_KINDS: dict[str, Kind] = {
    "title": "heading",
    "section_header": "heading",
    "list_item": "item",
    "checkbox_selected": "item",
    "checkbox_unselected": "item",
    "caption": "caption",
    "footnote": "footnote",
    "code": "code",
    "formula": "formula",
    "page_header": "head",
    "page_footer": "foot",
}
_BOXES = {"checkbox_selected": TICKED, "checkbox_unselected": UNTICKED}


def blocks_of(document: DoclingDocument, size: tuple[float, float]) -> Iterator[Block]:
    """Of its one page, with boxes for a page of `size`."""
    shown: set[str] = set()
    for item, _ in document.iterate_items(traverse_pictures=True, included_content_layers=set(ContentLayer)):
        captions = (
            [each.resolve(document) for each in item.captions] if isinstance(item, FloatingItem) else []
        )
        for each in (*captions, item):
            if isinstance(each, DocItem) and each.self_ref not in shown:
                shown.add(each.self_ref)
                yield from item_blocks(each, document, _box(each, document, size))


def _box(item: DocItem, document: DoclingDocument, size: tuple[float, float]) -> Box:
    if not item.prov:
        return Box(0, 0, 0, 0)
    page = document.pages[item.prov[0].page_no].size
    box = item.prov[0].bbox.to_top_left_origin(page.height)
    x, y = size[0] / page.width, size[1] / page.height
    return Box(box.l * x, box.t * y, box.r * x, box.b * y)


def item_blocks(item: DocItem, document: DoclingDocument, box: Box) -> Iterator[Block]:
    if isinstance(item, TextItem):
        block = Block(_KINDS.get(item.label.value, "text"), box, [Span(item.text)])
        block.marker = _BOXES.get(item.label.value, "")
        if block.kind == "heading":
            block.level = item.level + 1 if isinstance(item, SectionHeaderItem) else 1
        elif isinstance(item, ListItem) and item.enumerated and item.parent:
            siblings = [each.cref for each in item.parent.resolve(document).children]
            block.marker = item.marker or f"{siblings.index(item.self_ref) + 1}."
        elif isinstance(item, CodeItem) and item.code_language != CodeLanguageLabel.UNKNOWN:
            block.marker = item.code_language.value.lower()
        yield block
    elif isinstance(item, TableItem):
        yield _table(item.data, box)
    elif isinstance(item, PictureItem):
        yield Block("picture", box)
        if item.meta and item.meta.tabular_chart:
            yield _table(item.meta.tabular_chart.chart_data, box)
    elif isinstance(item, KeyValueItem):
        yield Block("text", box, [Span(" ".join(cell.text for cell in item.graph.cells))])


def _table(data: TableData, box: Box) -> Block:
    shown = {id(cell): cell for row in data.grid for cell in row if cell.text}.values()
    cells = [
        Cell(
            each.start_row_offset_idx,
            each.start_col_offset_idx,
            [Span(each.text)],
            each.row_span,
            each.col_span,
        )
        for each in shown
    ]
    num_header = max((each.end_row_offset_idx for each in shown if each.column_header), default=1)
    return Block("table", box, cells=cells, header_rows=num_header if num_header < data.num_rows else 1)
