"""The tokenizer of a checkpoint that has a tokenizer.json."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import tokenizers

from intarsia.errors import ConfigError
from intarsia_runtime.checkpoints.vocabulary import open_tokenizer
from intarsia_runtime.models.base import DecoderFamily, Family
from intarsia_runtime.tokenizers.base import ControlToken, Tokenizer

# Byte-level vocabularies spell printable bytes as themselves, and the rest from U+0100 on.
_PRINTABLE = (*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100))
_BYTE_OF_CHARACTER = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BYTE_TOKEN = re.compile("<0x([0-9A-F]{2})>")
_TAG = re.compile(r"<.+>|\[.+\]")
_CHAT_TAGS = "<tool_call></tool_call><tool_response></tool_response><think></think>"


class JsonTokenizer(Tokenizer):
    """Any vocabulary encodes. A decoder's must be byte-level or SentencePiece, which `token_bytes` reads."""

    def __init__(self, family: Family) -> None:
        super().__init__(family)
        folder = family.checkpoint.folder
        self.backend = backend = open_tokenizer(folder)
        self._added = backend.get_added_tokens_decoder()
        writer = family if isinstance(family, DecoderFamily) else None
        self._shown_ids = _ordinary_tag_ids(writer, self._added) if writer else set()
        image_marker = writer.image_marker if writer else ""
        for token_id, token in self._added.items():
            # Some checkpoints list their image token as an ordinary word, which users could then type.
            if not token.special and (token.content in image_marker or token_id in self._shown_ids):
                token.special = True
                backend.add_special_tokens([token])
        self._tag_ids = {
            token.content: token_id
            for token_id, token in self._added.items()
            if token.special and token.content in family.text_tags
        }
        longest_first = sorted(self._tag_ids, key=len, reverse=True)
        self._tags = re.compile(f"({'|'.join(map(re.escape, longest_first))})") if longest_first else None
        self.control_tokens = {
            token.content: ControlToken(token_id, token.lstrip, token.rstrip)
            for token_id, token in self._added.items()
            if token.special and token.content not in self._tag_ids
        }
        if family.sees_images:  # Transformers' processors add these to a chat, and its tokenizers do not
            probe = backend.encode("a")
            self.leading_ids = tuple(probe.ids[: probe.special_tokens_mask.index(0)])
        backend.encode_special_tokens = True

        steps = {step["type"]: step for step in _decoder_steps(backend)}
        self._is_byte_level = "ByteLevel" in steps
        if writer and not steps.keys() & {"ByteLevel", "ByteFallback", "Metaspace"}:
            raise ConfigError(f"the tokenizer in {folder} is neither byte-level nor SentencePiece")
        metaspace = steps.get("Metaspace", {}).get("prepend_scheme", "never")
        self.strips_first_space = "Strip" in steps or metaspace != "never"
        self._marks_start = _prepends_only_at_start(backend)

    def encode_text(self, text: str, after_control: bool = False) -> list[int]:
        first, *rest = self._tags.split(text) if self._tags else [text]  # text, tag, text, ..., text
        token_ids = self._encode_words(first, after_control)
        for tag, words in zip(rest[::2], rest[1::2], strict=True):
            token_ids += [self._tag_ids[tag], *self._encode_words(words, after_control=True)]
        return token_ids

    def _encode_words(self, text: str, after_control: bool) -> list[int]:
        if not text:
            return []
        backend = self._continuing_backend if after_control and self._marks_start else self.backend
        # The batch form releases the GIL, so a long prompt does not hold up other threads.
        return list(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def token_bytes(self, token_id: int) -> bytes:
        if added := self._added.get(token_id):
            is_hidden = added.content in self.control_tokens and token_id not in self._shown_ids
            text: str = added.content if self._is_byte_level else added.content.replace("▁", " ")
            return b"" if is_hidden else text.encode()
        token: str = (self.backend.id_to_token(token_id) if 0 <= token_id < 2**32 else "") or ""
        if self._is_byte_level:
            is_spelt_in_bytes = _BYTE_OF_CHARACTER.keys() >= set(token)  # a word added by hand may not be
            return bytes(map(_BYTE_OF_CHARACTER.__getitem__, token)) if is_spelt_in_bytes else token.encode()
        if byte := _BYTE_TOKEN.fullmatch(token):
            return bytes.fromhex(byte[1])
        return token.replace("▁", " ").encode()

    @cached_property
    def _continuing_backend(self) -> tokenizers.Tokenizer:
        description = json.loads(self.backend.to_str())
        for step in _flatten(description["pre_tokenizer"]):
            if step.get("prepend_scheme") == "first":
                step["prepend_scheme"] = "never"
        backend = tokenizers.Tokenizer.from_str(json.dumps(description))
        backend.encode_special_tokens = True
        return backend


def _ordinary_tag_ids(family: DecoderFamily, added: dict[int, tokenizers.AddedToken]) -> set[int]:
    """Tags that shape a chat, though not marked special. Answers show them; users cannot type them."""
    written = _CHAT_TAGS + family.chat_template()
    return {
        token_id
        for token_id, token in added.items()
        if not token.special
        and _TAG.fullmatch(token.content)
        and token.content in written
        and token.content not in (family.image_marker + "".join(family.text_tags))
    }


def _decoder_steps(backend: tokenizers.Tokenizer) -> Iterator[dict[str, Any]]:
    return _flatten(backend.decoder and json.loads(backend.decoder.__getstate__()))


def _prepends_only_at_start(backend: tokenizers.Tokenizer) -> bool:
    steps = _flatten(backend.pre_tokenizer and json.loads(backend.pre_tokenizer.__getstate__()))
    return any(step.get("prepend_scheme") == "first" for step in steps)


def _flatten(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if step:
        yield step
        for child in step.get("decoders") or step.get("pretokenizers") or ():
            yield from _flatten(child)
