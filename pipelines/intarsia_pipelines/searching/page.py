"""One HTML file that shows what was found. It has no script, and fetches nothing."""

import asyncio
import base64
import io
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from html import escape
from pathlib import Path
from urllib.parse import quote

from intarsia.errors import ConfigError, ImageError
from intarsia.settings import Settings
from intarsia_media.decoder import Picture
from intarsia_pipelines.results import Match
from intarsia_pipelines.searching.pictures import Pictures

MAX_PICTURES = 2000
SIDE = 480
_AT_ONCE = 8
_START = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="generator" content="intarsia search">
"""
_HEAD = """<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>{style}</style>
<header><h1>{title}</h1><p>{summary}</p></header>
"""


@dataclass(frozen=True)
class _Card:
    path: Path
    page: int = 0
    badge: str = ""


def check_target(path: Path) -> None:
    """Raises unless `path` is free, or holds a page that a search wrote."""
    if not path.parent.is_dir():
        raise ConfigError(f"--html: there is no folder {path.parent}")
    if path.exists():
        if not path.is_file():
            raise ConfigError(f"--html: {path} is not a file")
        with path.open("rb") as file:
            if file.read(len(_START)) not in (b"", _START.encode()):
                raise ConfigError(f"--html: {path} exists, and no search wrote it; name another file")


class Page:
    def __init__(self, path: Path, folder: Path, settings: Settings) -> None:
        self._path, self._folder, self._pictures = path, folder, Pictures(settings)

    async def show_matches(self, title: str, matches: Sequence[Match], model: str) -> None:
        cards = [_Card(match.path, match.page, f"{match.score:.3f}") for match in matches]
        await self._write(title, f"The best {len(cards):,} in {self._folder} · {model}", [cards])

    async def show_groups(self, groups: Sequence[Sequence[Path]]) -> None:
        summary = f"Pictures with copies in {self._folder}: {len(groups):,}. The largest of each comes first"
        await self._write("Duplicates", summary, [[_Card(path) for path in group] for group in groups])

    async def _write(self, title: str, summary: str, sections: list[list[_Card]]) -> None:
        if sum(map(len, sections)) > MAX_PICTURES:
            summary += f" · only the first {MAX_PICTURES:,} files are here"
        style = Path(__file__).with_suffix(".css").read_text("utf-8")
        parts, room = (
            [_START, _HEAD.format(title=escape(title), summary=escape(summary), style=style)],
            MAX_PICTURES,
        )
        for section in sections:
            if cards := section[:room]:
                room -= len(cards)
                parts.append("<section>\n")
                for at in range(0, len(cards), _AT_ONCE):
                    parts += await asyncio.gather(*map(self._card, cards[at : at + _AT_ONCE]))
                parts.append("</section>\n")
        self._path.write_text("".join([*parts, "</html>\n"]), "utf-8", errors="replace")

    async def _card(self, card: _Card) -> str:
        image, facts = "", [f"page {card.page}"] if card.page else []
        with suppress(ImageError, OSError):
            encoded, size = await self._pictures.use(card.path, _thumbnail, SIDE, card.page)
            image = f'<img alt="" loading="lazy" src="data:image/webp;base64,{encoded}">'
            facts = facts or [size, f"{math.ceil(card.path.stat().st_size / 1000):,} kB"]
        # Relative, so that it holds when the page and the files move together.
        link = quote(os.fsencode(os.path.relpath(card.path.resolve(), self._path.resolve().parent)))
        name = escape(str(card.path.relative_to(self._folder)))
        return (
            f'<a href="./{link}{f"#page={card.page}" if card.page else ""}"><div>{image}</div><h2>{name}</h2>'
            f"<p><span>{' · '.join(facts)}</span><b>{card.badge}</b></p></a>\n"
        )


def _thumbnail(picture: Picture) -> tuple[str, str]:
    picture.image.thumbnail((SIDE, SIDE))
    picture.image.save(file := io.BytesIO(), "WEBP", quality=75, method=2)
    return base64.b64encode(file.getvalue()).decode(), f"{picture.width}×{picture.height}"
