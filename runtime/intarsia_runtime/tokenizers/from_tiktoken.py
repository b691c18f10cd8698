"""The tokenizer of a family that ships a tiktoken vocabulary."""

import base64
import unicodedata

import tiktoken

from intarsia.errors import ConfigError, InvalidRequest
from intarsia_runtime.models.base import Family, TiktokenVocabulary
from intarsia_runtime.tokenizers.base import ControlToken, Tokenizer


class TiktokenTokenizer(Tokenizer):
    def __init__(self, family: Family, vocabulary: TiktokenVocabulary) -> None:
        super().__init__(family)
        try:
            lines = (line.split() for line in vocabulary.path.read_bytes().splitlines() if line.strip())
            ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
        except (OSError, ValueError) as error:
            raise ConfigError(f"cannot read {vocabulary.path}: {error}") from None
        specials = dict(vocabulary.special_ids)
        self.backend: tiktoken.Encoding = tiktoken.Encoding(
            family.name, pat_str=vocabulary.pattern, mergeable_ranks=ranks, special_tokens=specials
        )
        self._text_tags = set(family.text_tags)
        self.control_tokens = {
            text: ControlToken(token_id) for text, token_id in specials.items() if text not in self._text_tags
        }
        self._bytes = {rank: token for token, rank in ranks.items()}
        self._bytes |= {specials[tag]: tag.encode() for tag in self._text_tags}

    def encode_text(self, text: str, after_control: bool = False) -> list[int]:
        text = unicodedata.normalize("NFC", text)
        try:
            return self.backend.encode(text, allowed_special=self._text_tags, disallowed_special=())
        except ValueError as error:  # its regex engine gives up on a run of a million spaces
            raise InvalidRequest(f"the text cannot be tokenised: {error}", "messages") from None

    def token_bytes(self, token_id: int) -> bytes:
        return self._bytes.get(token_id, b"")
