"""Fits the weights in `copying/evidence.py`, and shows how they do and whether their probabilities hold.

python -m benchmarks.forms.fit KEEP FOLDER... [--check FOLDER...] [--model MODEL]

Each folder has files, `schema.json` and `truth.jsonl`. Those after --check are only marked. KEEP is a folder
for the pages' words and the model's answers, so that a second run takes seconds.
"""

import argparse
import asyncio
import json
import shelve
from contextlib import closing
from pathlib import Path

import numpy as np

from benchmarks.forms.marking import Marks, is_right, truths_of
from benchmarks.forms.recording import recorded_asker
from intarsia.settings import load_settings
from intarsia_media.page_reader import PageReader
from intarsia_pipelines.catalogues.copying import evidence
from intarsia_pipelines.catalogues.copying.document import MAX_TEXT_BYTES, Document, read_document
from intarsia_pipelines.catalogues.copying.finder import Finder
from intarsia_pipelines.catalogues.copying.interpreter import Glossary, intent_of
from intarsia_pipelines.catalogues.fields import fields_of
from intarsia_pipelines.catalogues.options import FORMS_MODEL
from intarsia_pipelines.catalogues.values import Converter

SHRINKAGE = 0.5  # made-up forms are plainer than real ones, so no sign may count for too much
STEPS = 2000
# Real forms often lack these, so the other signs must do without them too.
OFTEN_LACKING = ("sender: in a domain", "sender: repeated", "greatest sum", "less than a sum")


class Case:
    def __init__(self, path, truth, fields, document, finder, signs):
        self.path, self.truth, self.fields, self.document = path, truth, fields, document
        self.finder, self.signs = finder, signs

    def value(self, field, text):
        return Converter({}, self.document.conventions).convert(text, [field.node], "")

    def fits(self, field, text):
        return self.truth[field.name] is not None and is_right(
            self.value(field, text), self.truth[field.name]
        )


async def cases_of(folders, asker, reader, pages):
    cases, glossary = [], Glossary()
    for folder in folders:
        fields = [
            field for field in fields_of(json.loads((folder / "schema.json").read_text())) if field.kind
        ]
        intents = [await intent_of(asker, field) for field in fields]
        for name, truth in truths_of(folder).items():
            if (key := str(path := folder / name)) not in pages:
                numbers = range(1, max(1, await reader.count(path)) + 1)
                pages[key] = (await read_document(reader, path.read_bytes(), numbers, True)).pages
            document = Document(pages[key])
            finder = Finder(document, asker, glossary, document.abridged(MAX_TEXT_BYTES))
            cases.append(Case(path, truth, fields, document, finder, await finder.gather(fields, intents)))
    return cases


def fitted(cases):
    """The weights under which the right spans, or else none, are likeliest."""
    asked = [(case, *pair) for case in cases for pair in zip(case.fields, case.signs, strict=True)]
    asked += [(case, field, bare) for case, field, spans in asked if (bare := _without_some(spans)) != spans]
    names = sorted({name for *_, spans in asked for signs in spans.values() for name in signs})
    names.remove(evidence.SOMETHING_ELSE)
    rows, groups, wanted = [], [], []
    for group, (case, field, spans) in enumerate(asked):
        fits = [case.fits(field, span.text) for span in spans]
        rows += [[signs.get(name, 0) for name in names] for signs in (*spans.values(), {})]
        wanted += [*fits, not any(fits)]
        groups += [group] * (len(spans) + 1)
    rows, groups, wanted, weights = (
        np.array(rows, float),
        np.array(groups),
        np.array(wanted),
        np.zeros(len(names)),
    )
    for _ in range(STEPS):
        odds = np.exp(rows @ weights)
        have, want = (each / np.bincount(groups, each)[groups] for each in (odds, odds * wanted))
        weights += (rows.T @ (want - have) - SHRINKAGE * weights) / len(asked)
    return dict(zip(names, weights.round(2).tolist(), strict=True))


def _without_some(spans):
    return {
        span: {name: sign * (not name.endswith(OFTEN_LACKING)) for name, sign in signs.items()}
        for span, signs in spans.items()
    }


def mark(cases):
    marks = Marks()
    for case in cases:
        for field, found in zip(case.fields, case.finder.choose(case.fields, case.signs), strict=True):
            is_sure = found.value is not None and found.probability >= found.least
            value, truth = case.value(field, found.value) if is_sure else None, case.truth[field.name]
            outcome = marks.add(value, truth, found.probability, case.fits(field, found.value))
            if not is_right(value, truth):
                where = f"{case.path.parent.name}/{case.path.name} {field.name}"
                print(f"  {outcome}: {where}: {found.value!r} at {found.probability}, for {truth!r}")
    return marks


async def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("keep", type=Path)
    parser.add_argument("folders", type=Path, nargs="+")
    parser.add_argument("--check", type=Path, nargs="+", action="append", default=[])
    parser.add_argument("--model", default=FORMS_MODEL)
    given = parser.parse_args()
    given.keep.mkdir(parents=True, exist_ok=True)
    settings = load_settings(model=given.model, log_level="warning")
    with closing(PageReader(settings)) as reader, shelve.open(given.keep / "pages") as pages:
        async with recorded_asker(settings, given.keep / Path(given.model).name) as asker:
            sets = [await cases_of(each, asker, reader, pages) for each in (given.folders, *given.check)]
    evidence.WEIGHTS = fitted(sets[0])
    print(json.dumps(evidence.WEIGHTS))
    for folders, cases in zip((given.folders, *given.check), sets, strict=True):
        print(f"{folders[0].parent}: {mark(cases)}")


if __name__ == "__main__":
    asyncio.run(main())
