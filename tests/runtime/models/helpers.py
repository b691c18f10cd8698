"""Shared by the family tests."""

import io
from functools import cache

import numpy as np
import pytest
from PIL import Image

from intarsia.settings.model import ModelSettings
from intarsia.spans import find_spans
from intarsia.v1.common_pb2 import DETAIL_HIGH, ImageSource
from intarsia.v1.jobs_pb2 import Chat, Message, Part
from intarsia_runtime.models import load_family
from intarsia_runtime.models.base import Resize
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_worker.text.renderer import PromptRenderer
from testbed.tiny_models import tiny_checkpoint
from tests.support.oracle import parts_of


def open_model(model):
    return load_family(ModelSettings(model=str(model)))


@cache
def tiny_family(name):
    return open_model(tiny_checkpoint(name))


def picture(width, height, seed=0):
    """Coloured blobs with fine noise, so that both layout and resampling show in the result."""
    generator = np.random.default_rng(seed)
    blobs = Image.fromarray(generator.integers(0, 224, (4, 5, 3), np.uint8)).resize((width, height))
    return Image.fromarray(np.asarray(blobs) + generator.integers(0, 32, (height, width, 3), np.uint8))


def turn(*items, role="user"):
    parts = [
        {"type": "text", "text": item} if isinstance(item, str) else {"type": "image", "image": item}
        for item in items
    ]
    return {"role": role, "content": parts}


def as_chat(messages, url="https://example.com/a.png"):
    def convert(part):
        return Part(text=part["text"]) if part["type"] == "text" else Part(image=ImageSource(url=url))

    return Chat(messages=[Message(role=m["role"], parts=map(convert, parts_of(m))) for m in messages])


def render(family, messages, **options):
    return PromptRenderer(family, load_tokenizer(family)).render(as_chat(messages, **options))


def expanded_ids(family, messages):
    """The prompt with each span replaced by its plan's tokens."""
    token_ids, _ = render(family, messages)
    images = [part["image"] for message in messages for part in parts_of(message) if "image" in part]
    spans = find_spans(token_ids, family.span_start_id)
    for span, image in reversed(list(zip(spans, images, strict=True))):
        token_ids[span.begin : span.end] = family.plan_image(*image.size, DETAIL_HIGH, 0).token_ids
    return token_ids


def piece_pixels(image, piece):
    for step in piece.steps:
        if isinstance(step, Resize):
            image = image.resize((step.width, step.height), step.resample)
        else:
            image = image.crop((step.left, step.top, step.right, step.bottom))
    return np.array(image)


def embed(family, tower, image, detail=DETAIL_HIGH):
    """[rows, width] of all the image's pieces. `tower` takes and gives NumPy arrays."""
    pieces = family.plan_image(*image.size, detail, 0).pieces
    outputs = [tower(family.tower_inputs(piece_pixels(image, piece)))[0] for piece in pieces]
    assert [len(output) for output in outputs] == [piece.rows for piece in pieces]
    return np.concatenate(outputs)


def torch_tower(family, **options):
    import torch

    from intarsia_runtime.models.tower import build_tower

    tower = build_tower(family, **options)
    return lambda inputs: tower(*map(torch.from_numpy, inputs.values())).float().numpy()


def png(image):
    buffer = io.BytesIO()
    image.save(buffer, "PNG")
    return buffer.getvalue()


def submit(client, messages, max_tokens, detail="high"):
    def convert(part):
        return {"type": "image", "image": png(part["image"])} if "image" in part else part

    messages = [{"role": m["role"], "content": [convert(part) for part in parts_of(m)]} for m in messages]
    return client.submit(messages, detail=detail, max_tokens=max_tokens, logprobs=0)


def answer_of(result):
    """Token ids and their log probabilities, as the oracle gives them."""
    (choice,) = result.choices
    return choice.token_ids, [entry.chosen.logprob for entry in choice.logprobs]


def agree(answer, expected):
    return answer[0] == expected[0] and answer[1] == pytest.approx(expected[1], abs=1e-3)


def assert_agree(answer, expected):
    assert agree(answer, expected), f"\n{answer}\nis not\n{expected}"
