"""DocTags as HTML, from an answer that may still be growing. A tag that is not known stays text.

The browser closes what is left open. An empty `<data>` holds each box of the element around it.
"""

import html
import re
from dataclasses import dataclass

from intarsia_pipelines.documents.model.doctags import BULLET, CELL, LOCATION, ROW_END, boxes_in, trimmed

_BLOCKS = (
    {"title": "h1", "formula": "pre", "code": "pre"}
    | {f"section_header_level_{level}": f"h{min(level + 1, 6)}" for level in range(1, 7)}
    | {"ordered_list": "ol", "unordered_list": "ul", "list_item": "li"}
    | dict.fromkeys(("text", "paragraph", "caption", "footnote", "page_header", "page_footer"), "p")
    | dict.fromkeys(("checkbox_selected", "checkbox_unselected"), "p")
    | dict.fromkeys(("otsl", "document_index", "picture", "chart"), "div")
    | dict.fromkeys(("inline", "key_value_region", "form"), "div")
)
_BLOCK = re.compile(f"<(/?(?:{'|'.join(_BLOCKS)}))>")
_SILENT = re.compile(rf"{LOCATION.pattern}|</?(?:page_break|(?:key|value|link)_\d+)>")
_LANGUAGE = re.compile(r"<(_[\w+#]+_)>")
_KIND_OF_PICTURE = re.compile(rf"(?!{CELL.pattern}|{ROW_END})</?([\w+#]+)>")


def as_html(text: str) -> str:
    pieces = ["", *_BLOCK.split(BULLET.sub(r"\1", trimmed(text)))]
    return "".join(map(_piece, pieces[::2], pieces[1::2]))


def _piece(tag: str, text: str) -> str:
    """A block's opening or closing tag, and all up to the next."""
    boxes = "".join(f'<data value="{list(box)}"></data>' for box in boxes_in(text))
    label, text = _KIND_OF_PICTURE if tag in ("picture", "chart") else _LANGUAGE, _SILENT.sub("", text)
    title, text = " ".join(label.findall(text)).replace("_", " ").strip(), label.sub("", text)
    if tag.startswith("/"):
        tag = f"</{_BLOCKS[tag[1:]]}>"
    elif tag:
        tag = f'<{_BLOCKS[tag]} class="tag-{tag}" title="{title}">'
    start = cell.start() if (cell := CELL.search(text)) else len(text)
    return tag + boxes + html.escape(text[:start]) + (_table(text[start:]) if cell else "")


@dataclass
class _Cell:
    name: str
    top: int
    left: int
    text: str = ""
    rows: int = 1
    columns: int = 1

    def __str__(self) -> str:
        return f'<{self.name} rowspan="{self.rows}" colspan="{self.columns}">{html.escape(self.text)}'


def _table(text: str) -> str:
    """The grid comes row by row. <lcel> widens the cell to its left, and <ucel> or <xcel> the one above."""
    grid: dict[tuple[int, int], _Cell] = {}
    rows: list[list[_Cell]] = []
    for y, line in enumerate(filter(str.strip, text.split(ROW_END))):
        before, *contents = CELL.split(line)
        rows.append([_Cell("td", y, 0, before)] if before.strip() else [])
        for x, (tag, content) in enumerate(zip(CELL.findall(line), contents, strict=True)):
            joined = {"<lcel>": (y, x - 1), "<ucel>": (y - 1, x), "<xcel>": (y - 1, x)}.get(tag, (y, x))
            if joined not in grid:
                rows[y].append(_Cell("th" if tag in ("<ched>", "<rhed>", "<srow>") else "td", y, x))
            cell = grid[y, x] = grid.get(joined) or rows[y][-1]
            cell.text += content
            cell.rows, cell.columns = y - cell.top + 1, max(cell.columns, x - cell.left + 1)
    return f"<table>{''.join('<tr>' + ''.join(map(str, row)) for row in rows)}</table>"
