"""Turns a page's words, and its picture, in the same way."""

from dataclasses import replace

from PIL import Image

from intarsia_media.boxes import Matrix, rotation
from intarsia_media.words import Box, Fill, PageWords, Word


def turning(width: float, height: float, degrees: float) -> tuple[Matrix, float, float]:
    """The map that turns a page clockwise, and the size of the page that then holds all of it."""
    matrix = rotation(degrees)
    whole = matrix.box(0, 0, width, height)
    return matrix._replace(e=-whole.left, f=-whole.top), whole.width, whole.height


def turned(page: PageWords, degrees: float) -> PageWords:
    if not degrees:
        return page
    matrix, width, height = turning(page.width, page.height, degrees)

    def move(box: Box) -> Box:
        return matrix.box(*box)

    def move_word(word: Word) -> Word:
        x, y = (word.box.left + word.box.right) / 2, (word.box.top + word.box.bottom) / 2
        x, y = matrix.point(*((word.baseline, y) if word.angle % 180 == 90 else (x, word.baseline)))
        angle = (word.angle + 90 * round(degrees / 90)) % 360
        return word._replace(box=move(word.box), baseline=x if angle % 180 == 90 else y, angle=angle)

    return replace(
        page,
        width=width,
        height=height,
        turn=(page.turn + degrees) % 360,
        words=list(map(move_word, page.words)),
        rules=list(map(move, page.rules)),
        fills=[Fill(move(box), colour) for box, colour in page.fills],
        pictures=list(map(move, page.pictures)),
        drawings=list(map(move, page.drawings)),
        links=[each._replace(box=move(each.box)) for each in page.links],
        fields=[each._replace(box=move(each.box)) for each in page.fields],
        annotations=[each._replace(box=move(each.box)) for each in page.annotations],
    )


def turned_image(image: Image.Image, degrees: float) -> Image.Image:
    if not degrees:
        return image
    return image.rotate(-degrees, Image.Resampling.BICUBIC, expand=True, fillcolor="white")
