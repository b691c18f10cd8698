"""One real page, through the doors that documents come in by. It is a strip, so that it has few tiles."""

from contextlib import closing

import pytest

from intarsia_cli.summaries import run_convert
from intarsia_media.pdf import PdfProcess
from intarsia_pipelines.documents.options import DEFAULT_MODEL, Options
from testbed.stack import Stack
from tests.gateway.calls import chat, complete, file_of, http_client, image_part
from tests.support.text_pdfs import text_pdf

pytestmark = pytest.mark.slow

LINES = [
    "The harbour handled 1,136 ships in March, which is more than in any month",
    "since the northern quay was opened. Most of them carried timber or grain.",
]
PDF = text_pdf(LINES, height=120)
# As Docling sends them.
FIELDS = {"max_tokens": 8192, "stop": ["</doctag>", "<|end_of_text|>"]}
PROMPT = "Convert this page to docling."


@pytest.fixture(scope="module")
def stack():
    with Stack(DEFAULT_MODEL, gateways=1) as stack:
        yield stack


def test_doclings_requests_get_tags_and_the_text_layer_changes_no_token(stack):
    with closing(PdfProcess(stack.settings)) as pdf:
        pdf.open(PDF)
        png = file_of(pdf.draw(1, pdf.page_size(1, 144)).convert("RGBA"))
    with http_client(stack.gateways[0]) as http:
        reference = complete(http, chat(image_part(png, detail="high"), PROMPT, **FIELDS))
        text = reference.choices[0].message.content
        assert text.startswith("<doctag><") and "</text>" in text and "1,136" in text
        for fields in ({}, {"skip_special_tokens": True}, {"skip_special_tokens": False}):
            reply = complete(http, chat(image_part(png), PROMPT, **FIELDS, **fields))
            assert reply.choices == reference.choices
            assert reply.usage.prompt_tokens == reference.usage.prompt_tokens
        drafted = complete(http, chat(image_part(PDF), PROMPT, **FIELDS, include_stop_str_in_output=True))
    assert drafted.choices[0].message.content == text + "</doctag>"
    assert drafted.usage.completion_tokens_details.accepted_prediction_tokens > 15


def test_convert_gives_the_pages_text(stack, tmp_path):
    (tmp_path / "note.pdf").write_bytes(PDF)
    options = Options((str(tmp_path / "note.pdf"),), tmp_path, read="model")
    assert run_convert(options, stack.settings) == 0
    assert (tmp_path / "note.md").read_text().split() == " ".join(LINES).split()
