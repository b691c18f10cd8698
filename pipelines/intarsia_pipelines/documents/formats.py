"""The four kinds of output. Each takes a page at a time, and keeps none."""

import base64
import json
import re
import shutil
import tempfile
from abc import ABC, abstractmethod
from collections import Counter
from html import escape
from pathlib import Path
from typing import IO, Any

from docling_core.transforms.serializer.html import HTMLDocSerializer, HTMLParams
from docling_core.types.doc.base import ImageRefMode, Size
from docling_core.types.doc.common.reference import ImageRef
from docling_core.types.doc.document import DoclingDocument
from docling_core.types.doc.items.code import CodeItem
from docling_core.types.doc.labels import DocItemLabel
from markdown_it import MarkdownIt
from PIL import Image

from intarsia_pipelines.documents import doctags
from intarsia_pipelines.documents.documents import PICTURES_ENDING, Document
from intarsia_pipelines.documents.pages import encoded
from intarsia_pipelines.documents.parsing import cells, parse
from intarsia_pipelines.documents.reading import SECOND_TRY, TEXT_LAYER, Reading

SHOWN_SIDE = 1400  # pixels of a page in HTML

_HTML_OPENING = re.compile("<(?=[A-Za-z/!?])")
_MARKDOWN = MarkdownIt("js-default")
_PLAIN_TOKENS = {"text", "softbreak", "hardbreak"}
# Markdown has no form for these, and the library would write a comment instead.
_KEYS_AND_VALUES = re.compile("<key_value_region>.*?</key_value_region>", re.DOTALL)
_SOURCE_NOTES = {
    SECOND_TRY: "What follows is from a second try.",
    TEXT_LAYER: "What follows is the text layer.",
}
_HEAD = """<!doctype html>
<html>
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>{style}</style>
<header><h1>{title}</h1></header>
"""


class Format(ABC):
    def __init__(self, file: IO[str], document: Document, folder: Path) -> None:
        self._file, self._document, self._folder = file, document, folder

    def needs_image(self, reading: Reading) -> bool:
        return any("<picture>" in text or "<chart>" in text for _, text in reading.parts)

    @abstractmethod
    def add(self, number: int, reading: Reading, image: Image.Image | None) -> None:
        """If it raises, it has written nothing of the page."""

    def finish(self) -> None:
        return

    def _parse(self, text: str, number: int, reading: Reading, image: Image.Image | None) -> DoclingDocument:
        page = parse(text, reading.size)
        for picture in page.pictures:
            if image and picture.prov:
                box = picture.prov[0].bbox
                width, height = page.pages[1].size.as_tuple()
                area = doctags.Box(box.l / width, box.t / height, box.r / width, box.b / height)
                name = f"page-{number}-at-{round(box.l)}-{round(box.t)}"
                picture.image = self._keep(image.crop(area.pixels(image.size)), name)
        return page

    def _keep(self, picture: Image.Image, name: str) -> ImageRef:
        path = Path(self._document.name + PICTURES_ENDING, f"{name}.png")
        (self._folder / path.parent).mkdir(exist_ok=True)
        picture.save(self._folder / path)
        size = Size(width=picture.width, height=picture.height)
        return ImageRef(mimetype="image/png", dpi=72, size=size, uri=path)


class Markdown(Format):
    def add(self, number: int, reading: Reading, image: Image.Image | None) -> None:
        blocks = [f"<!-- page {number} -->"] if len(self._document.pages) > 1 else []
        if reading.fault:
            blocks.append(f"> {escape(_mark(number, reading), quote=False)}")
        for source, text in reading.parts:
            if source in _SOURCE_NOTES:
                blocks.append(f"> [{_SOURCE_NOTES[source]}]")
            if reading.is_tagged(source):
                text = _KEYS_AND_VALUES.sub(_as_paragraph, text)
                page = self._parse(text, number, reading, image)
                _disarm(page)
                text = page.export_to_markdown(
                    image_mode=ImageRefMode.REFERENCED, include_picture_classification=False
                )
            elif _shows_image(text):
                text = _without_images(text)
            blocks.append(text.strip())
        gap = "\n" if self._file.tell() else ""
        self._file.write(gap + "\n\n".join(filter(None, blocks)) + "\n")


class Html(Format):
    """One file, with no script and nothing to fetch."""

    def __init__(self, file: IO[str], document: Document, folder: Path) -> None:
        super().__init__(file, document, folder)
        self._markdown = MarkdownIt("js-default").disable(["link", "image", "autolink", "reference"])
        style = Path(__file__).with_name("pages.css").read_text()
        file.write(_HEAD.format(title=escape(document.path.name), style=style))

    def needs_image(self, reading: Reading) -> bool:
        return True

    def add(self, number: int, reading: Reading, image: Image.Image | None) -> None:
        blocks = [f'<p class="fault">{escape(_mark(number, reading))}</p>'] if reading.fault else []
        blocks += [f'<p class="doubt">Check this page: {escape(doubt)}</p>' for doubt in reading.doubts]
        for source, text in reading.parts:
            if source in _SOURCE_NOTES:
                blocks.append(f'<p class="doubt">{_SOURCE_NOTES[source]}</p>')
            if reading.is_tagged(source):
                page = self._parse(text, number, reading, image)
                params = HTMLParams(image_mode=ImageRefMode.EMBEDDED, blocked_meta_names={"classification"})
                serializer = HTMLDocSerializer(doc=page, params=params)
                blocks += [part.text for part in serializer.get_parts()]
            else:
                blocks.append(self._markdown.render(text))
        shown = "<p>No picture of this page</p>"
        if image:
            image.thumbnail((SHOWN_SIDE, SHOWN_SIDE))
            data = base64.b64encode(encoded(image, "JPEG", quality=80)).decode()
            size = f'width="{image.width}" height="{image.height}"'
            shown = f'<img alt="Page {number}" loading="lazy" {size} src="data:image/jpeg;base64,{data}">'
        self._file.write(
            f'<section id="page-{number}"><aside><h2>Page {number}</h2>{shown}</aside>\n'
            f'<article dir="auto">{"".join(blocks)}</article></section>\n'
        )

    def finish(self) -> None:
        self._file.write("</html>\n")

    def _keep(self, picture: Image.Image, name: str) -> ImageRef:
        return ImageRef.from_pil(picture, dpi=72)


