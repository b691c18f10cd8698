"""Tokenises one prompt's text, and gives up on one that is far too long for the model."""

from intarsia.errors import PromptTooLong
from intarsia_runtime.tokenizers.base import Tokenizer

# A tokenizer takes about 300 bytes of memory for each character that it is given at once.
SLICE_CHARACTERS = 16384


class CountingEncoder:
    """It stops at twice `limit`. That leaves room for the tokens that slicing adds, and a prompt that is
    only somewhat too long gets its exact length in a later error."""

    def __init__(self, tokenizer: Tokenizer, limit: int) -> None:
        self._tokenizer = tokenizer
        self._limit = limit
        self._room = max(2 * limit, SLICE_CHARACTERS)

    def encode_text(self, text: str, after_control: bool = False) -> list[int]:
        if len(text) > max(self._room, SLICE_CHARACTERS):
            count = 0
            for begin in range(0, len(text), SLICE_CHARACTERS):
                count += len(self._tokenizer.encode_text(text[begin : begin + SLICE_CHARACTERS]))
                self._check(count)
        token_ids = self._tokenizer.encode_text(text, after_control)
        self._check(len(token_ids))
        self._room -= len(token_ids)
        return token_ids

    def _check(self, count: int) -> None:
        if count > self._room:
            raise PromptTooLong(
                f"the prompt has more than {2 * self._limit} tokens, and the limit is {self._limit} "
                f"(a context of {self._limit + 1}, less one for the answer)",
                "messages",
            )
