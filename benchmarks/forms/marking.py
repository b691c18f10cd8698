"""Counts the values that are right, empty and wrong."""

import json
from collections import Counter
from itertools import pairwise

from intarsia_pipelines.catalogues.copying.document import plain

MAX_NAME_LENGTH = 50
_BANDS = (0, 0.25, 0.5, 0.75, 0.9, 1.01)


def truths_of(folder):
    return {(truth := json.loads(line)).pop("file"): truth for line in (folder / "truth.jsonl").open()}


def is_right(value, truth):
    """A list of texts has the names that a value may hold."""
    if value is None or truth is None:
        return value is truth
    if isinstance(truth, list) and isinstance(truth[0], str):
        return len(value) < MAX_NAME_LENGTH and any(plain(name) in plain(value) for name in truth)
    if isinstance(truth, list):
        return len(value) == len(truth) and all(map(is_right, value, truth))
    if isinstance(truth, dict):
        return all(is_right(value.get(key), each) for key, each in truth.items())
    return "".join(str(value).split()) == "".join(truth.split()) if isinstance(truth, str) else value == truth


class Marks:
    def __init__(self):
        self.counts, self.guesses = Counter(), []

    def add(self, value, truth, probability=None, is_guess_right=False):
        """Returns the outcome. The guess is the value, or what the notes have in its place."""
        if is_right(value, truth):
            outcome = "absent and left empty" if truth is None else "right"
        else:
            outcome = "there but left empty" if value is None else "wrong"
        self.counts[outcome] += 1
        if probability is not None:
            self.guesses.append((probability, is_guess_right))
        return outcome

    def __str__(self):
        lines = [", ".join(f"{count} {outcome}" for outcome, count in self.counts.most_common())]
        for least, most in pairwise(_BANDS):
            if band := [each for each in self.guesses if least <= each[0] < most]:
                mean, right = sum(p for p, _ in band) / len(band), sum(is_so for _, is_so in band)
                lines.append(f"  probability from {least}: mean {mean:.2f}, {right} of {len(band)} right")
        return "\n".join(lines)