class DocTags(Format):
    def needs_image(self, reading: Reading) -> bool:
        return False

    def add(self, number: int, reading: Reading, image: Image.Image | None) -> None:
        opening = "<page_break>\n" if self._file.tell() else "<doctag>"
        self._file.write(f"{opening}{_as_doctags(number, reading).replace(doctags.LESS_THAN, '<')}\n")

    def finish(self) -> None:
        self._file.write("</doctag>\n")


class Json(Format):
    """One DoclingDocument. Its lists grow in temporary files, since the library joins pages in memory."""

    def __init__(self, file: IO[str], document: Document, folder: Path) -> None:
        super().__init__(file, document, folder)
        self._lists: dict[str, IO[str]] = {}
        self._lengths: Counter[str] = Counter()

    def add(self, number: int, reading: Reading, image: Image.Image | None) -> None:
        page = self._parse(_as_doctags(number, reading), number, reading, image).export_to_dict()
        page = self._renumbered(page, number)
        lists = {name: items for name, items in page.items() if isinstance(items, list)}
        for name, items in (lists | {"children": page["body"]["children"]}).items():
            for item in items:
                self._append(name, json.dumps(item))
        self._append("pages", f'"{number}": {json.dumps(page["pages"]["1"])}')

    def finish(self) -> None:
        empty = DoclingDocument(name=self._document.name).export_to_dict()
        body = empty.pop("body")
        self._open_object({name: value for name, value in empty.items() if name not in self._lists})
        for name in sorted(self._lists.keys() - {"children"}):
            self._copy(name, "{}" if name == "pages" else "[]")
        self._file.write(',\n"body": ')
        self._open_object({name: value for name, value in body.items() if name not in self._lists})
        if "children" in self._lists:
            self._copy("children", "[]")
        self._file.write("}}\n")

    def _renumbered(self, value: Any, number: int, name: str = "") -> Any:
        """With the page's number, and with references such as #/texts/0 counted on from earlier pages."""
        if isinstance(value, dict):
            return {key: self._renumbered(item, number, key) for key, item in value.items()}
        if isinstance(value, list):
            return [self._renumbered(item, number) for item in value]
        if name in ("$ref", "self_ref") and value.count("/") == 2:
            _, kind, index = value.split("/")
            return f"#/{kind}/{self._lengths[kind] + int(index)}"
        return number if name == "page_no" else value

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


FORMATS: dict[str, type[Markdown | Html | Json | DocTags]] = {
    "md": Markdown,
    "html": Html,
    "json": Json,
    "doctags": DocTags,
}


def _disarm(page: DoclingDocument) -> None:
    """The library escapes HTML in paragraphs, but not in cells or formulas, and Markdown nowhere."""
    for cell in cells(page):
        cell.text = _HTML_OPENING.sub("&lt;", cell.text)
        if _has_markup(cell.text):
            cell.text = _escaped(cell.text).replace("_", r"\_")
    for item in page.texts:
        if item.label == DocItemLabel.FORMULA:  # LaTeX ignores the spaces
            item.text = _HTML_OPENING.sub("< ", item.text).replace("![", "! [")
        elif not isinstance(item, CodeItem):
            item.text = re.sub(
                r"(?m)^(?=#+\s)", r"\\", _escaped(item.text) if _has_markup(item.text) else item.text
            )
        elif "```" in item.text:  # which would end the block of code
            item.text = _without_images(item.text)


def _has_markup(text: str) -> bool:
    """Whether a viewer would hide some of it, as it does the stars of 2*3*4, or all of "[1]: Smith"."""
    if not re.search(r"[*_`~\[]", text):
        return False
    found: dict[str, Any] = {}
    blocks = _MARKDOWN.parse(text, found)
    kinds = {each.type for block in blocks for each in block.children or ()}
    return bool(kinds - _PLAIN_TOKENS or found.get("references") or any(b.type == "fence" for b in blocks))


def _escaped(text: str) -> str:
    return re.sub(r"(\\*)([*`~\[])", r"\1\1\\\2", text)


def _as_paragraph(found: re.Match[str]) -> str:
    return doctags.paragraph(" ".join(doctags.plain(found[0]).split()))


def _shows_image(markdown: str) -> bool:
    return any(
        each.type == "image" for block in MarkdownIt().parse(markdown) for each in block.children or ()
    )


def _without_images(markdown: str) -> str:
    return markdown.replace("![", r"!\[")


def _mark(number: int, reading: Reading) -> str:
    return f"[Intarsia, page {number}: {reading.fault}.]"


def _as_doctags(number: int, reading: Reading) -> str:
    blocks = [doctags.paragraph(_mark(number, reading))] if reading.fault else []
    for source, text in reading.parts:
        blocks += [doctags.paragraph(f"[{_SOURCE_NOTES[source]}]")] if source in _SOURCE_NOTES else []
        blocks.append(text if reading.is_tagged(source) else doctags.paragraphs(text))
    return "\n".join(blocks)
