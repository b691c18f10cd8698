"""What was read from a page, as the journal keeps it."""

import json
from dataclasses import asdict, dataclass, field
from typing import Self

from intarsia_pipelines.runs.journal import Answer

FIRST_TRY, SECOND_TRY, TEXT_LAYER = "first try", "second try", "text layer"
NUMBERS_SHOWN = 5

_FLAWS = {
    "looped": "the model looped",
    "cut": "the answer was cut at the token limit",
    "unreadable": "the model read nothing",
    "malformed": "the model's tags are malformed, so its text is given without them",
}


@dataclass
class Reading:
    parts: list[tuple[str, str]] = field(default_factory=list)  # where each came from, and its text
    is_doctags: bool = False  # or else Markdown
    size: tuple[int, int] = (1, 1)  # in pixels
    flaw: str = ""  # of the first try: a key of _FLAWS
    is_whole: bool = True  # False if some of the page was read by no try, and has no text layer
    odd_numbers: list[str] = field(default_factory=list)  # that the text layer lacks
    missing_share: float = 0  # of the text layer's words, if that is much
    dropped_numbers: list[str] = field(default_factory=list)  # of the page's tables
    misplaced_rows: int = 0  # of its tables
    error: str = ""

    @classmethod
    def from_answer(cls, answer: Answer) -> Self:
        return cls(error=answer.error) if answer.error else cls(**json.loads(answer.text))

    def as_answer(self) -> Answer:
        if self.error:
            return Answer(error=self.error)
        return Answer(json.dumps(asdict(self)), "length" if self.flaw == "cut" else "stop")

    def is_tagged(self, source: str) -> bool:
        """Whether the part from that source is in DocTags."""
        return self.is_doctags or source == TEXT_LAYER

    @property
    def fault(self) -> str:
        """Why the page cannot be trusted to be whole; empty if it can."""
        if self.error:
            return f"unreadable: {self.error}"
        if not self.flaw:
            return ""
        names = {SECOND_TRY: "a second try", TEXT_LAYER: "the text layer"}
        sources = dict.fromkeys(names[source] for source, _ in self.parts if source in names)
        clauses = [_FLAWS[self.flaw]]
        clauses += [f"the rest is from {' and '.join(sources)}"] if sources else []
        return "; ".join(clauses + ([] if self.is_whole else ["some of the page may be missing"]))

    @property
    def doubts(self) -> list[str]:
        """Where the model and the text layer disagree."""
        doubts = []
        if self.odd_numbers:
            doubts.append(f"numbers that the text layer lacks: {_listed(self.odd_numbers)}")
        if self.dropped_numbers:
            doubts.append(f"numbers that are missing from a table: {_listed(self.dropped_numbers)}")
        if self.missing_share:
            doubts.append(f"{self.missing_share:.0%} of the text layer's words are missing")
        if self.misplaced_rows:
            doubts.append(f"{self.misplaced_rows} table rows join cells from different lines of the page")
        return doubts


def _listed(numbers: list[str]) -> str:
    more = f" and {len(numbers) - NUMBERS_SHOWN} more" if len(numbers) > NUMBERS_SHOWN else ""
    return "; ".join(numbers[:NUMBERS_SHOWN]) + more
