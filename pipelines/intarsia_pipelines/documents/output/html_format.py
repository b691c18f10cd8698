"""One file that shows each page beside what was read from it, with no script and nothing to fetch."""

import base64
from collections.abc import Iterator, Sequence
from html import escape, unescape
from itertools import groupby
from pathlib import Path
from xml.etree import ElementTree

from markdown_it import MarkdownIt
from PIL import Image

from intarsia_pipelines.documents import blocks as styles
from intarsia_pipelines.documents.blocks import UNSURE, Block, Span
from intarsia_pipelines.documents.model.pages import encoded
from intarsia_pipelines.documents.office.reader import is_office
from intarsia_pipelines.documents.output.base import Format, Target, is_safe, picture_of
from intarsia_pipelines.documents.output.sheets import Sheet

SHOWN_SIDE = 1600  # pixels of a page
_TAGS = {
    styles.BOLD: "b",
    styles.ITALIC: "i",
    styles.CODE: "code",
    styles.RAISED: "sup",
    styles.LOWERED: "sub",
    styles.STRUCK: "del",
    UNSURE: "mark",
}
_OPEN, _CLOSE = "\ue001", "\ue002"  # carry a mark through a model's own Markdown
_HEAD = """<!doctype html>
<html>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{style}</style>
<header><h1>{title}</h1>{doubts}</header>
"""


class Html(Format):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._markdown = MarkdownIt("js-default").disable(["link", "image", "autolink", "reference"])
        doubtful = target.outline.doubtful
        links = "".join(f'<li><a href="#page-{n}">Page {n}</a>: {escape(why)}' for n, why in doubtful.items())
        doubts = f"<nav><h2>Pages to check: {len(doubtful)}</h2><ul>{links}</ul></nav>" if doubtful else ""
        style = Path(__file__).with_name("pages.css").read_text()
        self._file.write(_HEAD.format(title=escape(target.document.path.name), style=style, doubts=doubts))

    def needs_image(self, sheet: Sheet) -> bool:
        return True

    def add(self, sheet: Sheet, image: Image.Image | None) -> None:
        parts: list[str] = []
        for is_list, group in groupby(
            sheet.blocks, key=lambda block: block.kind == "item" and not block.doubt
        ):
            blocks = list(group)
            parts += _list(blocks) if is_list else (self._checked(each, sheet, image) for each in blocks)
        number, shown = sheet.number, "<p>No picture of this page</p>"
        if image:
            image.thumbnail((SHOWN_SIDE, SHOWN_SIDE))
            picture = _image(image, "JPEG", f"Page {number}")
            shown = f'<label><input type="checkbox"> Enlarge{picture}</label>'
        aside = (
            "" if is_office(self._target.document.path) else f"<aside><h2>Page {number}</h2>{shown}</aside>"
        )
        self._file.write(
            f'<section id="page-{number}">{aside}\n<article>{"".join(parts)}</article></section>\n'
        )

    def finish(self) -> None:
        self._file.write("</html>\n")

    def _checked(self, block: Block, sheet: Sheet, image: Image.Image | None) -> str:
        shown = self._shown(block, sheet, image)
        return (
            f'<div class="doubt"><p class="why">Check: {escape(block.doubt)}</p>{shown}</div>'
            if block.doubt
            else shown
        )

    def _shown(self, block: Block, sheet: Sheet, image: Image.Image | None) -> str:
        match block.kind:
            case "heading":
                return f'<h{block.level} dir="auto">{_inline(block.spans)}</h{block.level}>'
            case "item":
                return "".join(_list([block]))
            case "table":
                return _scrolling(_table(block))
            case "picture":
                picture = picture_of(block, sheet, image)
                return f"<figure>{_image(picture, 'PNG', 'Picture')}</figure>" if picture else ""
            case "code":
                return f"<pre><code>{escape(block.text)}</code></pre>"
            case "formula":
                return f'<div class="formula">{_math(block.text)}{escape(block.marker)}</div>'
            case "note":
                is_fault = bool(sheet.reading.fault) and block is sheet.blocks[0]
                return f'<p class="{"fault" if is_fault else "doubt"}">{escape(block.text)}</p>'
            case "markdown":
                text = "".join(
                    f"{_OPEN}{s.text}{_CLOSE}" if UNSURE in s.style else s.text for s in block.spans
                )
                html: str = self._markdown.render(text).replace(_OPEN, "<mark>").replace(_CLOSE, "</mark>")
                return html.replace("<table>", '<div class="wide"><table>').replace(
                    "</table>", "</table></div>"
                )
        return f'<p class="{block.kind}" dir="auto">{_inline(block.spans)}</p>'


def _inline(spans: Sequence[Span]) -> str:
    parts = []
    for text, style, link in spans:
        html = escape(text).replace("\n", "<br>")
        for letter in style:
            html = f"<{_TAGS[letter]}>{html}</{_TAGS[letter]}>"
        parts.append(f'<a href="{escape(link)}" rel="noreferrer">{html}</a>' if is_safe(link) else html)
    return "".join(parts)


def _list(items: list[Block]) -> Iterator[str]:
    depth = 0
    for item in items:
        wanted = min(item.level, depth) + 1
        yield '<ul dir="auto">' if wanted > depth else "</ul>" * (depth - wanted)
        marker = f'<li class="marked"><span>{escape(item.marker)}</span> ' if item.marker else "<li>"
        yield marker + _inline(item.spans)
        depth = wanted
    yield "</ul>" * depth


def _table(table: Block) -> str:
    height, width = table.shape
    cells, covered, rows = {cell[:2]: cell for cell in table.cells}, set(), []
    for row in range(height):
        tag, html = "th" if row < table.header_rows else "td", ""
        for column in range(width):
            if cell := cells.get((row, column)):
                covered |= {(row + y, column + x) for y in range(cell.height) for x in range(cell.width)}
                spans = f' rowspan="{cell.height}"' * (cell.height > 1) + f' colspan="{cell.width}"' * (
                    cell.width > 1
                )
                html += f"<{tag}{spans}>{_inline(cell.spans)}</{tag}>"
            elif (row, column) not in covered:
                html += f"<{tag}></{tag}>"
        rows.append(f"<tr>{html}</tr>")
    caption = "<caption>Continued from the page before</caption>" * table.continues
    return f'<table dir="auto">{caption}{"".join(rows)}</table>'


def _scrolling(table: str) -> str:
    return f'<div class="wide" tabindex="0">{table}</div>'


def _image(image: Image.Image, kind: str, name: str) -> str:
    data = base64.b64encode(encoded(image, kind, quality=80)).decode()
    size = f'width="{image.width}" height="{image.height}"'
    return f'<img alt="{name}" loading="lazy" {size} src="data:image/{kind.lower()};base64,{data}">'


def _math(latex: str) -> str:
    from latex2mathml.converter import convert_to_element

    try:
        math = convert_to_element(latex, display="block")
    except Exception:  # its errors share no base
        return f"<code>{escape(latex)}</code>"
    for element in math.iter():  # it leaves text unescaped, and follows \href
        element.text = element.text and unescape(element.text)
        element.attrib = {
            name: value for name, value in element.attrib.items() if name not in ("href", "style")
        }
    return ElementTree.tostring(math, encoding="unicode")
