"""What a last-token embedder reads, as a token stream: its prompt, then an image, a text or both."""

from itertools import takewhile

from intarsia.errors import InvalidRequest
from intarsia.v1.common_pb2 import ImageSource
from intarsia.v1.jobs_pb2 import Chat, EmbeddedInput, Message, Part
from intarsia_runtime.models.base import DecoderFamily
from intarsia_runtime.tokenizers.base import Tokenizer
from intarsia_runtime.tokenizers.for_embedders import MOST_CHARACTERS_PER_TOKEN, Frame, too_long
from intarsia_worker.text.counting import SLICE_CHARACTERS
from intarsia_worker.text.renderer import PromptRenderer


class InputRenderer:
    def __init__(self, family: DecoderFamily, tokenizer: Tokenizer, max_tokens: int) -> None:
        from intarsia_runtime.models.last_token import (
            LastTokenFamily,  # a chat model's start needs none of it
        )

        assert isinstance(family, LastTokenFamily)
        self.family, self.max_tokens = family, min(max_tokens, family.rules.max_tokens)
        self._tokenizer, self._renderer = tokenizer, PromptRenderer(family, tokenizer)
        self._before, self._after = Frame(tokenizer.backend.encode("a")).edges
        one, other = (self._render(EmbeddedInput(), text)[0][::-1] for text in "01")
        # These follow the text, and stay when it is cut.
        self._num_closing = len([*takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False))])

    def render(self, given: EmbeddedInput) -> tuple[list[int], list[ImageSource], bool]:
        """The stream, the source of its span, and whether the text was cut. An image gets half the room."""
        limit = self.max_tokens // 2 if given.HasField("image") else self.max_tokens
        text = self._enough_of(given.text, limit)
        token_ids, sources = self._render(given, text)
        is_whole, excess = len(text) == len(given.text), len(token_ids) - limit
        if not token_ids:
            raise InvalidRequest("the input is empty", "input")
        if is_whole and (excess <= 0 or not text):
            return token_ids, sources, False
        if not given.truncate or len(self._render(given, "")[0]) > limit:
            size = f"{len(token_ids)} tokens" if is_whole else f"over {len(text):,} characters"
            raise too_long("the text", size, limit, "input")
        end = len(token_ids) - self._num_closing
        return token_ids[: end - max(excess, 0)] + token_ids[end:], sources, True

    def _enough_of(self, text: str, limit: int) -> str:
        """All of it, or a beginning that is already too long. Tokenising more could take gigabytes."""
        text, count = text[: limit * MOST_CHARACTERS_PER_TOKEN], 0
        for end in range(SLICE_CHARACTERS, len(text), SLICE_CHARACTERS):
            count += len(self._tokenizer.encode_text(text[end - SLICE_CHARACTERS : end]))
            if count > 2 * limit:
                return text[:end]
        return text

    def _render(self, given: EmbeddedInput, text: str) -> tuple[list[int], list[ImageSource]]:
        rules = self.family.rules
        prompt = rules.prompts.get(given.purpose, "")
        prompt, text = (prompt.lower(), text.lower()) if rules.lowers else (prompt, text)
        parts = [Part(image=given.image)] if given.HasField("image") else []
        messages = [Message(role="system", parts=[Part(text=prompt)])] if prompt else []
        messages.append(Message(role="user", parts=[*parts, Part(text=text)]))
        token_ids, sources = self._renderer.render(Chat(messages=messages))
        before = [] if self._tokenizer.leading_ids else self._before  # the renderer puts those first
        return [*before, *token_ids, *self._after], sources
