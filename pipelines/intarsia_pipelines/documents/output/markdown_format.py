"""Markdown, in which a page's own text stays text."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby
from urllib.parse import quote

from PIL import Image

from intarsia_pipelines.documents import blocks as styles
from intarsia_pipelines.documents.blocks import TICKED, UNSURE, UNTICKED, Block, Span
from intarsia_pipelines.documents.output.base import Format, Target, is_safe, picture_of
from intarsia_pipelines.documents.output.sheets import Sheet, is_aside, mark

DOUBT = "[?]"
_HTML = re.compile(r"<(?=[A-Za-z/!?]|$)|&(?=#?\w+;)")
# Only what a viewer could take for markup: 2 * 3, snake_case and [12] need nothing.
_MARKUP = re.compile(
    r"\\(?=[^\w\s]|_|$)|`|(?<! )\*|\*(?! )|(?<![^\W_])_|_(?![^\W_])|~(?=.*~)|~$|(?<=\])[(:]|(?<=!)\[|\[(?=\^)"
)
_LINE_START = re.compile(
    r"(?m)^( *\d{1,9}(?=[.)](?:\s|$))|(?=#+(?:\s|$)|>|[-+](?:\s|$)|[-=:| ]{2,}$|=$|\$\$))"
)
_NUMBERED = re.compile(r"(\d{1,9})[.)]")
_TAGS = {styles.RAISED: "sup", styles.LOWERED: "sub"}


class Markdown(Format):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._held: list[str] = []  # what follows a table, which the next page may go on with
        self._is_in_table = False
        self._lists: list[tuple[int, int | None]] = []  # that are open: each one's indent and last number

    def add(self, sheet: Sheet, image: Image.Image | None) -> None:
        shown = [block for block in sheet.blocks if block.kind not in ("head", "foot")]
        is_continued = any(block.continues for block in shown)
        self._is_in_table &= is_continued
        self._lists = []
        if len(self._target.document.pages) > 1:
            self._write(f"<!-- page {sheet.number} -->")
        for block in shown:
            self._is_in_table &= block.continues or is_aside(block)
            if block.doubt:
                self._lists = []
                self._write(f"> {_escaped(mark(sheet.number, block.doubt))}")
            if block.continues:
                self._file.write("".join(f"{row}\n" for row in _rows(block)[block.header_rows :]))
            elif block.kind == "item":
                is_tight = bool(self._lists)
                self._write(self._item(block), is_tight)
            else:
                self._lists = []
                self._write(self._text(block, sheet, image))
                self._is_in_table |= block.kind == "table"

    def finish(self) -> None:
        self._is_in_table = False
        self._write("")

    def _write(self, text: str, is_tight: bool = False) -> None:
        self._held += [text] if text else []
        if not self._is_in_table:
            for each in self._held:
                self._file.write("\n" * (bool(self._file.tell()) and not is_tight) + each + "\n")
            self._held = []

    def _text(self, block: Block, sheet: Sheet, image: Image.Image | None) -> str:
        match block.kind:
            case "heading":
                return f"{'#' * block.level} {re.sub('#$', r'&#35;', inline(block.spans, ' '))}"
            case "table":
                rows = _rows(block)
                width = block.shape[1]
                header = [] if block.header_rows else ["|" + "  |" * width]
                header += rows[: 1 - len(header)]
                return (
                    "\n".join([*header, "|" + "---|" * width, *rows[bool(block.header_rows) :]])
                    if rows
                    else ""
                )
            case "picture":
                picture = picture_of(block, sheet, image)
                return f"![Image]({quote(str(self._keep(block, sheet, picture)))})" if picture else ""
            case "code":
                fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", block.text))])
                return f"{fence}{block.marker}\n{block.text}\n{fence}"
            case "formula":  # LaTeX ignores the spaces
                latex = re.sub(r"<(?=[A-Za-z/!?])|\](?=\()|!(?=\[)", r"\g<0> ", " ".join(block.text.split()))
                return f"$${latex}$$ {block.marker}".strip()
            case "note":
                return f"> {_escaped(block.text)}"
            case "markdown":
                text = "".join(span.text + DOUBT * (UNSURE in span.style) for span in block.spans)
                return _without_images(text).strip()
        return _paragraph(block.spans)

    def _item(self, block: Block) -> str:
        depth = min(block.level, len(self._lists))
        indent = self._lists[depth - 1][0] if depth else 0
        before = self._lists[depth][1] if depth < len(self._lists) else None
        numbered = _NUMBERED.fullmatch(block.marker)
        number = int(numbered[1]) if numbered else None
        # A viewer counts on from a list's first number, and lets only a 1 interrupt an item's text.
        is_counted = number is not None and (
            number == before + 1 if before is not None else not depth or number == 1
        )
        if is_counted:
            bullet, text = f"{block.marker} ", _paragraph(block.spans)
        elif block.marker in (TICKED, UNTICKED):
            bullet, text = "- ", f"[{'x' if block.marker == TICKED else ' '}] {_paragraph(block.spans)}"
        else:
            bullet, text = "- ", _paragraph([Span(f"{block.marker} ".lstrip()), *block.spans])
        self._lists[depth:] = [(indent + len(bullet), number if is_counted else None)]
        return " " * indent + bullet + text.replace("\n", "\n" + " " * (indent + len(bullet)))


def inline(spans: Sequence[Span], line_break: str) -> str:
    parts: list[str] = []
    for link, group in groupby(spans, key=lambda span: span.link if is_safe(span.link) else ""):
        text = "".join(_styled(list(group), bool(link)))
        if link:
            if parts and parts[-1].endswith("!"):  # or else it would be a picture
                parts[-1] = parts[-1][:-1] + r"\!"
            text = f"[{text}]({quote(link, safe='%/:=&?~#+!$,;@*')})"
        parts.append(text)
    return "".join(parts).replace("\n", line_break)


def _styled(spans: list[Span], is_link: bool) -> Iterator[str]:
    spans = [span for span in spans if span.text]
    for index, (text, style, _) in enumerate(spans):
        before = spans[index - 1] if index else Span(" ")
        after = spans[index + 1] if index + 1 < len(spans) else Span(" ")
        if styles.CODE in style and not re.search(r"[`\n\[\]]", text) and styles.CODE not in before.style:
            text = f"`{text}`"
        else:
            text = _escaped(text, index > 0 and (before.text[-1] == "]" or UNSURE in before.style))
            text = re.sub(r"(?<!\\)[\[\]]", r"\\\g<0>", text) if is_link else text
        # Stars count only at the edges of words, and next to no other stars.
        is_free = all(
            edge.isspace() or (edge in ".,;:!?()" and not other.style)
            for edge, other in ((before.text[-1], before), (after.text[0], after))
        )
        if is_free and text == text.strip() and any(map(str.isalnum, text)):
            stars = "**" * (styles.BOLD in style) + "*" * (styles.ITALIC in style)
            text = f"{stars}{text}{stars}"
        if styles.STRUCK in style:
            text = f"~~{text}~~" if is_free and text == text.strip() else f"<del>{text}</del>"
        for letter, tag in _TAGS.items():
            text = f"<{tag}>{text}</{tag}>" if letter in style else text
        yield text + DOUBT * (UNSURE in style)


def _escaped(text: str, follows_bracket: bool = False) -> str:
    text = _MARKUP.sub(r"\\\g<0>", text)
    text = f"\\{text}" if follows_bracket and text[0] in "(:" else text
    return _HTML.sub(lambda found: "&lt;" if found[0] == "<" else "&amp;", text)


def _paragraph(spans: Sequence[Span]) -> str:
    return _LINE_START.sub(r"\1\\", re.sub(r"(?m)^[ \t]+", "", inline(spans, "  \n"))).strip()


def _rows(table: Block) -> list[str]:
    """Markdown has no spans, so a heading is repeated over its columns, and a label down its rows."""
    height, width = table.shape
    rows = [[""] * width for _ in range(height)]
    for cell in table.cells:
        text, is_header = inline(cell.spans, " ").replace("|", r"\|"), cell.row < table.header_rows
        for row in range(cell.row, cell.row + (1 if is_header else cell.height)):
            for column in range(cell.column, cell.column + (cell.width if is_header else 1)):
                rows[row][column] = text
    return [f"| {' | '.join(row)} |" for row in rows]


def _without_images(markdown: str) -> str:
    from markdown_it import MarkdownIt

    shows_image = any(
        each.type == "image" for block in MarkdownIt().parse(markdown) for each in block.children or ()
    )
    return markdown.replace("![", r"!\[") if shows_image else markdown
