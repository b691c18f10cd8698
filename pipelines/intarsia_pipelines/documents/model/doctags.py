"""Just enough of DocTags to cut an answer, close it and place it on its page."""

import re
from dataclasses import dataclass
from typing import NamedTuple, Self

GRID = 500  # a coordinate runs from 0 to this across the page, and down it
LOCATION = re.compile(r"<loc_(\d{1,9})>")
CELL = re.compile("<(?:[felux]cel|ched|rhed|srow)>")
ROW_END = "<nl>"
# Stands for a "<" that opens no tag, which the parser would drop with the text after it.
LESS_THAN = "\ue03c"
BULLET = re.compile(r"(<list_item>(?:<loc_\d+>)*)[·•▪◦●] *")  # every format draws its own

_TAG = re.compile(r"</?[A-Za-z_][\w+#]*>")
_BOX = re.compile(LOCATION.pattern * 4)
_ELEMENT = re.compile(r"<(?!loc_)(\w+)>(?=<loc_).*?(?:(</\1>)|\Z)", re.DOTALL)
_LIST = re.compile("<(/?)((?:un)?ordered_list)>")


class Word(NamedTuple):
    """Of the page, with its box in shares of the picture that the model sees."""

    text: str  # with the space or line break that follows it
    left: float
    top: float
    right: float
    bottom: float


class Box(NamedTuple):
    """In shares of the page, from its top left."""

    left: float
    top: float
    right: float
    bottom: float

    @classmethod
    def around(cls, boxes: list["Box"] | list[Word]) -> Self:
        lefts, tops, rights, bottoms = zip(*(box[-4:] for box in boxes), strict=True)
        return cls(min(lefts), min(tops), max(rights), max(bottoms))

    def holds(self, other: "Box | Word") -> bool:
        """Whether the other's centre is inside."""
        x, y = (other.left + other.right) / 2, (other.top + other.bottom) / 2
        return self.left <= x <= self.right and self.top <= y <= self.bottom

    def grown(self, margin: float) -> "Box":
        left, top, right, bottom = self
        return Box(
            max(0, left - margin), max(0, top - margin), min(1, right + margin), min(1, bottom + margin)
        )

    def pixels(self, size: tuple[int, int]) -> tuple[int, int, int, int]:
        """Never empty."""
        width, height = size
        left, top = min(round(self.left * width), width - 1), min(round(self.top * height), height - 1)
        return left, top, max(left + 1, round(self.right * width)), max(top + 1, round(self.bottom * height))

    def tags(self) -> str:
        return "".join(f"<loc_{min(max(round(share * GRID), 0), GRID)}>" for share in self)


@dataclass(frozen=True)
class Element:
    """A paragraph, a list's item, a table, a picture or the like."""

    tag: str
    text: str  # with its tags
    start: int  # in the answer
    is_closed: bool

    @property
    def box(self) -> Box:
        return next(iter(self.boxes), Box(0, 0, 0, 0))

    @property
    def boxes(self) -> list[Box]:
        """Its own first, then those of its parts, such as a caption."""
        return boxes_in(upright(self.text))


def is_doctags(text: str) -> bool:
    return text.lstrip().startswith("<doctag>") or bool(_BOX.search(text))


def elements(doctags: str) -> list[Element]:
    return [
        Element(found[1], found[0], found.start(), bool(found[2])) for found in _ELEMENT.finditer(doctags)
    ]


def boxes_in(doctags: str) -> list[Box]:
    """As they are written, even off the page."""
    return [Box(*(int(n) / GRID for n in found)) for found in _BOX.findall(doctags)]


def trimmed(doctags: str) -> str:
    """Without the tags around the page, or half a tag at the end."""
    return re.sub(r"</?doctag>|<(/?[a-z_]+\d*)?$", "", doctags)


def plain(doctags: str) -> str:
    return _TAG.sub(" ", doctags)


def closed(doctags: str) -> str:
    """Trimmed, without elements that came twice, and with what was left open closed."""
    text = _without_echoes(trimmed(doctags)).strip()
    if (found := elements(text)) and not (last := found[-1]).is_closed:
        if last.tag == "otsl" and CELL.search(last.text.rpartition(ROW_END)[2]):
            text += ROW_END
        parts = (name for name in ("caption", "footnote") if name != last.tag)
        text += "".join(f"</{n}>" for n in parts if last.text.count(f"<{n}>") > last.text.count(f"</{n}>"))
        text += f"</{last.tag}>"
    lists: list[str] = []
    for is_closing, name in _LIST.findall(text):
        lists = lists[:-1] if is_closing else [*lists, name]
    return text + "".join(f"</{name}>" for name in reversed(lists))


def _without_echoes(doctags: str) -> str:
    """An echo has the tag and the box of an earlier element, and no other text."""
    seen: dict[tuple[str, Box], str] = {}

    def keep(found: re.Match[str]) -> str:
        place, text = (found[1], Element(found[1], found[0], 0, True).box), plain(found[0]).strip()
        if place in seen and text in seen[place]:
            return ""
        seen[place] = text
        return found[0]

    return _ELEMENT.sub(keep, doctags)


def moved(doctags: str, area: Box) -> str:
    """What was read from `area` alone, with the coordinates of the whole page."""
    width, height = area.right - area.left, area.bottom - area.top

    def move(found: re.Match[str]) -> str:
        left, top, right, bottom = (int(number) / GRID for number in found.groups())
        x, y = area.left, area.top
        return Box(x + left * width, y + top * height, x + right * width, y + bottom * height).tags()

    return _BOX.sub(move, doctags)


def paragraph(text: str, box: Box | None = None) -> str:
    return f"<text>{box.tags() if box else ''}{text.replace('<', LESS_THAN)}</text>"


def paragraphs(text: str) -> str:
    """One for each block of lines."""
    return "".join(paragraph(block.strip()) for block in re.split(r"\n\s*\n", text) if block.strip())


def upright(doctags: str) -> str:
    """With every box on the page, the right way round, and not empty."""

    def mend(found: re.Match[str]) -> str:
        x0, y0, x1, y1 = (int(number) for number in found.groups())
        left, top = min(x0, x1, GRID - 1), min(y0, y1, GRID - 1)
        return Box(*(n / GRID for n in (left, top, max(x0, x1, left + 1), max(y0, y1, top + 1)))).tags()

    return _BOX.sub(mend, doctags)
