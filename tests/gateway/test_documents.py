"""`POST /v1/documents` and `PUT /process`, on a gateway that has no model."""

import io
import socket
import tempfile
from pathlib import Path

import docx
import psutil
import pytest

from testbed.redis_server import wait_until
from testbed.stack import Stack
from tests.gateway.calls import http_client
from tests.support.text_pdfs import text_pdf

PDF = text_pdf(["The lorry brought 4821 bricks."], ["Cranes were mended in May."])


@pytest.fixture(scope="module")
def gateway():
    with Stack("absent", workers=0, encoders=0, gateways=1, api_key="key", max_image_mb=1) as stack:
        yield stack.gateways[0]


@pytest.fixture
def keyed(gateway):
    with http_client(gateway, headers={"authorization": "Bearer key"}) as client:
        yield client


def uploads():
    return set(Path(tempfile.gettempdir()).glob("intarsia-document-*"))


def test_a_pdf_becomes_markdown(keyed):
    reply = keyed.post("/v1/documents", files={"file": ("../a b.pdf", PDF)})
    assert reply.json() == {
        "object": "document",
        "filename": "../a b.pdf",
        "markdown": "<!-- page 1 -->\n\nThe lorry brought 4821 bricks.\n\n"
        "<!-- page 2 -->\n\nCranes were mended in May.\n",
        "pages": 2,
        "faults": {},
        "doubts": {},
        "unchecked": [],
    }
    reply = keyed.post("/v1/documents", files={"file": ("a", PDF)}, data={"pages": "2", "ocr": "1"})
    assert reply.json()["markdown"] == "Cranes were mended in May.\n"
    assert reply.headers["x-ignored-fields"] == "ocr"


def test_open_webui_may_send_any_upload(keyed):
    def load(data, name):
        reply = keyed.put("/process", content=data, headers={"x-filename": name}).json()
        assert all(isinstance(value, int) for value in reply["metadata"].values())
        return reply["page_content"]

    letter = docx.Document()
    letter.add_heading("Harbour", 0)
    letter.save(file := io.BytesIO())
    assert "4821 bricks" in load(PDF, "named%20wrongly.txt")
    assert load(file.getvalue(), "") == load(b"<h1>Harbour</h1>", "a.HTML") == "# Harbour\n"
    assert load("# Über *uns*".encode("utf-16"), "notes.md") == "# Über *uns*"


@pytest.mark.parametrize(
    ("data", "fields", "status", "cause"),
    [
        (b"", {}, 400, "empty"),
        (PDF[:100], {}, 400, "damaged"),
        (bytes(range(32)) * 9, {}, 400, "is not a PDF"),
        (PDF, {"pages": "9"}, 400, "its last is page 2"),
        (PDF, {"pages": "x"}, 400, "not ranges"),
        (PDF, {"read": "fast"}, 400, "read"),
        (text_pdf(*[[]] * 1001), {}, 400, "the limit is 1,000"),
        (bytes(2**21), {}, 413, "--max-image-mb"),
        (PDF, {"read": "model"}, 503, "no model that reads pages"),
    ],
    ids=range(9),
)
def test_a_refusal_names_its_cause(keyed, data, fields, status, cause):
    reply = keyed.post("/v1/documents", files={"file": ("a", data)}, data=fields)
    assert reply.status_code == status and cause in reply.json()["error"]["message"]


def test_both_routes_need_the_key(gateway):
    with http_client(gateway) as client:
        assert client.put("/process", content=PDF).status_code == 401
        assert client.post("/v1/documents", files={"file": ("a.pdf", PDF)}).status_code == 401


def test_a_caller_that_leaves_ends_its_conversion_and_leaves_no_file(gateway, keyed):
    data, before = text_pdf(*[["Many words stand on this line"] * 20] * 400), uploads()
    head = "PUT /process HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer key"
    with socket.create_connection((keyed.base_url.host, keyed.base_url.port)) as connection:
        connection.sendall(f"{head}\r\ncontent-length: {len(data)}\r\n\r\n".encode() + data)
        wait_until(lambda: any((folder / "out").exists() for folder in uploads() - before))
        [converter] = psutil.Process(gateway.pid).children()
    wait_until(lambda: not converter.is_running())
    assert uploads() <= before
    assert "4821" in keyed.put("/process", content=PDF).json()["page_content"]
