"""Texts as an embedder or a reranker reads them. No text that passes here becomes a control token."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path

import numpy as np
from tokenizers import Encoding

from intarsia.errors import ConfigError, InvalidRequest, PromptTooLong
from intarsia_runtime.checkpoints.vocabulary import open_tokenizer, special_tokens_in
from intarsia_runtime.models.embedders import EmbedderFamily
from intarsia_runtime.models.text_tower import Text
from intarsia_runtime.tokenizers.mapped_merges import mapped_merges

# A text with more characters than this for each token that fits is too long, and the rest is never read.
MOST_CHARACTERS_PER_TOKEN = 100
_TEXTS_AT_ONCE = 64  # the library's results are large


class TextReader:
    """Its methods block, and several threads may call them."""

    def __init__(self, family: EmbedderFamily, cache_dir: Path | None = None) -> None:
        folder, self._rules = family.checkpoint.folder, family.rules
        self._most_characters = self._rules.max_tokens * MOST_CHARACTERS_PER_TOKEN
        # A model that pads every text to its limit has a low one.
        self._merges = mapped_merges(family.checkpoint, cache_dir) if cache_dir and self._rules.pads else None
        self._backend = backend = self._merges.unmerged if self._merges else open_tokenizer(folder)
        backend.encode_special_tokens = True
        named = {name: backend.token_to_id(text) for name, text in special_tokens_in(folder).items()}
        if self._rules.pads and named.get("pad_token") is None:
            raise ConfigError(f"the tokenizer in {folder} has no pad_token")
        self._padding = [named.get("pad_token")] * (self._rules.max_tokens * self._rules.pads)
        # A Unigram vocabulary lists control tokens as words too, and so finds them in a text all the same.
        self._spellings = {
            token_id: [each for each in map(backend.token_to_id, token.content) if each is not None]
            for token_id, token in backend.get_added_tokens_decoder().items()
            if token.special and token_id != named.get("unk_token")
        }
        self._alone, self._paired = Frame(backend.encode("a")), Frame(backend.encode("a", "a"))

    def texts(self, texts: Sequence[tuple[int, str]], purpose: int, truncate: bool) -> list[Text]:
        """Each text comes with the number by which an error names it."""
        prompt, (before, after) = self._rules.prompts.get(purpose, ""), self._alone.edges
        prompt_length = len(before) + len(self.words(prompt)) if prompt else 0
        room, read = self._rules.max_tokens - self._alone.size, []
        encoded = self._encode([prompt + text for _, text in texts])
        for (number, _), (words, is_whole) in zip(texts, encoded, strict=True):
            is_cut = len(words) > room or not is_whole
            if is_cut and not truncate:
                raise self._too_long(f"input {number}", len(words) + self._alone.size, is_whole, "input")
            ids = [*before, *words[:room], *after]
            if not ids:
                raise InvalidRequest(f"input {number} is empty", "input")
            padded = np.array(ids + self._padding[len(ids) :], np.int32)
            read.append(Text(padded, len(padded), prompt_length, len(ids), is_cut))
        return read

    def pairs(self, query: str, documents: Sequence[str], truncate: bool) -> list[Text]:
        before, between, after = self._paired.edges
        room, read = self._rules.max_tokens - self._paired.size, []
        ((asked, is_whole_query),) = self._encode([query])
        for number, (words, is_whole) in enumerate(self._encode(documents), 1):
            is_whole &= is_whole_query
            is_cut = len(asked) + len(words) > room or not is_whole
            if is_cut and not truncate:
                total = len(asked) + len(words) + self._paired.size
                raise self._too_long(f"document {number}, with the query,", total, is_whole, "documents")
            # The longer text gives way first, and keeps the odd token, as in Transformers.
            kept = min(len(asked), max(room - len(words), (room + (len(asked) > len(words))) // 2))
            first = [*before, *asked[:kept], *between]
            ids = np.array([*first, *words[: room - kept], *after], np.int32)
            read.append(Text(ids, len(first) if self._paired.has_types else len(ids), 0, len(ids), is_cut))
        return read

    def words(self, text: str) -> list[int]:
        return next(self._encode([text]))[0]

    def _too_long(self, what: str, tokens: int, is_whole: bool, param: str) -> PromptTooLong:
        size = f"{tokens} tokens" if is_whole else f"over {self._most_characters:,} characters"
        return too_long(what, size, self._rules.max_tokens, param)

    def _encode(self, texts: Sequence[str]) -> Iterator[tuple[list[int], bool]]:
        """Each text's ids, and whether all of it was read."""
        for start in range(0, len(texts), _TEXTS_AT_ONCE):
            whole = texts[start : start + _TEXTS_AT_ONCE]
            parts = [text[: self._most_characters] for text in whole]
            parts = [part.lower() for part in parts] if self._rules.lowers else parts
            encode = self._backend.encode_batch if self._merges else self._backend.encode_batch_fast
            for text, encoding in zip(whole, encode(parts, add_special_tokens=False), strict=True):
                ids = self._merges.ids(encoding) if self._merges else encoding.ids
                if not self._spellings.keys().isdisjoint(ids):
                    ids = [each for token in ids for each in self._spellings.get(token, [token])]
                yield ids, len(text) <= self._most_characters


def too_long(what: str, size: str, limit: int, param: str) -> PromptTooLong:
    advice = "shorten it, or set truncate"
    return PromptTooLong(f"{what} has {size}, and the limit is {limit} tokens; {advice}", param)


class Frame:
    """The tokens that the tokenizer puts before, between and after texts, learnt from a probe."""

    def __init__(self, probe: Encoding) -> None:
        self.edges: list[list[int]] = [[]]
        for owner, run in groupby(zip(probe.sequence_ids, probe.ids, strict=True), key=lambda each: each[0]):
            if owner is None:
                self.edges[-1] = [token for _, token in run]
            else:
                self.edges.append([])
        self.size, self.has_types = sum(map(len, self.edges)), any(probe.type_ids)
