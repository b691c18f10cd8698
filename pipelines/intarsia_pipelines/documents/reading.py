"""What was read from a page, as the journal keeps it."""

import json
from dataclasses import dataclass, field
from typing import Any, Self

from intarsia_media.words import PageWords, Verdict
from intarsia_pipelines.documents.blocks import UNSURE, Block
from intarsia_pipelines.runs.journal import Answer

FIRST_TRY, SECOND_TRY, TEXT_LAYER = "first try", "second try", "text layer"
NUMBERS_SHOWN = 5
WAITING = "waiting"  # the finish_reason of a page with hard parts that no model has read

_FLAWS = {
    "looped": "the model looped",
    "cut": "the answer was cut at the token limit",
    "unreadable": "the model read nothing",
    "malformed": "the model's tags are malformed, so its text is given without them",
}


@dataclass
class Reading:
    """It has blocks, or the parts of a model's answer about the whole page. Release 0.2 kept only parts."""

    blocks: list[Block] = field(default_factory=list)
    points: tuple[float, float] | None = None  # the upright page's size; release 0.2 did not keep it
    turn: float = 0
    verdict: Verdict = "sound"
    doubt: str = ""  # about the whole page
    joined: list[str] = field(default_factory=list)  # broken words whose hyphen was dropped at a guess
    words: Any = None  # its PageWords as JSON, while it waits for a model
    model: tuple[str, str] | None = (
        None  # that read some of it: a digest of its settings, and its fingerprint
    )
    parts: list[tuple[str, str]] = field(default_factory=list)  # where each came from, and its text
    is_doctags: bool = False  # or else Markdown
    size: tuple[int, int] = (1, 1)  # in pixels
    flaw: str = ""  # of the first try: a key of _FLAWS
    is_whole: bool = True  # False if some of the page was read by no try, and has no text layer
    odd_numbers: list[str] = field(default_factory=list)  # that the text layer lacks
    missing_share: float = 0  # of the text layer's words, if that is much
    invented_share: float = 0  # of the answer's words, if that is much
    dropped_numbers: list[str] = field(default_factory=list)  # of the page's tables
    misplaced_rows: int = 0  # of its tables
    error: str = ""

    @classmethod
    def from_answer(cls, answer: Answer) -> Self:
        if answer.error:
            return cls(error=answer.error)
        kept = json.loads(answer.text)
        return cls(**kept | {"blocks": list(map(Block.from_json, kept.get("blocks", ())))})

    def note_page(self, page: PageWords) -> Self:
        self.points, self.turn, self.verdict = (page.width, page.height), page.turn, page.verdict
        return self

    def as_answer(self) -> Answer:
        if self.error:
            return Answer(error=self.error)
        kept = vars(self) | {"blocks": [block.as_json() for block in self.blocks]}
        return Answer(json.dumps(kept), WAITING if self.words else "length" if self.flaw == "cut" else "stop")

    @property
    def is_checked(self) -> bool:
        """Whether its words are a sound text layer's, or were compared with one."""
        return bool(self.error) or self.verdict in ("sound", "blank")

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
        names = {
            SECOND_TRY: "a second try",
            TEXT_LAYER: "the text layer" if self.verdict == "sound" else "OCR",
        }
        sources = dict.fromkeys(names[source] for source, _ in self.parts if source in names)
        clauses = [_FLAWS[self.flaw]]
        clauses += [f"the rest is from {' and '.join(sources)}"] if sources else []
        return "; ".join(clauses + ([] if self.is_whole else ["some of the page may be missing"]))

    @property
    def doubts(self) -> list[str]:
        """All that a person should check."""
        doubts = [*self.page_doubts, *dict.fromkeys(block.doubt for block in self.blocks if block.doubt)]
        spans = (span for block in self.blocks if not block.doubt for span in block.all_spans())
        if unsure := [word for span in spans if UNSURE in span.style for word in span.text.split()]:
            doubts.append(f"words that may be misread: {_listed(unsure)}")
        return doubts

    @property
    def page_doubts(self) -> list[str]:
        """Those that belong to no one block."""
        doubts = [self.doubt] if self.doubt else []
        source = "the text layer" if self.verdict == "sound" else "the OCR text"
        if self.odd_numbers:
            doubts.append(f"numbers that {source} lacks: {_listed(self.odd_numbers)}")
        if self.dropped_numbers:
            doubts.append(f"numbers that are missing from a table: {_listed(self.dropped_numbers)}")
        if self.missing_share:
            doubts.append(f"{self.missing_share:.0%} of {source}'s words are missing")
        if self.invented_share:
            doubts.append(f"{self.invented_share:.0%} of the model's words are not in {source}")
        if self.misplaced_rows:
            doubts.append(f"{self.misplaced_rows} table rows join cells from different lines of the page")
        return doubts


def _listed(numbers: list[str]) -> str:
    more = f" and {len(numbers) - NUMBERS_SHOWN} more" if len(numbers) > NUMBERS_SHOWN else ""
    return "; ".join(numbers[:NUMBERS_SHOWN]) + more
