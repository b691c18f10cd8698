"""What was compared, how much rounding may explain, and the verdict."""

import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

from intarsia_cli.tables import table

SOUND, FAULT, NOT_COMPARED = "sound", "fault", "not compared"
EXIT_STATUSES = {SOUND: 0, FAULT: 3, NOT_COMPARED: 4}


class Limits(NamedTuple):
    """The most that rounding explains. Errors are shares of a row's length, in the median row."""

    kl: float
    stage: float  # one layer's error
    whole: float  # that of a whole tower, or of a decoder's vector
    noise: float  # what rounding usually does to one product


# About three times what sound models have shown; benchmarks/RESULTS.md has those figures.
_LIMITS = {
    "fp32": Limits(0.002, 0.01, 0.01, 0),
    **dict.fromkeys(("fp16", "bf16", "int8"), Limits(0.05, 0.1, 0.15, 0.01)),
    "int6": Limits(0.1, 0.15, 0.25, 0.025),
    "int4": Limits(0.5, 0.35, 0.6, 0.07),
}


def limits_of(precision: str, stored_bits: Iterable[int] = ()) -> Limits:
    """Where a quantised file's levels are not kept, they are rounded again with two more bits."""
    return _LIMITS.get(precision) or _LIMITS["int6" if min(stored_bits, default=0) >= 4 else "int4"]


@dataclass(frozen=True)
class Finding:
    part: str
    measure: str  # "KL", "error" or "differences"
    value: float
    limit: float
    detail: str

    @property
    def is_sound(self) -> bool:
        return self.value <= self.limit

    def cells(self) -> tuple[str, str, str]:
        form = {"KL": ".4f", "error": ".1%"}.get(self.measure, ".0f")
        figures = f"{self.measure} {self.value:{form}}" + (
            f", limit {self.limit:{form}}" if self.limit else ""
        )
        return self.part, "ok" if self.is_sound else "FAULT", f"{figures}; {self.detail}"


@dataclass
class Report:
    model: str
    runs_on: dict[str, str] = field(default_factory=dict)  # by part
    findings: list[Finding] = field(default_factory=list)  # in the order in which a request meets them
    first_departure: str | None = None  # among the decoder's stages
    is_sensitive: bool = False  # noise of rounding's size takes Transformers itself past the usual KL
    skipped: list[str] = field(default_factory=list)  # a whole tower or decoder, and why
    not_compared: list[str] = field(default_factory=list)  # anything less

    @property
    def verdict(self) -> str:
        if not all(each.is_sound for each in self.findings):
            return FAULT
        return NOT_COMPARED if self.skipped else SOUND

    def as_json(self) -> dict[str, Any]:
        findings = [
            asdict(each) | {"value": each.value if math.isfinite(each.value) else None, "ok": each.is_sound}
            for each in self.findings
        ]
        return asdict(self) | {"findings": findings, "verdict": self.verdict}

    def as_text(self) -> str:
        gaps = [*self.skipped, *self.not_compared]
        return table(
            [
                ("Model", self.model),
                *self.runs_on.items(),
                *((part, f"{mark}: {text}") for part, mark, text in map(Finding.cells, self.findings)),
                *(("" if index else "Not compared", gap) for index, gap in enumerate(gaps)),
                ("Verdict", f"{self.verdict}: {self._reason()}"),
            ]
        )

    def _reason(self) -> str:
        faults = [each.part for each in self.findings if not each.is_sound]
        if self.verdict == NOT_COMPARED:
            return "it loads and passes its self-checks, but see what was not compared"
        if not faults:
            advice = ", but that costs this model much; try a higher --precision" * self.is_sensitive
            return f"it differs from Transformers only as rounding does{advice}"
        reason = f"rounding does not explain the difference ({', '.join(faults).lower()})"
        if self.first_departure:
            return f"{reason}. The decoder first departs in {self.first_departure}"
        return reason
