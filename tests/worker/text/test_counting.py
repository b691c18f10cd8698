import pytest

from intarsia.errors import PromptTooLong
from intarsia.v1.jobs_pb2 import Chat
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_worker.text.counting import SLICE_CHARACTERS
from intarsia_worker.text.renderer import PromptRenderer
from tests.runtime.models.helpers import tiny_family


def chat_of(texts):
    return Chat(messages=[{"role": "user", "parts": [{"text": text}]} for text in texts])


@pytest.mark.parametrize(("size", "count"), [(1_000_000, 1), (1000, 1000)])
def test_a_prompt_far_over_the_limit_is_mostly_not_tokenised(size, count):
    family = tiny_family("idefics3")
    tokenizer, lengths = load_tokenizer(family), []
    encode = tokenizer.encode_text
    tokenizer.encode_text = lambda text, *rest: lengths.append(len(text)) or encode(text, *rest)
    with pytest.raises(PromptTooLong, match="more than 8190 tokens, and the limit is 4095"):
        PromptRenderer(family, tokenizer, 4095).render(chat_of(["1 2 " * size] * count))
    assert sum(lengths) <= 4 * SLICE_CHARACTERS


def test_a_long_prompt_that_just_fits_keeps_its_tokens():
    family, chat = tiny_family("idefics3"), chat_of([" Describe this image" * 4000] * 2)
    tokenizer = load_tokenizer(family)
    expected = PromptRenderer(family, tokenizer).render(chat)
    assert PromptRenderer(family, tokenizer, len(expected[0])).render(chat) == expected
