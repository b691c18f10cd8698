"""The tags that divide an answer. Where a tag is a token, only that token counts, and never its letters."""

import re
from collections.abc import Iterable

from intarsia.schemas.lark import literal
from intarsia_runtime.tokenizers.base import Tokenizer

THINK, END_THINK = "<think>", "</think>"

# No decoded text holds a lone surrogate.
_FIRST_SYMBOL = 0xD800
_SYMBOL = re.compile("([\ud800-\udfff])")


class Tags:
    """Gives each control token in `texts` a symbol: one character that stands for it in an answer's text."""

    def __init__(self, tokenizer: Tokenizer, texts: Iterable[str]) -> None:
        written, controls = "\0".join(texts), tokenizer.control_tokens
        tokens = sorted((token for token in controls if token in written), key=len, reverse=True)
        self._symbols = {token: chr(_FIRST_SYMBOL + index) for index, token in enumerate(tokens)}
        self._ids = {symbol: controls[token].id for token, symbol in self._symbols.items()}
        self._spellings = {ord(symbol): token for token, symbol in self._symbols.items()}
        self.symbol_of_id = {token_id: symbol for symbol, token_id in self._ids.items()}

    def is_token(self, tag: str) -> bool:
        return tag in self._symbols

    def with_symbols(self, text: str) -> str:
        for token, symbol in self._symbols.items():
            text = text.replace(token, symbol)
        return text

    def spelt_out(self, text: str) -> str:
        return text.translate(self._spellings)

    def in_grammar(self, text: str) -> str:
        """As a sequence in llguidance's Lark syntax."""
        pieces = filter(None, _SYMBOL.split(self.with_symbols(text)))
        return " ".join(f"<[{self._ids[p]}]>" if p in self._ids else literal(p) for p in pieces)
