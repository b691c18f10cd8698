"""Reading text that is still arriving. A reader is a generator, which yields whenever it needs more."""

from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]


class Scanner:
    def __init__(self) -> None:
        self.unread = ""
        self.has_ended = False

    def take(self, count: int) -> Reading[str]:
        while len(self.unread) < count:
            yield
        return self._set_aside(count)

    def skip_space(self) -> Reading[None]:
        while not self.unread.strip() and not self.has_ended:
            self.unread = ""
            yield
        self.unread = self.unread.lstrip()

    def accept(self, word: str) -> Reading[bool]:
        """Takes the word if only white space comes before it, and otherwise takes nothing."""
        space: list[str] = []
        while not (ahead := self.unread.lstrip()).startswith(word):
            if self.has_ended or not word.startswith(ahead):
                self.unread = "".join(space) + self.unread
                return False
            space.append(self._set_aside(len(self.unread) - len(ahead)))
            yield
        self.unread = ahead.removeprefix(word)
        return True

    def take_until(self, end: str) -> Reading[str]:
        taken = []
        while end not in self.unread:
            taken.append(self._set_aside(partial_match(self.unread, end)))
            yield
        last, _, self.unread = self.unread.partition(end)
        return "".join(taken) + last

    def relay_until(self, end: str, send: Callable[[str], None], trims: bool = False) -> Reading[None]:
        """Sends text as soon as it cannot be part of `end`. `trims` drops the white space before `end`."""
        space: list[str] = []
        while end not in self.unread:
            text = self._set_aside(len(self.unread) if self.has_ended else partial_match(self.unread, end))
            safe = text.rstrip() if trims and not self.has_ended else text
            if safe or self.has_ended:
                send("".join(space) + safe)
                space.clear()
            space.append(text[len(safe) :])
            yield
        last, _, self.unread = self.unread.partition(end)
        last = "".join(space) + last
        send(last.rstrip() if trims else last)

    def relay_rest(self, send: Callable[[str], None]) -> Reading[None]:
        while True:
            text, self.unread = self.unread, ""
            send(text)
            yield

    def _set_aside(self, count: int) -> str:
        """What is left in `unread` is searched again with every token, so a reader keeps it short."""
        taken, self.unread = self.unread[:count], self.unread[count:]
        return taken


def partial_match(text: str, word: str) -> int:
    """Where the longest ending of `text` that begins `word` starts."""
    at = text.find(word[0], -len(word))
    while at >= 0 and not word.startswith(text[at:]):
        at = text.find(word[0], at + 1)
    return at if at >= 0 else len(text)
