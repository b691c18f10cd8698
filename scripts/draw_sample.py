"""Draw docs/images/sample.png: a red house beside a tree, under the sun."""

import math
from pathlib import Path

from PIL import Image, ImageDraw

SAMPLE = Path(__file__).resolve().parent.parent / "docs" / "images" / "sample.png"


def draw() -> Image.Image:
    # Drawn at twice the size and reduced, for smooth edges.
    image = Image.new("RGB", (1024, 768), "#9fd4f5")
    pen = ImageDraw.Draw(image)
    pen.rectangle((0, 590, 1024, 768), "#5fae4f")

    pen.circle((130, 130), 60, "#ffd23f")
    for step in range(12):
        x, y = math.cos(step * math.pi / 6), math.sin(step * math.pi / 6)
        pen.line((130 + 76 * x, 130 + 76 * y, 130 + 108 * x, 130 + 108 * y), "#ffd23f", 9)

    pen.rectangle((520, 190, 570, 320), "#7a3b2e")
    pen.rectangle((220, 360, 620, 640), "#d1342b")
    pen.polygon([(180, 366), (420, 170), (660, 366)], "#43302b")
    pen.rectangle((378, 480, 462, 640), "#f6efe2")
    pen.circle((446, 566), 7, "#43302b")
    for left in (256, 498):
        pen.rectangle((left, 420, left + 86, 506), "#cdeafc", "white", 8)
        pen.line((left + 43, 420, left + 43, 506), "white", 6)
        pen.line((left, 463, left + 86, 463), "white", 6)
    pen.polygon([(378, 640), (462, 640), (510, 768), (330, 768)], "#d9c9a3")

    pen.rectangle((812, 440, 858, 650), "#6b4226")
    for centre in ((835, 320), (775, 400), (895, 400)):
        pen.circle(centre, 85, "#2e7d3a")
    return image.reduce(2).quantize(64)


if __name__ == "__main__":
    draw().save(SAMPLE, optimize=True)
