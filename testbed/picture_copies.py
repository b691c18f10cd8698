"""Copies of a picture as people come by them, and pictures that are nearly alike and yet no copies."""

import io

import numpy as np
from PIL import Image, ImageDraw, ImageEnhance, ImageFont

RESAMPLING = Image.Resampling


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def scaled(image, by, resampling=RESAMPLING.LANCZOS):
    return image.resize((round(image.width * by), round(image.height * by)), resampling)


def copies_of(image):
    """By the end of a file's name."""
    exif = Image.Exif()
    exif[0x0112] = 6
    shared = Image.open(io.BytesIO(saved(scaled(image, 0.8, RESAMPLING.BICUBIC), "JPEG", quality=70)))
    return {
        "lossless.png": saved(image, "PNG", compress_level=1),
        "q90.jpg": saved(image, "JPEG", quality=90),
        "q60.jpg": saved(image, "JPEG", quality=60, progressive=True),
        "q30.jpg": saved(image, "JPEG", quality=30),
        "q60.webp": saved(image, "WEBP", quality=60, method=0),
        "half.jpg": saved(scaled(image, 0.5), "JPEG", quality=75),
        "third.png": saved(scaled(image, 0.37, RESAMPLING.BILINEAR), "PNG", compress_level=1),
        "thumbnail.jpg": saved(scaled(image, 200 / max(image.size), RESAMPLING.BICUBIC), "JPEG", quality=70),
        "enlarged.jpg": saved(scaled(image, 1.3, RESAMPLING.BICUBIC), "JPEG", quality=85),
        "shared-twice.jpg": saved(scaled(shared, 0.75, RESAMPLING.BOX), "JPEG", quality=60),
        "turned-by-exif.jpg": saved(image.rotate(90, expand=True), "JPEG", quality=85, exif=exif),
    }


def near_misses_of(image):
    """Next frames, and small edits."""
    width, height = image.size
    step, marked, moved = round(width / 100), image.copy(), image.copy()
    font = ImageFont.load_default(max(12, height // 40))
    ImageDraw.Draw(marked).text(
        (width / 3, height / 2), "No. 7", "white", font, stroke_width=1, stroke_fill="black"
    )
    # The busiest cell of a grid, since moving a piece of clear sky changes nothing.
    cells = [
        (x * width // 8, y * height // 8, (x + 1) * width // 8, (y + 1) * height // 8)
        for x in range(7)
        for y in range(8)
    ]
    box = max(cells, key=lambda cell: np.asarray(image.crop(cell).convert("L")).std())
    moved.paste(image.crop(box), (box[0] + step, box[1]))
    misses = {
        "panned": image.transform(
            image.size, Image.Transform.EXTENT, (step, 0, width, height), RESAMPLING.BICUBIC
        ),
        "part-moved": moved,
        "captioned": marked,
        "mirrored": image.transpose(Image.Transpose.FLIP_LEFT_RIGHT),
        "darker": ImageEnhance.Brightness(image).enhance(0.7),
    }
    return {f"{name}.jpg": saved(each, "JPEG", quality=90) for name, each in misses.items()}


def invoice(total):
    """Pages of one form, in 10 points at 100 DPI, that differ only in `total`."""
    page = Image.new("RGB", (827, 1169), "white")
    draw, font = ImageDraw.Draw(page), ImageFont.load_default(14)
    draw.text((80, 80), "Northern Quay Timber", "black", ImageFont.load_default(32))
    for row in range(20):
        draw.text(
            (80, 200 + 30 * row),
            f"{row + 1}   Planks of larch, sawn and dried, lot {row * 37}",
            "black",
            font,
        )
        draw.line((80, 222 + 30 * row, 740, 222 + 30 * row), "grey")
    draw.text((600, 860), f"Total {total}", "black", font)
    return page


def chart(values, colour="steelblue"):
    image = Image.new("RGB", (640, 480), "white")
    draw = ImageDraw.Draw(image)
    draw.line([(50, 30), (50, 430), (610, 430)], "black")
    draw.line([(70 + 50 * at, 430 - 4 * value) for at, value in enumerate(values)], colour, 2)
    return image


def look_alikes():
    """Pictures that are all different, by name."""
    values = [20, 35, 30, 50, 45, 70, 65, 80, 60, 90]
    pages = {f"invoice-{total}": invoice(total) for total in (1380, 1880, 1330, 1386, 1389, 7380)}
    return pages | {
        "chart": chart(values),
        "chart-with-a-point-moved": chart([*values[:4], 47, *values[5:]]),
        "chart-in-red": chart(values, "indianred"),
    }
