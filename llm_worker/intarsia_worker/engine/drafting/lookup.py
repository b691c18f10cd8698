"""Drafts from text alone.

Guesses come from a source text while the answer copies it. Otherwise they come from look-up: what
followed the last few tokens before may follow them again.
"""

from intarsia_runtime.tokenizers.base import Tokenizer
from intarsia_worker.engine.drafting.base import Draft, Drafter, Guess
from intarsia_worker.engine.drafting.source_text import Follower, SourceText, leading_space
from intarsia_worker.engine.generation import Generation

MATCH_TOKENS = 3
MAX_SHAPE_TOKENS = 24
# A draft grows with the run that the answer has copied, up to this many times the usual.
MAX_GROWTH = 4
FROM_SOURCE = "source"

_ANY_NUMBER = chr(0x10FFFF)


class TextDrafter(Drafter):
    def __init__(self, usual_length: int) -> None:
        self._usual_length = usual_length
        self._lookups: dict[Generation, Lookup] = {}

    def guess(self, drafts: list[Draft]) -> list[list[Guess]]:
        return [self._guess(draft.generation, draft.limit) for draft in drafts]

    def forget(self, generation: Generation) -> None:
        self._lookups.pop(generation, None)

    def _guess(self, generation: Generation, limit: int) -> list[Guess]:
        if generation not in self._lookups:
            num_prompt_tokens = len(generation.prompt.token_ids)
            self._lookups[generation] = Lookup(generation.tokenizer, num_prompt_tokens, generation.source)
        return self._lookups[generation].guess(generation.sequence.token_ids, self._usual_length, limit)


class Lookup:
    """One answer's. Its confidence rises with each guess in a row that came true, and falls with a miss."""

    def __init__(self, tokenizer: Tokenizer, num_prompt_tokens: int, source: SourceText | None) -> None:
        self._tokenizer = tokenizer
        self._num_prompt_tokens = num_prompt_tokens
        self._follower = Follower(source, tokenizer) if source else None
        # A character for each token, so that searches run in C.
        self._tokens = ""
        self._shape = ""  # the answer alone, with all numbers alike: markup repeats, and coordinates do not
        self._copied: set[int] = set()  # indices of the tokens that were found in the source
        self._guessed: list[int] = []
        self._hits = self._misses = 0

    def guess(self, token_ids: list[int], length: int, limit: int) -> list[Guess]:
        """Usually up to `length` tokens, and never more than `limit`."""
        self._judge(token_ids[len(self._tokens) :])
        self._catch_up(token_ids)
        follower, hits, misses = self._follower, self._hits, self._misses
        if follower and follower.run and not follower.is_in_markup:
            hits, misses = follower.run, 0
            kind, self._guessed = FROM_SOURCE, follower.continuation(min(limit, 1 + hits))
        elif follower:
            kind, self._guessed = self._finish_markup(follower, token_ids, min(length, limit))
        else:
            same = self._after_same_tokens()
            begin = same or self._after_same_shape(MATCH_TOKENS)
            kind = "tokens" if same else "shape"
            self._guessed = token_ids[begin : begin + min(max(length, hits), limit)] if begin else []
        return [
            Guess(token_id, (run + 1) / (run + 2 + misses), kind)
            for run, token_id in enumerate(self._guessed, hits)
        ]

    def _judge(self, new: list[int]) -> None:
        if not self._guessed:
            self._hits = 0
        for guess, token_id in zip(self._guessed, new, strict=False):
            if guess != token_id:
                self._hits, self._misses = 0, self._misses + 1
                return
            self._hits, self._misses = self._hits + 1, 0

    def _catch_up(self, token_ids: list[int]) -> None:
        known = len(self._tokens)
        self._tokens += "".join(map(chr, token_ids[known:]))
        for index in range(max(known, self._num_prompt_tokens), len(token_ids)):
            text = self._tokenizer.token_bytes(token_ids[index])
            self._shape += _ANY_NUMBER if text.isdigit() else self._tokens[index]
            if self._follower:
                self._copied.update(range(index, index - self._follower.follow(token_ids[index], text), -1))

    def _finish_markup(self, follower: Follower, token_ids: list[int], limit: int) -> tuple[str, list[int]]:
        """As such markup went on before. Where copied text followed it then, the next text follows now."""
        begin = self._after_same_shape(1)
        if not begin:
            return FROM_SOURCE, follower.continuation(limit, b"")
        for index in range(begin, min(begin + limit, len(token_ids))):
            if index in self._copied:
                space = leading_space(self._tokenizer.token_bytes(token_ids[index]))
                rest = follower.continuation(begin + limit - index, space)
                return FROM_SOURCE, token_ids[begin:index] + rest
        return "markup", token_ids[begin : begin + limit]

    def _after_same_tokens(self) -> int:
        """The index that follows the latest earlier match, or 0."""
        at = self._tokens.rfind(self._tokens[-MATCH_TOKENS:], 0, -1)
        return at + MATCH_TOKENS if at >= 0 else 0

    def _after_same_shape(self, least: int) -> int:
        """The index that follows the longest earlier match of at least `least` tokens, or 0."""
        begin = 0
        for length in range(least, min(MAX_SHAPE_TOKENS, len(self._shape)) + 1):
            if (at := self._shape.rfind(self._shape[-length:], 0, -1)) < 0:
                break
            begin = self._num_prompt_tokens + at + length
        return begin
