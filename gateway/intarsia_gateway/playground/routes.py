"""What the page cannot find out or draw by itself. These routes are internal, and need the key."""

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from intarsia.errors import ImageError, InvalidRequest, QueueFull
from intarsia.jobs.request_validation import Schema
from intarsia.wire.openai.errors import error_body
from intarsia_gateway.context import Gateway
from intarsia_gateway.http.json_output import json_response
from intarsia_gateway.http.route_table import RouteTable

MAX_MARKDOWN_CHARACTERS = 2**16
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


# A page may take --pdf-memory-mb, and Markdown takes one of the threads that parse large requests.
_drawing, _rendering = _Line(), _Line()


class _Markdown(Schema):
    text: str = Field(max_length=MAX_MARKDOWN_CHARACTERS)


async def describe_stack(gateway: Gateway, request: Request) -> Response:
    """The models of /v1/models without their aliases, and the limits to check before an upload."""
    await gateway.catalog.refresh()
    offers, settings = gateway.catalog.offers, gateway.settings
    models = [
        {"id": name, "sees_images": offer.sees_images, "is_loaded": offer.is_loaded}
        | {fact: offer.facts.get(fact) for fact in ("family", "thinks", "page_prompt")}
        for name, offer in offers.models.items()
    ]
    limits = settings.model_dump(include={"max_image_mb", "max_video_mb", "max_request_mb", "max_body_mb"})
    return json_response({"models": models, "default_model": offers.fallback, "limits": limits})


async def render_markdown(gateway: Gateway, request: Request) -> Response:
    from intarsia_gateway.playground.markdown import as_html  # its library would add to the start

    with gateway.bodies.body(request) as body:
        text = (await body.parse(_Markdown)).text
    async with _rendering.turn():
        return json_response({"html": await asyncio.to_thread(as_html, text)})


async def draw_pdf_page(gateway: Gateway, request: Request) -> Response:
    """The body is a PDF, and the reply a JPEG with the number of pages in `x-pages`."""
    settings, page = gateway.settings, request.path_params["id"]
    if not page.isdecimal() or len(page) > 9:
        raise InvalidRequest("a page is a number, counted from 1")
    arguments = map(str, (page, settings.pdf_dpi, settings.pdf_memory_mb, settings.pdf_timeout))
    command = sys.executable, "-P", "-m", "intarsia_gateway.playground.pdf_page", *arguments
    with gateway.bodies.body(request) as body:
        chunks = [chunk async for chunk in body.chunks(int(settings.max_image_mb * 2**20), "--max-image-mb")]
        async with _drawing.turn():
            pipe = asyncio.subprocess.PIPE
            process = await asyncio.create_subprocess_exec(*command, stdin=pipe, stdout=pipe, stderr=pipe)
            output, _ = await process.communicate(b"".join(chunks))
    line, _, picture = output.partition(b"\n")
    if process.returncode:
        raise ImageError("the page cannot be drawn within --pdf-timeout and --pdf-memory-mb")
    if not picture:
        raise ImageError(line.decode())
    return Response(picture, 200, {"x-pages": line.decode()}, "image/jpeg")


TABLE = RouteTable(
    [
        ("GET", "/playground/api/stack", describe_stack),
        ("POST", "/playground/api/markdown", render_markdown),
        ("POST", "/playground/api/pages/{id}", draw_pdf_page),
    ],
    error_body,
)
