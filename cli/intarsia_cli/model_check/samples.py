"""What both sides are given."""

from PIL import Image, ImageDraw

QUESTION = "Describe a small harbour town in the morning."
PASSAGE = (
    "The picture shows a small harbour town early in the morning. On the left, a red house stands at the "
    "edge of the water, and a yellow sun is rising behind the green hills. A boat with a white sail is "
    "leaving the harbour. A sign says that the harbour has 24 berths.\n\n"
    "At this time of day the streets are still quiet. The baker opens his shop at six o'clock, and the "
    "smell of fresh bread fills the square. Fishermen load their nets, ice and empty boxes, and talk about "
    "the weather. If the wind is strong, they stay at home and mend their boats instead. By eight o'clock "
    "the children are on their way to school, and the first ferry has arrived from the islands. In the "
    "afternoon the boats come back, and the fish is sold at the market next to the red house."
)
SENTENCES = [sentence.strip() for sentence in PASSAGE.split(". ")[:6]]


def picture() -> Image.Image:
    """Wide, so that a model that cuts tiles makes several, but few."""
    image = Image.merge("RGB", [Image.linear_gradient("L").resize((600, 150))] * 3)
    image = Image.blend(image, Image.new("RGB", image.size, "skyblue"), 0.7)
    draw = ImageDraw.Draw(image)
    draw.ellipse((270, 25, 330, 85), "gold")
    draw.polygon([(120, 100), (230, 45), (320, 80), (420, 50), (520, 100)], "forestgreen")
    draw.rectangle((0, 100, 600, 150), "navy")
    draw.rectangle((30, 55, 100, 105), "firebrick")
    draw.polygon([(20, 55), (65, 20), (110, 55)], "dimgray")
    draw.polygon([(350, 115), (350, 55), (390, 115)], "white")
    draw.polygon([(325, 118), (400, 118), (388, 134), (337, 134)], "saddlebrown")
    draw.text((440, 10), "HARBOUR\n24 berths", "black", font_size=22)
    return Image.blend(image, Image.radial_gradient("L").resize(image.size).convert("RGB"), 0.1)
