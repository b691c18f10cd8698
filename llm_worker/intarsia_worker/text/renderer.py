"""Renders a chat to a token stream in which each image is a span. Only the template yields control tokens."""

import re
import sys

from intarsia.errors import InvalidRequest
from intarsia.spans import encode_span
from intarsia.v1.common_pb2 import ImageSource
from intarsia.v1.jobs_pb2 import Chat
from intarsia_runtime.models.base import DecoderFamily
from intarsia_runtime.tokenizers.base import Tokenizer
from intarsia_worker.text.counting import CountingEncoder
from intarsia_worker.text.template import TOKEN_BREAK, ChatTemplate

# Qwen-VL's own code reads no longer URL out of a span. Each span's source carries the real URL anyway.
MAX_SPAN_URL_BYTES = 254


class PromptRenderer:
    def __init__(self, family: DecoderFamily, tokenizer: Tokenizer, max_tokens: int = sys.maxsize) -> None:
        """Text of far more than `max_tokens` is refused before most of it is tokenised."""
        self._max_tokens = max_tokens
        self._family = family
        self._tokenizer = tokenizer
        self.template = ChatTemplate(family, tokenizer.control_tokens)
        known = {family.image_marker, TOKEN_BREAK, *tokenizer.control_tokens} - {""}
        marks = sorted(known, key=len, reverse=True)
        self._marks = re.compile(f"({'|'.join(map(re.escape, marks))})")

    def render(self, chat: Chat) -> tuple[list[int], list[ImageSource]]:
        """The token stream, and the source of each span in it."""
        messages, rendered = self.template.render(chat)
        sources = [part.image for turn in messages for part in turn.parts if part.HasField("image")]
        if marker := self._family.video_marker:
            rendered = rendered.replace(marker, self._family.image_marker.join(self._family.video_edges))
        if marker := self._family.image_marker:
            rendered = rendered.replace(marker, marker.join(self._family.image_edges))
        segments = self._marks.split(rendered)  # text, mark, text, ..., text
        num_placed = segments[1::2].count(self._family.image_marker)
        if num_placed != len(sources):
            raise InvalidRequest(
                f"the model's chat template placed {num_placed} of the {len(sources)} images; "
                "put images in user messages",
                "messages",
            )

        return self._encode(segments, sources), sources

    def encode_raw(self, text: str) -> list[int]:
        """For text whose author has taken the template's place, and so writes the control tokens too."""
        segments = self._marks.split(text)
        if (marker := self._family.image_marker) in segments[1::2]:
            raise InvalidRequest(f"the prompt holds {marker}, but only a chat can have images", "prompt")
        return self._encode(segments, [])

    def _encode(self, segments: list[str], sources: list[ImageSource]) -> list[int]:
        controls, numbered_sources = self._tokenizer.control_tokens, enumerate(sources, 1)
        marks = ["", *segments[1::2], ""]
        encoder = CountingEncoder(self._tokenizer, self._max_tokens)
        token_ids: list[int] = []
        for index, text in enumerate(segments[::2]):
            before, after = marks[index], marks[index + 1]
            if before in controls and controls[before].strips_right:
                text = text.lstrip()
            if after in controls and controls[after].strips_left:
                text = text.rstrip()
            if text:
                token_ids += encoder.encode_text(self.template.reveal(text), after_control=index > 0)
            if after and after == self._family.image_marker:
                token_ids += self._span(*next(numbered_sources))
            elif after in controls:
                token_ids.append(controls[after].id)

        leading = list(self._tokenizer.leading_ids)
        return token_ids if token_ids[: len(leading)] == leading else leading + token_ids

    def _span(self, number: int, source: ImageSource) -> list[int]:
        fits = 0 < len(source.url.encode()) <= MAX_SPAN_URL_BYTES
        label = source.url if fits else f"image:{number}"
        return encode_span(label, self._family.span_start_id, self._family.span_slots)
