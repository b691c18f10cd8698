"""Runs `intarsia batch --schema` on folders of forms, and counts the right values.

python -m benchmarks.forms OUT SET_OR_FOLDER... [FLAGS OF intarsia batch]

The sets `tuning` and `unseen` are made up in OUT/sets. A folder has files, `schema.json` and `truth.jsonl`.
"""

import argparse
import json
import re
import subprocess
import sys
from pathlib import Path

from benchmarks.forms.marking import Marks, is_right, truths_of
from benchmarks.forms.sets import SETS, make_set


def mark(folder, out, flags, values, lists):
    command = [sys.executable, "-m", "intarsia_cli", "batch", folder, "--out", out, "--html"]
    subprocess.run([*command, "--schema", folder / "schema.json", *flags], check=False)
    truths = truths_of(folder)
    for row in map(json.loads, out.read_text().splitlines()):
        for name, truth in truths[row["image"]].items():
            if name not in row:
                continue
            is_list = isinstance(truth, list) and not isinstance(truth[0], str)
            is_flagged = re.search(f"(^|; ){name}[:[]", row.get("notes") or "")
            value = None if is_flagged and not is_right(row[name], truth) else row[name]
            probability = None if value is None else row.get(f"{name}_probability")
            outcome = (lists if is_list else values).add(value, truth, probability, is_right(value, truth))
            if not is_right(value, truth):
                print(f"  {outcome}: {row['image']} {name}: {row[name]!r}, for {truth!r}; {row.get('notes')}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("out", type=Path)
    parser.add_argument("sets", nargs="+")
    given, flags = parser.parse_known_args()
    for name in given.sets:
        values, lists = Marks(), Marks()
        for folder in make_set(name, given.out / "sets" / name) if name in SETS else [Path(name)]:
            mark(folder, given.out / f"{folder.parent.name}-{folder.name}.jsonl", flags, values, lists)
        print(f"{name}, values: {values}\n{name}, lists: {lists}")


if __name__ == "__main__":
    main()
