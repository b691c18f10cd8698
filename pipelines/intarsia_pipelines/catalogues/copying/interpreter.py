"""What a field asks for and what a label means. A model says so apart from any page, so a run asks once."""

import asyncio
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from intarsia.jobs.scoring import ASK_BRIEFLY, shares
from intarsia_pipelines.catalogues.copying.asking import Asker
from intarsia_pipelines.catalogues.fields import Field

MAX_REMEMBERED = 50_000
_NO_LABEL = "..."


@dataclass(frozen=True)
class _Drill:
    """A question with worked examples, without which a small model answers anything."""

    form: str
    examples: Mapping[str, str]

    def turns(self, text: str) -> list[str]:
        worked = ((self.form.format(asked), f"{said}.") for asked, said in self.examples.items())
        return [*(turn for pair in worked for turn in pair), self.form.format(text)]

    async def chance(self, asker: Asker, text: str, answer: str) -> float:
        scores = await asker.score(self.turns(text), self.examples.values())
        return dict(zip(scores, shares([*scores.values()]), strict=True))[answer]


_TRANSLATE = _Drill(
    "In English: {}",
    {
        "Geburtsort": "Place of birth",
        "Nom de l'école": "School name",
        "Wt.": "Weight",
        "Huisnummer": "House number",
        "Fecha de nacimiento": "Date of birth",
    },
)
_COPIED_OR_NOT = _Drill(
    "Is the answer copied from a form, or an opinion?\n{}",
    {
        "What is the patient's name?": "Copied",
        "Describe the picture in one sentence.": "Opinion",
        "What is the serial number?": "Copied",
        "What is the mood?": "Opinion",
        "What is the school?": "Copied",
        "How many birds are there?": "Opinion",
        "What is the job title?": "Copied",
        "What color is the car?": "Opinion",
        "Who signed the letter?": "Copied",
        "What is the topic?": "Opinion",
        "What is the weight?": "Copied",
        "What is the tenant?": "Copied",
        "What is the tone? Sum it up in a word.": "Opinion",
        "What is the voltage?": "Copied",
    },
)
_WHOLE_OR_PART = _Drill(
    "{}\nIs that the whole or a part?",
    {
        "What is the postage?": "Part",
        "What is the total weight?": "Whole",
        "What is the sum before fees?": "Part",
        "How much must be paid?": "Whole",
        "What is the total of the tips?": "Part",
        "What is the final score?": "Whole",
        "What is the room number?": "Part",
    },
)
# A model that gets these the wrong way round is not believed about any field.
_A_WHOLE_AND_A_PART = ("What is the total amount?", "What is the subtotal?")
# A page that spells out who is who. The answer that a question gets from it shows whom it is about.
_SENDER, *_OTHERS = "Orla Works", "Bemo Trade", "Ana Hale", "KX-5512", "12 Mill Lane", "Desk lamp"
_PLAIN_PAGE = """Orla Works
12 Mill Lane

Issued and sold by: Orla Works
Bought by, billed to and addressed to: Bemo Trade
Person: Ana Hale
Code: KX-5512
Thing: Desk lamp"""


@dataclass(frozen=True)
class Intent:
    """How likely it is that a field asks for each of these."""

    judgement: float = 0  # which is printed nowhere
    sender: float = 0  # who heads or signs a page, with no label
    whole: float = 0  # the number that adds up the others


async def intent_of(asker: Asker, field: Field) -> Intent:
    if field.kind not in ("text", "number"):
        return Intent()
    judgement = await _COPIED_OR_NOT.chance(asker, field.question, "Opinion")
    if field.kind == "number":
        asked = (
            _WHOLE_OR_PART.chance(asker, each, "Whole") for each in (field.question, *_A_WHOLE_AND_A_PART)
        )
        chance, of_whole, of_part = await asyncio.gather(*asked)
        return Intent(judgement, whole=stretched(chance, 0.4, 0.75) if of_whole > of_part else 0.5)
    scores = await asker.score([f"{_PLAIN_PAGE}\n\n{field.question}\n{ASK_BRIEFLY}"], [_SENDER, *_OTHERS])
    chance = shares([scores[name] for name in (_SENDER, *_OTHERS)])[0]
    return Intent(judgement, sender=stretched(chance, 0.6, 0.85))


def stretched(score: float, least: float, most: float) -> float:
    """From 0 to 1. A small model is seldom sure, so its scores span less than that."""
    return min(max((score - least) / (most - least), 0), 1)


class Glossary:
    def __init__(self) -> None:
        self._known: dict[tuple[str, str], float] = {}

    async def meanings(
        self, asker: Asker, wanted: Sequence[tuple[str, Collection[str]]]
    ) -> list[dict[str, float]]:
        """For each name and its labels, in any language: how much likelier each makes it, in log odds."""
        pairs = {
            (label, name) for name, labels in wanted for label in (*labels, _NO_LABEL) if label and labels
        }
        scores, new = {pair: self._known[pair] for pair in pairs & self._known.keys()}, defaultdict(list)
        for label, name in sorted(pairs - scores.keys()):
            new[label].append(name)
        asked = await asyncio.gather(*(asker.score(_TRANSLATE.turns(label), new[label]) for label in new))
        for label, each in zip(new, asked, strict=True):
            scores |= {(label, name): score for name, score in each.items()}
        self._known = scores | self._known if len(self._known) < MAX_REMEMBERED else scores
        return [
            {label: scores[label, name] - scores[_NO_LABEL, name] if label else 0 for label in labels}
            for name, labels in wanted
        ]
