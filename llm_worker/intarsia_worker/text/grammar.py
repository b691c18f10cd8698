"""Holds an answer to a JSON Schema or a Lark grammar, with llguidance."""

import json
from collections.abc import Collection
from functools import lru_cache
from typing import Protocol, Self

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from intarsia.errors import InvalidRequest
from intarsia.schemas.lark import json_rules
from intarsia.schemas.shape import MAX_FORCED_BYTES, MAX_WIDTH
from intarsia.tensors import IntArray
from intarsia_runtime.models.base import DecoderFamily
from intarsia_runtime.tokenizers.base import Tokenizer

# The parser takes about four items for each unit of a schema's width, and these leave it room.
_LIMITS = LLParserLimits(max_items_in_row=6 * MAX_WIDTH, step_max_items=100 * MAX_WIDTH)


class Constraint(Protocol):
    """What an engine needs of a `Grammar`."""

    source: str

    def copy(self) -> "Constraint": ...

    @property
    def is_complete(self) -> bool: ...

    def mask(self) -> IntArray: ...

    def accept(self, token_id: int) -> None: ...


class Grammar:
    def __init__(self, matcher: LLMatcher, param: str, source: str = "") -> None:
        self.source = source  # for a matcher elsewhere; empty if that would not start where the answer does
        self._matcher = matcher
        self._param = param  # the field of the request that is blamed for a fault

    @classmethod
    def from_json_schema(cls, schema: str, tokenizer: LLTokenizer, begun: str = "") -> Self:
        """`begun` is a message that the answer continues. If it opens like JSON, it is the JSON's start."""
        try:
            value, rules = json_rules(json.loads(schema), "json", keeps_order=True)
        except (ValueError, RecursionError) as error:
            raise _unusable(str(error)) from None
        grammar = cls.from_source(f"start: {value}\n{rules}", tokenizer, "response_format")
        start = begun.lstrip()
        if not start.startswith(("{", "[")):
            return grammar
        grammar.source = ""
        if not grammar._matcher.consume_tokens(tokenizer.tokenize_str(start)):
            raise InvalidRequest(
                "the message to continue does not start JSON that follows the schema, "
                "with one space after each `:` and `,`",
                "continue_final_message",
            )
        return grammar

    @classmethod
    def from_source(cls, source: str, tokenizer: LLTokenizer, param: str) -> Self:
        grammar = cls(LLMatcher(tokenizer, source, log_level=0, limits=_LIMITS), param, source)
        grammar.mask()  # some faults show only with the first mask
        return grammar

    def copy(self) -> "Grammar":
        return Grammar(self._matcher.deep_copy(), self._param, self.source)

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def accept(self, token_id: int) -> None:
        if not self._matcher.consume_token(token_id):
            raise _unusable(self._matcher.get_error(), self._param)

    def mask(self) -> IntArray:
        """The tokens allowed now."""
        matcher = self._matcher
        mask = matcher.compute_bitmask()
        if len(matcher.compute_ff_bytes()) > MAX_FORCED_BYTES:
            raise _unusable(
                f"it leaves no choice for more than {MAX_FORCED_BYTES} bytes in a row", self._param
            )
        if matcher.is_error():
            raise _unusable(matcher.get_error(), self._param)
        return np.frombuffer(mask, np.int32)


@lru_cache(maxsize=2)
def grammar_tokenizer(tokenizer: Tokenizer) -> LLTokenizer:
    family, backend = tokenizer.family, tokenizer.backend
    assert isinstance(family, DecoderFamily)
    size, stop_ids = family.decoder.vocab_size, sorted(family.stop_token_ids)
    # llguidance takes no special token for text, so the tags that are part of an answer are given as words.
    tags = family.text_tags
    if family.tiktoken_vocabulary:
        specials = family.tiktoken_vocabulary.special_ids
        return LLTokenizer.from_tiktoken(  # type: ignore[attr-defined, no-any-return]
            encoder=backend._mergeable_ranks | {tag.encode(): specials[tag] for tag in tags},
            special_tokens={text: token_id for text, token_id in specials.items() if text not in tags},
            pattern=backend._pat_str,
            eos_token=stop_ids,
            n_vocab=size,
        )
    description = _with_words(backend.to_str(), tags) if tags else backend.to_str()
    return LLTokenizer(description, n_vocab=max(size, backend.get_vocab_size()), eos_token=stop_ids)


def _with_words(description: str, tags: Collection[str]) -> str:
    """A tokenizer.json in which these added tokens are ordinary ones."""
    parsed = json.loads(description)
    added = parsed["added_tokens"]
    parsed["model"]["vocab"] |= {token["content"]: token["id"] for token in added}  # so that none moves
    parsed["added_tokens"] = [token for token in added if token["content"] not in tags]
    return json.dumps(parsed)


def _unusable(reason: str, param: str = "response_format") -> InvalidRequest:
    first_line = reason.strip().partition("\n")[0]
    if first_line.startswith(("Parser Error: Current row", "Too many items", "lexer error: too many")):
        first_line = "it is too large or too intricate; simplify its patterns and alternatives"
    return InvalidRequest(f"the JSON schema cannot be enforced: {first_line}", param)
