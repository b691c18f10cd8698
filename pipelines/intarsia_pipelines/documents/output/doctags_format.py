"""DocTags. A page that a model read whole has the model's own tags."""

from itertools import groupby

from PIL import Image

from intarsia_pipelines.documents.blocks import TICKED, UNTICKED, Block
from intarsia_pipelines.documents.model import doctags
from intarsia_pipelines.documents.output.base import Format, shares_of
from intarsia_pipelines.documents.output.sheets import Sheet, mark

_TAGS = {"head": "page_header", "foot": "page_footer", "item": "list_item", "table": "otsl"}
_BOXES = {TICKED: "checkbox_selected", UNTICKED: "checkbox_unselected"}


class DocTags(Format):
    def needs_image(self, sheet: Sheet) -> bool:
        return False

    def add(self, sheet: Sheet, image: Image.Image | None) -> None:
        reading = sheet.reading
        lines = [doctags.paragraph(block.text) for block in sheet.blocks if block.kind == "note"]
        lines += [
            text if reading.is_tagged(source) else doctags.paragraphs(text) for source, text in reading.parts
        ]
        for is_list, group in groupby(
            reading.blocks, key=lambda b: b.kind == "item" and b.marker not in _BOXES
        ):
            blocks = list(group)
            lines += [doctags.paragraph(mark(sheet.number, block.doubt)) for block in blocks if block.doubt]
            tags = "\n".join(_element(block, sheet) for block in blocks)
            lines.append(f"<unordered_list>{tags}</unordered_list>" if is_list else tags)
        opening = "<page_break>\n" if self._file.tell() else "<doctag>"
        self._file.write(opening + "\n".join(lines).replace(doctags.LESS_THAN, "<") + "\n")

    def finish(self) -> None:
        self._file.write("</doctag>\n")


def _element(block: Block, sheet: Sheet) -> str:
    tag = _BOXES.get(block.marker) or _TAGS.get(block.kind, block.kind)
    if tag == "heading":
        tag = f"section_header_level_{max(1, block.level - 1)}"
    text = f"{block.marker} {block.text}".lstrip() if tag == "list_item" else block.text
    return f"<{tag}>{shares_of(block, sheet).tags()}{text}{_cells(block)}</{tag}>"


def _cells(table: Block) -> str:
    height, width = table.shape
    rows = [["<ecel>"] * width for _ in range(height)]
    for cell in table.cells:
        for y in range(cell.height):
            for x in range(cell.width):
                rows[cell.row + y][cell.column + x] = "<xcel>" if x and y else "<lcel>" if x else "<ucel>"
        rows[cell.row][cell.column] = ("<ched>" if cell.row < table.header_rows else "<fcel>") + cell.text
    return "".join("".join(row) + doctags.ROW_END for row in rows)
