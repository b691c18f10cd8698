"""What the page cannot find out or draw by itself. These routes are internal, and need the key."""

import asyncio
import io
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Literal

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from intarsia.errors import ImageError, InvalidRequest, QueueFull
from intarsia.jobs.request_validation import Schema
from intarsia.settings import Settings
from intarsia.v1.fleet_pb2 import TASK_GENERATE
from intarsia.wire.openai.errors import error_body
from intarsia_gateway.context import Gateway
from intarsia_gateway.http.json_output import json_response
from intarsia_gateway.http.route_table import RouteTable

MAX_MARKDOWN_CHARACTERS = 2**16
MAX_DOCTAGS_CHARACTERS = 2**18
MAX_PAGE_SIDE = 4096
MAX_IN_LINE = 64


class _Line:
    """Work that is done one piece at a time."""

    def __init__(self) -> None:
        self._lock, self._length = asyncio.Lock(), 0

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        if self._length >= MAX_IN_LINE:
            raise QueueFull(f"the gateway is already making {MAX_IN_LINE} previews; try again")
        self._length += 1
        try:
            async with self._lock:
                yield
        finally:
            self._length -= 1


# A page may take --pdf-memory-mb, and an answer takes one of the threads that parse large requests.
_drawing, _rendering = _Line(), _Line()


class _Answer(Schema):
    form: Literal["markdown", "doctags"] = "markdown"
    text: str = Field(max_length=MAX_DOCTAGS_CHARACTERS)


async def describe_stack(gateway: Gateway, request: Request) -> Response:
    """The chat models of /v1/models without their aliases, and the limits to check before an upload."""
    await gateway.catalog.refresh()
    offers, settings = gateway.catalog.offers, gateway.settings
    models = [
        {"id": name, "sees_images": offer.sees_images, "is_loaded": offer.is_loaded}
        | {"family": offer.facts.family, "thinks": offer.facts.thinks, "page_prompt": offer.facts.page_prompt}
        for name, offer in offers.models.items()
        if offer.facts.task == TASK_GENERATE
    ]
    limits = settings.model_dump(include={"max_image_mb", "max_video_mb", "max_request_mb", "max_body_mb"})
    return json_response(
        {"models": models, "default_model": offers.fallback_for(TASK_GENERATE), "limits": limits}
    )


async def render_answer(gateway: Gateway, request: Request) -> Response:
    with gateway.bodies.body(request) as body:
        answer = await body.parse(_Answer)
    async with _rendering.turn():
        return json_response({"html": await asyncio.to_thread(_as_html, answer)})


def _as_html(answer: _Answer) -> str:
    # Their libraries would add to the start.
    if answer.form == "doctags":
        from intarsia_gateway.playground.doctags_html import as_html
    elif len(answer.text) > MAX_MARKDOWN_CHARACTERS:
        raise InvalidRequest(f"Markdown may have up to {MAX_MARKDOWN_CHARACTERS} characters", "text")
    else:
        from intarsia_gateway.playground.markdown import as_html
    return as_html(answer.text)


async def draw_pdf_page(gateway: Gateway, request: Request) -> Response:
    """The body is a PDF, and the reply a JPEG with the number of pages in `x-pages`."""
    settings, page = gateway.settings, request.path_params["id"]
    if not page.isdecimal() or len(page) > 9:
        raise InvalidRequest("a page is a number, counted from 1")
    with gateway.bodies.body(request) as body:
        chunks = [chunk async for chunk in body.chunks(int(settings.max_image_mb * 2**20), "--max-image-mb")]
        async with _drawing.turn():
            picture, count = await asyncio.to_thread(_draw, b"".join(chunks), int(page), settings)
    return Response(picture, 200, {"x-pages": str(count)}, "image/jpeg")


def _draw(data: bytes, page: int, settings: Settings) -> tuple[bytes, int]:
    from intarsia_media.pdf import PdfProcess  # Pillow and NumPy would add to the start

    with closing(PdfProcess(settings)) as pdf:
        if not 1 <= page <= (count := pdf.open(data)):
            raise ImageError(f"the PDF has no page {page}; its last is {count}")
        width, height = pdf.page_size(page, settings.pdf_dpi)
        scale, file = min(1, MAX_PAGE_SIDE / max(width, height)), io.BytesIO()
        size = max(1, round(width * scale)), max(1, round(height * scale))
        pdf.draw(page, size).save(file, "JPEG", quality=85)
    return file.getvalue(), count


TABLE = RouteTable(
    [
        ("GET", "/playground/api/stack", describe_stack),
        ("POST", "/playground/api/html", render_answer),
        ("POST", "/playground/api/pages/{id}", draw_pdf_page),
    ],
    error_body,
)
