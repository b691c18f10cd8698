"""One DoclingDocument. Its lists grow in temporary files, since the library joins pages in memory."""

import json
import re
import shutil
import tempfile
from collections import Counter
from typing import IO, Any

from docling_core.types.doc.base import BoundingBox, Size
from docling_core.types.doc.common.content_layer import ContentLayer
from docling_core.types.doc.document import (
    BaseMeta,
    DocItem,
    DoclingDocument,
    FloatingItem,
    FloatingMeta,
    ImageRef,
    NodeItem,
    ProvenanceItem,
    TableCell,
    TableData,
)
from docling_core.types.doc.labels import DocItemLabel
from PIL import Image

from intarsia_pipelines.documents.blocks import LOWERED, RAISED, STRUCK, TICKED, UNSURE, UNTICKED, Block, Span
from intarsia_pipelines.documents.output.base import Format, Target, is_safe, picture_of
from intarsia_pipelines.documents.output.sheets import NOWHERE, Sheet

_LABELS = {
    "caption": DocItemLabel.CAPTION,
    "footnote": DocItemLabel.FOOTNOTE,
    "formula": DocItemLabel.FORMULA,
    "head": DocItemLabel.PAGE_HEADER,
    "foot": DocItemLabel.PAGE_FOOTER,
}
_BOXES = {TICKED: DocItemLabel.CHECKBOX_SELECTED, UNTICKED: DocItemLabel.CHECKBOX_UNSELECTED}


