"""The routes that only the page calls."""

import asyncio
import io
import subprocess
import sys

import pytest
from PIL import Image

from intarsia.errors import QueueFull
from intarsia_gateway.playground.routes import MAX_IN_LINE, MAX_MARKDOWN_CHARACTERS, TABLE, _Line
from tests.gateway.calls import error_of, http_client
from tests.support.text_pdfs import text_pdf


@pytest.fixture
def http(scripted_stack):
    with http_client(scripted_stack.gateways[0]) as client:
        yield client


def test_a_page_is_drawn_at_the_resolution_that_the_model_gets_within_a_limit(http):
    for height, size in [(250, (1000, 500)), (8192, (250, 4096))]:
        reply = http.post("/playground/api/pages/2", content=text_pdf([], ["Two"], height=height))
        assert (reply.headers["x-pages"], Image.open(io.BytesIO(reply.content)).size) == ("2", size)


def test_bad_input_gets_its_cause(http):
    assert "damaged" in error_of(http.post("/playground/api/pages/1", content=b"%PDF-"), 400)["message"]
    assert "number" in error_of(http.post("/playground/api/pages/-1", content=b"%PDF-"), 400)["message"]
    too_long = {"text": "a" * (MAX_MARKDOWN_CHARACTERS + 1)}
    assert error_of(http.post("/playground/api/html", json=too_long), 400)["param"] == "text"


def test_showing_doctags_loads_no_heavy_library():
    code = "import sys, intarsia_gateway.playground.doctags_html; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"docling_core", "torch", "openvino", "intarsia_runtime"} & set(loaded.split())


def test_the_routes_source_is_not_served(http):
    error_of(http.get("/playground/routes.py"), 404)


def test_every_route_needs_the_key_and_a_pdf_keeps_to_the_limits(lone_gateway):
    stack = lone_gateway(api_key="secret", max_image_mb=0.01, pdf_timeout=0.000001)
    with http_client(stack.gateways[0]) as http:
        for route in TABLE.routes:
            error_of(http.request(min(route.methods), route.path.replace("{id}", "1")), 401)
        http.headers["authorization"] = "Bearer secret"
        for pdf, status, flag in [
            (bytes(20_000), 413, "--max-image-mb"),
            (text_pdf([]), 400, "--pdf-timeout"),
        ]:
            assert flag in error_of(http.post("/playground/api/pages/1", content=pdf), status)["message"]


async def test_previews_wait_in_a_line_of_limited_length():
    line, go, served = _Line(), asyncio.Event(), []

    async def preview(number):
        async with line.turn():
            served.append(number)
            await go.wait()

    tasks = [asyncio.create_task(preview(number)) for number in range(MAX_IN_LINE + 1)]
    with pytest.raises(QueueFull):
        await tasks.pop()
    assert served == [0]
    go.set()
    await asyncio.gather(*tasks)
    await preview(MAX_IN_LINE)
    assert served == list(range(MAX_IN_LINE + 1))
