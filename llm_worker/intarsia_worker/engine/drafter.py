"""Guesses an answer's next tokens, for one step to check. A wrong guess costs time and changes nothing.

Guesses come from a source text while the answer copies it. Otherwise they come from look-up: what
followed the last few tokens before may follow them again.
"""

from intarsia_runtime.tokenizers.base import Tokenizer
from intarsia_worker.engine.source_text import Follower, SourceText, leading_space

MATCH_TOKENS = 3
MAX_SHAPE_TOKENS = 24
MAX_PAUSE_STEPS = 16
# A draft from the source grows with the run that the answer has copied, up to this many times the usual.
MAX_GROWTH = 4

_ANY_NUMBER = chr(0x10FFFF)


class Drafter:
    def __init__(self, tokenizer: Tokenizer, num_prompt_tokens: int, source: SourceText | None) -> None:
        self.used_source = False  # for the latest draft
        self._tokenizer = tokenizer
        self._num_prompt_tokens = num_prompt_tokens
        self._follower = Follower(source, tokenizer) if source else None
        # A character for each token, so that searches run in C.
        self._tokens = ""
        self._shape = ""  # the answer alone, with all numbers alike: markup repeats, and coordinates do not
        self._copied: set[int] = set()  # indices of the tokens that were found in the source
        self._pause_steps = 0
        self._steps_to_skip = 0

    def draft(self, token_ids: list[int], length: int, limit: int) -> list[int]:
        """Usually up to `length` tokens, and never more than `limit`."""
        self._catch_up(token_ids)
        follower, self.used_source = self._follower, False
        run = follower.run if follower and not follower.is_in_markup else 0
        if self._steps_to_skip and run < MATCH_TOKENS:
            self._steps_to_skip -= 1
            return []
        if follower and run:
            self.used_source = True
            return follower.continuation(min(limit, 1 + run, MAX_GROWTH * length))
        limit = min(length, limit)
        if follower:
            return self._finish_markup(follower, token_ids, limit)
        begin = self._after_same_tokens() or self._after_same_shape(MATCH_TOKENS)
        return token_ids[begin : begin + limit] if begin else []

    def record(self, num_accepted: int) -> None:
        """Each draft in a row that misses outright doubles the pause before the next."""
        self._pause_steps = 0 if num_accepted else min(2 * self._pause_steps or 1, MAX_PAUSE_STEPS)
        self._steps_to_skip = self._pause_steps // 2 if self._follower else self._pause_steps

    def _catch_up(self, token_ids: list[int]) -> None:
        known = len(self._tokens)
        self._tokens += "".join(map(chr, token_ids[known:]))
        for index in range(max(known, self._num_prompt_tokens), len(token_ids)):
            text = self._tokenizer.token_bytes(token_ids[index])
            self._shape += _ANY_NUMBER if text.isdigit() else self._tokens[index]
            if self._follower:
                self._copied.update(range(index, index - self._follower.follow(token_ids[index], text), -1))

    def _finish_markup(self, follower: Follower, token_ids: list[int], limit: int) -> list[int]:
        """As such markup went on before. Where copied text followed it then, the next text follows now."""
        begin = self._after_same_shape(1)
        if not begin:
            self.used_source = True
            return follower.continuation(limit, b"")
        for index in range(begin, min(begin + limit, len(token_ids))):
            if index in self._copied:
                self.used_source = True
                space = leading_space(self._tokenizer.token_bytes(token_ids[index]))
                return token_ids[begin:index] + follower.continuation(begin + limit - index, space)
        return token_ids[begin : begin + limit]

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