class Json(Format):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._lists: dict[str, IO[str]] = {}
        self._lengths: Counter[str] = Counter()
        self._part = DoclingDocument(name="")  # the pages since the last that no table ran on to
        self._table: Any = None  # the part's last

    def add(self, sheet: Sheet, image: Image.Image | None) -> None:
        if not any(block.continues for block in sheet.blocks):
            self._flush()
        part = self._part
        part.add_page(sheet.number, Size(width=sheet.size[0], height=sheet.size[1]))
        lists: list[NodeItem] = []  # that are open, each with its last item
        for block in sheet.blocks:
            place = _place(block, sheet)
            if block.kind == "item" and block.marker not in _BOXES:
                depth = min(block.level, len(lists) // 2)
                group = (
                    lists[2 * depth]
                    if 2 * depth < len(lists)
                    else part.add_list_group(parent=lists[-1] if depth else None)
                )
                item: DocItem = part.add_list_item(
                    _plain(block.spans), bool(block.marker), block.marker, prov=place, parent=group
                )
                lists[2 * depth :] = [group, item]
            else:
                lists, item = [], self._item(block, sheet, image, place)
            _annotate(item, block)

    def _item(self, block: Block, sheet: Sheet, image: Image.Image | None, place: Any) -> Any:
        part = self._part
        match block.kind:
            case "table":
                if not block.continues:
                    self._table = part.add_table(TableData(num_cols=block.shape[1]))
                self._table.prov += [place] if place else []
                _add_rows(self._table.data, block)
                return self._table
            case "picture":
                kept = None
                if picture := picture_of(block, sheet, image):
                    path, (width, height) = self._keep(block, sheet, picture), picture.size
                    kept = ImageRef(
                        mimetype="image/png", dpi=72, size=Size(width=width, height=height), uri=path
                    )
                return part.add_picture(image=kept, prov=place)
            case "heading":
                return part.add_heading(_plain(block.spans), level=max(1, block.level - 1), prov=place)
            case "code":
                return part.add_code(block.text, prov=place)
            case "markdown":
                items = [part.add_text(DocItemLabel.TEXT, text) for text in re.split(r"\n\s*\n", block.text)]
                return items[0]
        layer = ContentLayer.FURNITURE if block.kind in ("head", "foot") else None
        label = _BOXES.get(block.marker) or _LABELS.get(block.kind, DocItemLabel.TEXT)
        number = f" {block.marker}" if block.kind == "formula" and block.marker else ""
        return part.add_text(label, _plain(block.spans) + number, prov=place, content_layer=layer)

    def _flush(self) -> None:
        part = self._renumbered(self._part.export_to_dict())
        lists = {name: items for name, items in part.items() if isinstance(items, list)}
        for name, items in (lists | {"children": part["body"]["children"]}).items():
            for item in items:
                self._append(name, json.dumps(item))
        for number, page in part["pages"].items():
            self._append("pages", f'"{number}": {json.dumps(page)}')
        self._part = DoclingDocument(name="")

    def finish(self) -> None:
        self._flush()
        empty = DoclingDocument(name=self._target.document.name).export_to_dict()
        body = empty.pop("body")
        self._open_object({name: value for name, value in empty.items() if name not in self._lists})
        for name in sorted(self._lists.keys() - {"children"}):
            self._copy(name, "{}" if name == "pages" else "[]")
        self._file.write(',\n"body": ')
        self._open_object({name: value for name, value in body.items() if name not in self._lists})
        if "children" in self._lists:
            self._copy("children", "[]")
        self._file.write("}}\n")

    def _renumbered(self, value: Any, name: str = "") -> Any:
        """With references such as #/texts/0 counted on from earlier pages."""
        if isinstance(value, dict):
            return {key: self._renumbered(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [self._renumbered(item) for item in value]
        if name in ("$ref", "self_ref") and value.count("/") == 2:
            _, kind, index = value.split("/")
            return f"#/{kind}/{self._lengths[kind] + int(index)}"
        return value

    def _append(self, name: str, text: str) -> None:
        if name not in self._lists:
            self._lists[name] = tempfile.TemporaryFile("w+")  # noqa: SIM115 (`_copy` closes it)
        self._lists[name].write((",\n" if self._lengths[name] else "\n") + text)
        self._lengths[name] += 1

    def _open_object(self, fields: dict[str, Any]) -> None:
        self._file.write(json.dumps(fields).removesuffix("}"))

    def _copy(self, name: str, brackets: str) -> None:
        self._file.write(f',\n"{name}": {brackets[0]}')
        with self._lists[name] as items:
            items.seek(0)
            shutil.copyfileobj(items, self._file)
        self._file.write(brackets[1])


def _place(block: Block, sheet: Sheet) -> ProvenanceItem | None:
    if block.box == NOWHERE:
        return None
    box = BoundingBox(l=block.box.left, t=block.box.top, r=block.box.right, b=block.box.bottom)
    return ProvenanceItem(page_no=sheet.number, bbox=box, charspan=(0, len(block.text)))


def _add_rows(data: TableData, table: Block) -> None:
    skipped = table.header_rows if table.continues else 0
    shift = data.num_rows - skipped
    data.num_rows = shift + table.shape[0]
    data.table_cells += [
        TableCell(
            text=_plain(cell.spans),
            row_span=cell.height,
            col_span=cell.width,
            start_row_offset_idx=shift + cell.row,
            end_row_offset_idx=shift + cell.row + cell.height,
            start_col_offset_idx=cell.column,
            end_col_offset_idx=cell.column + cell.width,
            column_header=cell.row < table.header_rows,
        )
        for cell in table.cells
        if cell.row >= skipped
    ]


def _plain(spans: list[Span]) -> str:
    """An item has one style for all of its text, so an exponent is spelt 10^{6}, and a deletion ~~so~~."""
    forms = {RAISED: "^{{{}}}", LOWERED: "_{{{}}}", STRUCK: "~~{}~~"}
    return "".join(
        next((forms[each] for each in span.style if each in forms), "{}").format(span.text) for span in spans
    )


def _annotate(item: DocItem, block: Block) -> None:
    """The library has no place for doubts, or for a link in part of a text, but it keeps fields of ours."""
    spans = list(block.all_spans())
    fields: dict[str, list[Any]] = {
        "doubts": [block.doubt] if block.doubt else [],
        "unsure": [span.text for span in spans if UNSURE in span.style],
        "links": [{"text": span.text, "url": span.link} for span in spans if is_safe(span.link)],
    }
    for name, values in fields.items():
        if values:
            item.meta = item.meta or (FloatingMeta() if isinstance(item, FloatingItem) else BaseMeta())
            item.meta.set_custom_field("intarsia", name, getattr(item.meta, f"intarsia__{name}", []) + values)
