"""The rows of the table, and whether the subject meets the target of each."""

import math
from dataclasses import dataclass, replace

from benchmarks.serving.results import Results

COLD_FLOOR_FACTOR = 1.35
DECODE_CEILING_SHARE = 0.5
IDLE_PERCENT = 2.0
SEEN_PREFIX_FACTOR = 10
# Servers that count prompts further apart than this were not given the same tiles.
PROMPT_TOKEN_TOLERANCE = 1.25


@dataclass(frozen=True)
class Row:
    name: str
    unit: str
    higher_is_better: bool = False
    lead: float | None = None  # how many times better than the best peer the subject must be
    python_peers_only: bool = False


ROWS = (
    Row("cold", "s", lead=1.25),
    Row("repeat", "s", lead=1.2),
    Row("restart", "s", lead=5),
    Row("decode-1", "tokens/s", higher_is_better=True, lead=1),
    Row("decode-8", "tokens/s", higher_is_better=True, lead=1.3),
    Row("decode-32", "tokens/s", higher_is_better=True, lead=1.3),
    Row("stall", "s", lead=8),
    Row("stall-image", "s"),
    Row("catalogue", "requests/s", higher_is_better=True, lead=1.5),
    Row("page", "s", lead=4.5),
    Row("page-first-token", "s"),
    Row("pages", "pages/s", higher_is_better=True, lead=4),
    Row("large-photo", "s", lead=3.2),
    Row("large-prefill", "s", lead=4),
    Row("large-decode-1", "tokens/s", higher_is_better=True, lead=1.5),
    Row("large-decode-long", "tokens/s", higher_is_better=True, lead=1.5),
    Row("large-decode-8", "tokens/s", higher_is_better=True, lead=3),
    Row("large-memory", "GB", lead=1.43),  # 0.7 of the peer's
    Row("large-prefix-new", "s"),
    Row("large-prefix", "s"),
    Row("hybrid-photo", "s", lead=2),
    Row("hybrid-again", "s", lead=5),
    Row("hybrid-decode-1", "tokens/s", higher_is_better=True, lead=1.2),
    Row("hybrid-decode-8", "tokens/s", higher_is_better=True, lead=2),
    Row("experts-prefill", "s", lead=2.5),
    Row("experts-decode-1", "tokens/s", higher_is_better=True, lead=1.2),
    Row("experts-decode-8", "tokens/s", higher_is_better=True, lead=2),
    Row("gemma-photo", "s", lead=2.5),
    Row("gemma-decode-1", "tokens/s", higher_is_better=True, lead=1.2),
    Row("start", "s", lead=3, python_peers_only=True),
    Row("memory", "GB", lead=1, python_peers_only=True),
    Row("idle", "% of a core"),
    Row("accuracy", "right", higher_is_better=True),
)


@dataclass(frozen=True)
class Check:
    row: str
    measured: str
    target: str
    met: bool | None  # None where there is nothing to compare


def measured_rows(results: Results) -> list[Row]:
    rows = [row for row in ROWS if any(server.samples.get(row.name) for server in results.servers.values())]
    return [replace(row, lead=1, python_peers_only=False) for row in rows] if results.ahead else rows


def check_lead(results: Results, row: Row) -> Check | None:
    """Compare the subject's median with the best peer's."""
    subject = results.servers.get(results.subject)
    if subject is None or row.lead is None:
        return None
    target = "ahead" if row.lead == 1 else f"{row.lead:g}x"
    target += " (Python peers)" if row.python_peers_only else ""
    peers = {
        name: value
        for name, server in results.servers.items()
        if server is not subject and (server.python or not row.python_peers_only)
        if (value := server.median(row.name)) is not None
    }
    own = subject.median(row.name)
    if own is None or not peers:
        return Check(row.name, "", target, None)
    best = (max if row.higher_is_better else min)(peers, key=lambda name: peers[name])
    above, below = (own, peers[best]) if row.higher_is_better else (peers[best], own)
    if not below:  # a server may idle at no cost
        return Check(row.name, "", target, above > 0)
    ratio = above / below
    met = ratio > 1 if row.lead == 1 else ratio >= row.lead
    # Rounding down never shows a missed target as reached.
    return Check(row.name, f"{math.floor(round(ratio * 100, 6)) / 100:.2f}x {best}", target, met)


def check_limits(results: Results) -> list[Check]:
    """Compare the subject with what the machine allows."""
    subject = results.servers.get(results.subject)
    checks: list[Check] = []
    if subject is None or results.ahead:
        return checks
    if (cold := subject.median("cold")) is not None:
        factor = cold / results.cold_floor_s
        checks.append(
            Check(
                "cold",
                f"{factor:.2f}x the floor",
                f"at most {COLD_FLOOR_FACTOR}x",
                factor <= COLD_FLOOR_FACTOR,
            )
        )
    if (rate := subject.median("decode-1")) is not None:
        share = rate / results.decode_ceiling
        checks.append(
            Check(
                "decode-1",
                f"{share:.0%} of the ceiling",
                f"over {DECODE_CEILING_SHARE:.0%}",
                share > DECODE_CEILING_SHARE,
            )
        )
    if (seen := subject.median("large-prefix")) and (new := subject.median("large-prefix-new")):
        measured, met = f"{new / seen:.1f}x as soon as a new one", new / seen >= SEEN_PREFIX_FACTOR
        checks.append(Check("large-prefix", measured, f"{SEEN_PREFIX_FACTOR}x", met))
    if (idle := subject.median("idle")) is not None:
        checks.append(
            Check("idle", f"{idle:.1f}% of a core", f"under {IDLE_PERCENT:g}%", idle < IDLE_PERCENT)
        )
    return checks


def prompts_match(results: Results) -> bool:
    counts = [server.prompt_tokens for server in results.servers.values() if server.prompt_tokens]
    return not counts or max(counts) <= PROMPT_TOKEN_TOLERANCE * min(counts)
