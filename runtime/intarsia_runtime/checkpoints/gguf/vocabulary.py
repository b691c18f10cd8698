"""A GGUF file's vocabulary as a `tokenizers.Tokenizer`, which splits text as llama.cpp does."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from intarsia.errors import ConfigError


def _words(letter: str, digits: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letter}]+|\p{{N}}{digits}"
        rf"| ?[^\s{letter}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LLAMA3, _QWEN = ("llama3", "llama-v3", "llama-bpe"), ("qwen2", "deepseek-r1-qwen", "qwen35")
# By `tokenizer.ggml.pre`, which is all that a file says of them: the patterns that cut text, in order.
_PATTERNS = {
    **dict.fromkeys(("gpt-2", "granite-docling"), (_GPT2_WORDS,)),
    **dict.fromkeys(("smollm", "refact", "starcoder"), (r"\p{N}", _GPT2_WORDS)),
    **dict.fromkeys((*_LLAMA3, "dbrx", "smaug-bpe"), (_words(r"\p{L}", "{1,3}"),)),
    **dict.fromkeys(_QWEN, (_words(r"\p{L}", ""),)),
    "qwen35": (_words(r"\p{L}\p{M}", ""),),
}
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
# A file has room for few end tokens, so llama.cpp knows these by their text.
_ENDS = (
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|endoftext|>", "<|end_of_text|>"),
    *("<end_of_utterance>", "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>"),
)
# These are control tokens in Gemma's own tokenizers, though converters mark some as words.
_GEMMA_TAG = re.compile(r'<(start|end)_of_(turn|image)>|<image_soft_token>|<\|[a-z_"]+\|?>|<[a-z_]+\|>')
_GEMMA3_WHOLE = re.compile(r"</?[a-z]\w*>|\n+|\t+")  # never merged from parts; Ollama's converter loses that


class Vocabulary:
    """`fields` are the metadata under `tokenizer.ggml.`. Tokens past the model's `size` are left out."""

    def __init__(self, fields: Mapping[str, Any], architecture: str, size: int) -> None:
        self._fields, self._architecture = dict(fields), architecture
        self._tokens: list[str] = fields["tokens"][:size]
        self._kinds: list[int] = list(fields.get("token_type") or [TokenType.NORMAL] * len(self._tokens))
        self.ids = {
            token: index for index, token in enumerate(self._tokens) if self._kinds[index] != TokenType.UNUSED
        }
        if fields.get("model") == "gpt2" and fields.get("pre", "default") == "default":
            self._fields |= self._unnamed_kind()
        if architecture.startswith("gemma"):
            self._fields |= {"add_bos_token": True, "add_space_prefix": False}
            self._mark_gemmas_tokens()

    def special_tokens(self) -> dict[str, str]:
        """As in tokenizer_config.json."""
        names = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
        ids = {name: self._fields.get(f"{key}_token_id", -1) for name, key in names.items()}
        return {f"{name}_token": self._tokens[at] for name, at in ids.items() if 0 <= at < len(self._tokens)}

    def control_ids(self, texts: Iterable[str]) -> list[int]:
        """Of those that are control tokens."""
        return [at for at in map(self.ids.get, texts) if at is not None and self._kinds[at] in _SPECIAL]

    def end_ids(self, stops: Iterable[str]) -> list[int]:
        ids: list[Any] = [self._fields.get(f"{name}_token_id") for name in ("eos", "eot", "eom")]
        ids += self.control_ids((*_ENDS, *stops))
        return sorted({at for at in (*self._fields.get("eos_token_ids", ()), *ids) if at is not None})

    def tokenizer(self) -> Tokenizer:
        kind = self._fields.get("model")
        if kind not in ("gpt2", "llama", "gemma4"):
            raise ConfigError(f"its tokenizer is of the kind {kind!r}, which is not supported")
        tokenizer = self._byte_level() if kind == "gpt2" else self._sentencepiece()
        tokenizer.add_tokens(
            [
                AddedToken(token, special=self._kinds[index] in _SPECIAL, normalized=False)
                for token, index in self.ids.items()
                if self._kinds[index] in (*_SPECIAL, TokenType.USER_DEFINED)
            ]
        )
        adds_bos = self._fields.get("add_bos_token", kind == "llama" or self._fields.get("pre") in _LLAMA3)
        if adds_bos and (bos := self.special_tokens().get("bos_token")):
            tokenizer.post_processor = processors.TemplateProcessing(
                [bos, "$A"], special_tokens=[(bos, self.ids[bos])]
            )
        return tokenizer

    def _unnamed_kind(self) -> dict[str, str]:
        """Ollama's converter calls whatever it does not know GPT-2's, with the default pre-tokenizer."""
        if "<0x00>" in self.ids and "▁" in self.ids:
            return {"model": "llama"}
        if self._architecture.startswith("qwen"):
            return {"pre": "qwen35" if self._architecture.startswith("qwen35") else "qwen2"}
        return {"pre": "llama-bpe"} if "<|start_header_id|>" in self.ids else {}

    def _mark_gemmas_tokens(self) -> None:
        for token, index in self.ids.items():
            if _GEMMA_TAG.fullmatch(token):
                self._kinds[index] = TokenType.CONTROL
            elif (
                self._architecture == "gemma3"
                and self._kinds[index] == TokenType.NORMAL
                and _GEMMA3_WHOLE.fullmatch(token)
            ):
                self._kinds[index] = TokenType.USER_DEFINED

    def _byte_level(self) -> Tokenizer:
        if (name := self._fields.get("pre")) not in _PATTERNS:
            raise ConfigError(
                f"its pre-tokenizer {name!r} is not supported; the supported ones are {', '.join(_PATTERNS)}"
            )
        tokenizer = Tokenizer(models.BPE(self.ids, self._listed_merges(), ignore_merges=name in _LLAMA3))
        if name in _QWEN:  # as its own tokenizer does
            tokenizer.normalizer = normalizers.NFC()
        cuts = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in _PATTERNS[name]]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
            [*cuts, pre_tokenizers.ByteLevel(False, use_regex=False)]
        )
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _listed_merges(self) -> list[tuple[str, str]]:
        pairs, ids = (merge.partition(" ")[::2] for merge in self._fields["merges"]), self.ids
        return [
            (left, right) for left, right in pairs if left in ids and right in ids and left + right in ids
        ]

    def _scored_merges(self) -> list[tuple[str, str]]:
        """SentencePiece has no list: any two pieces join if they make a third, the best scored first."""
        scores = self._fields["scores"]
        pieces = {token: at for token, at in self.ids.items() if self._kinds[at] == TokenType.NORMAL}
        return [
            (token[:cut], token[cut:])
            for token in sorted(pieces, key=lambda token: -scores[pieces[token]])
            for cut in range(len(token) - 1, 0, -1)
            if token[:cut] in pieces and token[cut:] in pieces
        ]

    def _sentencepiece(self) -> Tokenizer:
        merges = self._listed_merges() if self._fields.get("merges") else self._scored_merges()
        unknown = self.special_tokens().get("unk_token")
        tokenizer = Tokenizer(models.BPE(self.ids, merges, unk_token=unknown, byte_fallback=True))
        steps: list[Any] = [normalizers.Replace(" ", "▁")]
        undoing: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._fields.get("add_space_prefix", True):
            steps.append(normalizers.Prepend("▁"))
            undoing.append(decoders.Strip(" ", left=1))
        tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(steps), decoders.Sequence(undoing)
        return tokenizer
