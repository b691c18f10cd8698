"""`prediction`, and a PDF's text layer, make an answer come sooner and never change it."""

from contextlib import closing

import pytest

from intarsia.errors import InvalidRequest
from intarsia.jobs.request_validation import validate
from intarsia.settings import load_settings
from intarsia.wire.openai.chat_request import ChatRequest
from intarsia.wire.openai.submissions import build_submission
from intarsia_media.pdf import PdfProcess
from tests.gateway.calls import chat, complete, file_of, image_part, stream
from tests.support.text_pdfs import text_pdf


def submission_of(**fields):
    return build_submission(validate(ChatRequest, chat(**fields)), load_settings(), "model")


@pytest.mark.parametrize("content", ["a b", [{"type": "text", "text": "a "}, {"type": "text", "text": "b"}]])
def test_any_worker_may_take_a_job_with_a_prediction(content):
    submission = submission_of(prediction={"type": "content", "content": content})
    assert submission.job.sampling.prediction == "a b"


@pytest.mark.parametrize("prediction", [{"type": "audio"}, {"content": 7}, {"content": "x" * (2**22 + 1)}])
def test_a_bad_prediction_is_refused_by_name(prediction):
    with pytest.raises(InvalidRequest, match="prediction"):
        submission_of(prediction=prediction)


def test_a_prediction_is_counted_in_usage_whole_and_streamed(http):
    body = chat("Copy it.", temperature=0, max_tokens=40)
    plain = complete(http, body)
    text = plain.choices[0].message.content
    body |= {"prediction": {"type": "content", "content": text}}
    drafted = complete(http, body)
    assert drafted.choices == plain.choices and plain.usage.completion_tokens_details is None
    details = drafted.usage.completion_tokens_details
    assert details.accepted_prediction_tokens > 0
    last = stream(http, body | {"stream_options": {"include_usage": True}})[-1]
    # How much is drafted follows the costs that the worker has measured so far.
    assert 0 < last.usage.completion_tokens_details.accepted_prediction_tokens < last.usage.completion_tokens


def test_a_pdfs_text_layer_is_drafted_from_even_when_its_pages_are_cached(http):
    def ask(image):
        return complete(http, chat(image, "Convert this page to Markdown.", temperature=0, max_tokens=20))

    data = text_pdf(["Nothing like the answer, " * 3])
    with closing(PdfProcess(load_settings())) as pdf:
        pdf.open(data)
        drawn = ask(image_part(file_of(pdf.draw(1, pdf.page_size(1, 144))), detail="high"))
    for _ in range(2):
        reply = ask(image_part(data, detail="high"))
        assert reply.choices == drawn.choices
        assert reply.usage.completion_tokens_details.rejected_prediction_tokens > 0
