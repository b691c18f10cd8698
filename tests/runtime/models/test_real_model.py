"""SmolVLM-256M-Instruct through real processes, against Transformers."""

import json
import re
from pathlib import Path

import pytest
from PIL import Image

from testbed.stack import Stack
from testbed.vision import file_of
from tests.support import oracle

pytestmark = pytest.mark.slow

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SAMPLE = Path(__file__).parents[3] / "docs" / "images" / "sample.png"
MAX_TOKENS = 12


def chats(as_input):
    # Strips of four tiles and an overview, which keeps the tower's share of the suite small.
    sample = Image.open(SAMPLE).convert("RGB")
    wide, tall = (
        {"type": "image", "image": as_input(image)}
        for image in (sample.resize((640, 150)), sample.rotate(90).resize((140, 600)))
    )
    first = [{"role": "user", "content": [wide, {"type": "text", "text": "What is in this picture?"}]}]
    return {
        "one image": first,
        "two images": [{"role": "user", "content": [tall, wide, {"type": "text", "text": "Compare them."}]}],
        "a second turn": [
            *first,
            {"role": "assistant", "content": "A house."},
            {"role": "user", "content": "What colour is the sky?"},
        ],
        "text alone": [{"role": "user", "content": "What is the capital of France?"}],
    }


@pytest.fixture(scope="module")
def expected():
    return {name: oracle.generate(MODEL, chat, MAX_TOKENS) for name, chat in chats(lambda x: x).items()}


@pytest.mark.parametrize(("backend", "encoder"), [("openvino", "torch"), ("torch", "openvino")])
def test_fp32_greedy_tokens_equal_those_of_transformers(expected, backend, encoder):
    with Stack(MODEL, backend=backend, encoder=encoder, precision="fp32") as stack, stack.client() as client:
        for name, chat in chats(file_of).items():
            result = client.wait(client.submit(chat, detail="high", max_tokens=MAX_TOKENS, logprobs=0))
            token_ids, logprobs = expected[name]
            assert result.choices[0].token_ids == token_ids, name
            assert [entry.chosen.logprob for entry in result.choices[0].logprobs] == pytest.approx(
                logprobs, abs=5e-3
            )
            assert result.timeline.backend == backend
        assert stack.metric("intarsia_tiles_encoded_total") == 10


@pytest.mark.parametrize("choice", ["auto", "openvino"])
def test_int8_answers_the_sample_questions(shared_images, choice):
    photos = shared_images / "photos"
    rows = [json.loads(line) for line in (photos / "questions.jsonl").read_text().splitlines()]
    with Stack(MODEL, backend=choice, encoder=choice) as stack, stack.client() as client:
        jobs = [
            client.submit(r["question"], [photos / r["image"]], detail="low", max_tokens=40) for r in rows
        ]
        answers = [client.wait(job).text.lower() for job in jobs]
    right = [
        any(re.search(rf"\b{re.escape(word.lower())}\b", answer) for word in row["accept"])
        for row, answer in zip(rows, answers, strict=True)
    ]
    print(f"{sum(right)} of {len(rows)} right")
    assert sum(right) >= 18, answers
