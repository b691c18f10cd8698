"""Text to ids and ids to bytes, without Transformers. No text that passes here becomes a control token."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from intarsia_runtime.models.base import Family


@dataclass(frozen=True)
class ControlToken:
    id: int
    strips_left: bool = False  # swallows the white space before it
    strips_right: bool = False


class Tokenizer(ABC):
    backend: Any  # the library's own object: a `tokenizers.Tokenizer` or a `tiktoken.Encoding`
    control_tokens: Mapping[str, ControlToken]
    leading_ids: tuple[int, ...] = ()  # every prompt begins with these, such as BOS
    strips_first_space: bool = False  # an answer's first space is SentencePiece's, not the model's

    def __init__(self, family: Family) -> None:
        self.family = family

    @abstractmethod
    def encode_text(self, text: str, after_control: bool = False) -> list[int]:
        """`after_control`: the text follows a control token, where SentencePiece may add no space."""

    @abstractmethod
    def token_bytes(self, token_id: int) -> bytes:
        """Empty for a control token, and for an id that has no token."""

    def spelling(self, token_id: int) -> bytes:
        """As `token_bytes`, but a control token is spelt out too."""
        return self.token_bytes(token_id) or self._control_spellings.get(token_id, b"")

    @cached_property
    def _control_spellings(self) -> dict[int, bytes]:
        return {token.id: text.encode() for text, token in self.control_tokens.items()}
