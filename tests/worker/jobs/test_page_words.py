"""A chat's prompt holds the visible words of its PDFs, as far as there is room."""

import random

import pytest

from intarsia.settings import load_settings
from intarsia.v1.jobs_pb2 import Job
from intarsia.v1.vision_pb2 import Layout
from intarsia_runtime.models import load_family
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_worker.jobs.page_words import room_for_words, with_words
from testbed.tiny_models import tiny_checkpoint
from tests.gateway.calls import chat, complete, http_client, image_part
from tests.support.text_pdfs import text_pdf

PICTURE = [7, 8, 8, 7]  # its piece takes the place of the eights


@pytest.fixture(scope="module")
def family():
    return load_family(load_settings(model=str(tiny_checkpoint())))


def layout_of(texts):
    layout = Layout(token_ids=[1])
    for text in texts:
        begin = len(layout.token_ids)
        layout.token_ids.extend(PICTURE)
        layout.images.add(text=text, end=begin + 4, pieces=[{"position": begin + 1, "rows": 2}])
    layout.token_ids.append(2)
    return layout


def test_pieces_keep_their_tokens_and_another_worker_adds_the_same_pages(family):
    tokenizer, chance, lengths = load_tokenizer(family), random.Random(0), set()
    for _ in range(200):
        layout = layout_of(["word " * chance.choice([0, 1, 5, 30]) for _ in range(chance.randrange(1, 6))])
        worded = with_words(layout, tokenizer, room := chance.randrange(200))
        lengths.add(added := len(worded.token_ids) - len(layout.token_ids))
        assert added <= room and with_words(layout, tokenizer, added) == worded
        for image in worded.images:
            assert worded.token_ids[image.pieces[0].position - 1 :][:4] == PICTURE
    assert len(lengths) > 10


def test_a_pdf_cannot_write_a_control_token(family):
    tokenizer = load_tokenizer(family)
    text = " ".join(tokenizer.control_tokens)
    layout = Layout(token_ids=[], images=[{"text": text}])
    ids = with_words(layout, tokenizer, 10**6).token_ids
    assert text.encode() in b"".join(map(tokenizer.token_bytes, ids))
    assert {token.id for token in tokenizer.control_tokens.values()}.isdisjoint(ids)


def test_the_answer_keeps_its_room_and_a_page_prompt_stays_as_it_is(family):
    def room(text, **sampling):
        return room_for_words(
            Job(chat={"messages": [{"parts": [{"text": text}]}]}, sampling=sampling), family, 100
        )

    assert [room("Total?"), room("Total?", max_tokens=10), room("Total?", max_tokens=9999)] == [50, 90, 50]
    assert room(family.page_prompt) == room_for_words(Job(tokens={"ids": [1]}), family, 100) == 0


def test_a_request_is_answered_from_the_words(tiny_stack, family):
    def ask(*pages, question="What is the IBAN?"):
        with http_client(tiny_stack.gateways[0]) as http:
            return complete(
                http, chat(image_part(text_pdf(*pages), detail="low"), question)
            ).usage.prompt_tokens

    short, long = ["IBAN NL50INGB0683251309"], ["IBAN NL50INGB0683251309", "BIC INGBNL2A"]
    assert ask([]) < ask(short) < ask(long) < ask(long, long)
    assert ask([], question=family.page_prompt) == ask(long, question=family.page_prompt)
    assert ask([]) == ask([" " * 200 + "beyond the page's edge"])
