"""Blocks from what Docling's readers make of an office file: a tree, with styles, links and pictures."""

import base64
import io
from collections.abc import Iterator
from typing import Any

from docling_core.types.doc.common.content_layer import ContentLayer
from docling_core.types.doc.document import (
    DocItem,
    DoclingDocument,
    FloatingItem,
    InlineGroup,
    ListItem,
    NodeItem,
    PictureItem,
    RichTableCell,
    TableItem,
    TextItem,
)

from intarsia_pipelines.documents import blocks as styles
from intarsia_pipelines.documents.blocks import Block, Cell, Span
from intarsia_pipelines.documents.docling_blocks import item_blocks
from intarsia_pipelines.documents.layout.spans import merged
from intarsia_pipelines.documents.output.sheets import NOWHERE

_PICTURE_SIDE = 2048  # pixels
_SCRIPTS = {"super": styles.RAISED, "sub": styles.LOWERED}
_INLINE_STYLES = {"code": styles.CODE}


def pages_of(document: DoclingDocument, num_pages: int) -> list[list[Block]]:
    """What is hidden stays out. Notes are kept, and so is a header or a footer that is given only once."""
    pages: list[list[Block]] = [[] for _ in range(num_pages)]
    walk, number = _Walk(document), 1
    for node in walk.children(document.body):
        number = min(walk.page_of(node) or number, num_pages)
        pages[number - 1] += walk.blocks(node)
    for block in pages[0] if num_pages == 1 else ():
        block.kind = "text" if block.kind in ("head", "foot") else block.kind
    return pages


class _Walk:
    def __init__(self, document: DoclingDocument) -> None:
        self._document = document
        self._shown: set[str] = set()  # a caption is its picture's, and may be in the tree too

    def children(self, node: NodeItem) -> list[NodeItem]:
        return [each.resolve(self._document) for each in node.children]

    def page_of(self, node: NodeItem) -> int:
        if isinstance(node, DocItem) and node.prov:
            return node.prov[0].page_no
        return next(filter(None, map(self.page_of, self.children(node))), 0)

    def blocks(self, node: NodeItem, depth: int = 0) -> Iterator[Block]:
        """`depth` counts the list items around it."""
        if node.self_ref in self._shown:
            return
        self._shown.add(node.self_ref)
        children = self.children(node)
        if node.content_layer == ContentLayer.INVISIBLE:  # though what follows a hidden heading may show
            children = children if isinstance(node, TextItem) else []
        elif isinstance(node, InlineGroup):
            yield from self._paragraph(node, children)
        elif isinstance(node, TextItem):
            [block] = item_blocks(node, self._document, NOWHERE)
            block.spans = [_span(node)] if block.kind not in ("code", "formula") else block.spans
            if not node.text and children and isinstance(children[0], InlineGroup):
                block.spans = self._spans(self.children(children[0]))
            block.level = depth if block.kind == "item" else block.level
            yield from [_in_its_layer(block, node)] if block.text.strip() else ()
        elif isinstance(node, FloatingItem):
            yield from self._floating(node)
        elif getattr(node, "label", "") == "sheet":
            yield Block(
                "heading", NOWHERE, [Span(getattr(node, "name", "").removeprefix("sheet: "))], level=1
            )
        for child in children:
            yield from self.blocks(child, depth + isinstance(node, ListItem))

    def _paragraph(self, group: InlineGroup, children: list[NodeItem]) -> Iterator[Block]:
        is_note = any(getattr(child, "label", "") == "footnote" for child in children)
        block = Block("footnote" if is_note else "text", NOWHERE, self._spans(children))
        yield from [_in_its_layer(block, group)] if block.text.strip() else ()

    def _spans(self, nodes: list[NodeItem]) -> list[Span]:
        """Of their texts. Any other node is left for a block of its own."""
        texts = [node for node in nodes if isinstance(node, TextItem) and node.self_ref not in self._shown]
        texts = [node for node in texts if not node.children and node.content_layer != ContentLayer.INVISIBLE]
        self._shown.update(node.self_ref for node in texts)
        return merged([part for text in texts for part in _with_plain_edges(_span(text))])

    def _floating(self, item: FloatingItem) -> Iterator[Block]:
        for caption in item.captions:
            yield from self.blocks(caption.resolve(self._document))
        if item.content_layer == ContentLayer.FURNITURE and isinstance(item, PictureItem):
            return
        for block in item_blocks(item, self._document, NOWHERE):
            if isinstance(item, TableItem):
                yield from self._table(item, block)
            elif isinstance(item, PictureItem) and block.kind == "picture":
                block.picture = _encoded(item)
                yield from [block] if block.picture else ()
            else:
                yield block

    def _table(self, item: TableItem, table: Block) -> Iterator[Block]:
        """A cell holds only text, so its pictures and tables follow."""
        cells, rest = {cell[:2]: cell for cell in table.cells}, []
        for rich in (cell for cell in item.data.table_cells if isinstance(cell, RichTableCell)):
            spans: list[Span] = []
            for block in self.blocks(rich.ref.resolve(self._document)):
                if block.kind in ("table", "picture"):
                    rest.append(block)
                else:
                    spans += [
                        Span("\n" * bool(spans) + f"{block.marker} " * bool(block.marker)),
                        *block.spans,
                    ]
            place = rich.start_row_offset_idx, rich.start_col_offset_idx
            cells[place] = Cell(*place, [span for span in spans if span.text], rich.row_span, rich.col_span)
        table.cells = list(cells.values())
        yield from [table, *rest] if table.cells else rest


def _span(item: TextItem) -> Span:
    shape: Any = item.formatting
    style = _INLINE_STYLES.get(item.label.value, "")
    if shape:
        style += styles.BOLD * shape.bold + styles.ITALIC * shape.italic + styles.STRUCK * shape.strikethrough
        style += _SCRIPTS.get(shape.script.value, "")
    text = f"${item.text}$" if item.label.value == "formula" else item.text
    return Span(text, style, str(item.hyperlink or ""))


def _with_plain_edges(span: Span) -> list[Span]:
    """Markdown cannot end a style with a space."""
    start, end = len(span.text) - len(span.text.lstrip()), len(span.text.rstrip())
    parts = [
        Span(span.text[:start]),
        span._replace(text=span.text[start:end]),
        Span(span.text[max(start, end) :]),
    ]
    return [part for part in parts if part.text]


def _in_its_layer(block: Block, node: NodeItem) -> Block:
    if node.content_layer == ContentLayer.NOTES:
        block.kind, block.spans = "footnote", [Span("Note: "), *block.spans]
    elif node.content_layer == ContentLayer.FURNITURE and block.kind not in ("footnote", "foot"):
        block.kind = "head"
    return block


def _encoded(item: PictureItem) -> str:
    if not (image := item.image and item.image.pil_image):
        return ""
    image.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    image.convert("RGBA").save(file := io.BytesIO(), "PNG", compress_level=3)
    return base64.b64encode(file.getvalue()).decode()
