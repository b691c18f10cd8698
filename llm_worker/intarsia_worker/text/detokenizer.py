"""Turns tokens into text that is safe to release: whole characters, and no part of a stop string."""

import codecs
from collections.abc import Sequence

from intarsia_worker.text.scanner import partial_match


class Detokenizer:
    def __init__(
        self, stops: Sequence[str], strips_first_space: bool = False, keeps_stop: bool = False
    ) -> None:
        self.stop_string = ""  # that ended the text
        self._stops = stops
        self._strips_next_space = strips_first_space
        self._keeps_stop = keeps_stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._held = ""

    @property
    def has_stopped(self) -> bool:
        return bool(self.stop_string)

    def push(self, token_bytes: bytes, is_last: bool = False) -> str:
        """The text that this token releases."""
        if token_bytes and self._strips_next_space:
            token_bytes, self._strips_next_space = token_bytes.removeprefix(b" "), False
        text = self._held + self._decoder.decode(token_bytes, is_last)
        # The stop that ends first wins, so that the cut does not depend on where tokens divide.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            end, start = min(found)
            self.stop_string = text[start:end]
            return text[: end if self._keeps_stop else start]
        cut = len(text) if is_last else min((partial_match(text, s) for s in self._stops), default=len(text))
        self._held = text[cut:]
        return text[:cut]
