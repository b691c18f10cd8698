"""What the formats share."""

import base64
import hashlib
import io
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from PIL import Image

from intarsia_pipelines.documents.blocks import Block
from intarsia_pipelines.documents.documents import Document
from intarsia_pipelines.documents.model import doctags
from intarsia_pipelines.documents.output.sheets import Outline, Sheet

_SAFE_LINK = re.compile(r"(?i)(?:https?|ftp)://|mailto:|tel:")


@dataclass(frozen=True)
class Target:
    file: IO[str]
    document: Document
    outline: Outline
    keep: Callable[[Image.Image, str], Path]  # saves a picture by name, and gives its path from the output


class Format(ABC):
    def __init__(self, target: Target) -> None:
        self._target, self._file = target, target.file

    def needs_image(self, sheet: Sheet) -> bool:
        return any(block.kind == "picture" for block in sheet.blocks)

    @abstractmethod
    def add(self, sheet: Sheet, image: Image.Image | None) -> None: ...

    def finish(self) -> None:
        return

    def _keep(self, block: Block, sheet: Sheet, picture: Image.Image) -> Path:
        corner = f"{round(block.box.left)}-{round(block.box.top)}"
        place = hashlib.sha256(block.picture.encode()).hexdigest()[:12] if block.picture else corner
        return self._target.keep(picture, f"page-{sheet.number}-at-{place}.png")


def shares_of(block: Block, sheet: Sheet) -> doctags.Box:
    return doctags.Box(*(edge / side for edge, side in zip(block.box, tuple(sheet.size) * 2, strict=True)))


def picture_of(block: Block, sheet: Sheet, image: Image.Image | None) -> Image.Image | None:
    if block.picture:
        return Image.open(io.BytesIO(base64.b64decode(block.picture)), formats=["PNG"])
    return image and image.crop(shares_of(block, sheet).grown(0).pixels(image.size))


def is_safe(link: str) -> bool:
    """A click on it runs no script, and opens no local file."""
    return bool(_SAFE_LINK.match(link))
