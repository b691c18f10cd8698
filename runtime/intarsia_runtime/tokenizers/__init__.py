"""Between text and tokens, for both services."""

from intarsia_runtime.models.base import Family
from intarsia_runtime.tokenizers.base import Tokenizer
from intarsia_runtime.tokenizers.from_json import JsonTokenizer


def load_tokenizer(family: Family) -> Tokenizer:
    if family.tiktoken_vocabulary:
        from intarsia_runtime.tokenizers.from_tiktoken import TiktokenTokenizer

        return TiktokenTokenizer(family, family.tiktoken_vocabulary)
    return JsonTokenizer(family)
