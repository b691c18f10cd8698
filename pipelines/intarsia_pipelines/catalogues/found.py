"""What was found for one field of one row. Journals keep it as JSON, so no key may be renamed."""

import json
from dataclasses import asdict, dataclass
from typing import Any, Self

from intarsia_pipelines.catalogues.printed import Conventions


@dataclass(frozen=True)
class Found:
    value: Any  # dates and numbers are still as printed
    probability: float | None = None
    least: float | None = None  # the probability under which it is only a guess
    page: int | None = None
    box: list[float] | None = None  # left, top, right and bottom, as shares of the page
    note: str | None = None
    proven: Conventions | None = None  # the document's habits; see `habits_of`
    likely: Conventions | None = None

    @classmethod
    def from_json(cls, text: str) -> Self:
        kept = json.loads(text)
        for filler in ("", "-"):  # stored journals have the field that the grammar lets a model add
            kept.pop(filler, None)
        return cls(**kept | {key: Conventions(**kept[key]) for key in kept.keys() & {"proven", "likely"}})

    def as_json(self) -> str:
        return json.dumps(
            {key: each for key, each in asdict(self).items() if each is not None or key == "value"}
        )

    def conventions(self, given: Conventions) -> Conventions:
        """A folder may mix countries, so what a document proves of itself goes before what the user gave."""
        return (self.proven or given).or_else(given).or_else(self.likely or given)
