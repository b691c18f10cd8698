"""Catalogues the sample photos with `intarsia batch`, and counts the right fields.

python -m benchmarks.batch_photos PHOTOS FOLDER [FLAGS OF intarsia batch]

The labels are model-labelled, and no person has checked them.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

# By file name without its ending: the category and the main colour, where it has a plain one.
LABELS = {
    "astronaut": ("person", "orange"),
    "bulb": ("object", None),
    "butterfly": ("animal", "black"),
    "caps": ("clothing", None),
    "cat": ("animal", None),
    "chart_histogram": ("chart", None),
    "chart_lines": ("chart", None),
    "chart_scatter": ("chart", None),
    "circuit_board": ("electronics", "green"),
    "coffee": ("drink", None),
    "coins": ("object", "grey"),
    "doc_multilingual": ("text", None),
    "doc_paragraph": ("text", None),
    "dog": ("animal", None),
    "galaxies": ("outer space", "black"),
    "guitar": ("musical instrument", "red"),
    "horse": ("animal", "black"),
    "pagoda": ("building", None),
    "painting": ("painting", "blue"),
    "parrots": ("animal", None),
    "phone": ("electronics", None),
    "purple_flowers": ("plant", "purple"),
    "rocket": ("vehicle", None),
    "screen_settings": ("screenshot", "black"),
    "screen_website": ("screenshot", None),
    "sheet_music": (None, None),
    "skyline": ("building", "grey"),
    "squirrel": ("animal", "brown"),
    "sunset": ("landscape", "orange"),
}
FIELDS = {
    "has_people": {"type": "boolean", "description": "Are there any people in this image?"},
    "has_animals": {"type": "boolean", "description": "Is there an animal in this image?"},
    "category": {
        "enum": sorted({category for category, _ in LABELS.values() if category}),
        "description": "What kind of thing does this image show?",
    },
    "color": {
        "enum": ["black", "blue", "brown", "green", "grey", "orange", "purple", "red", "white", "yellow"],
        "description": "What color is the main subject?",
    },
}
# One JSON answer is told all that the schema says.
PROMPT = "Answer as JSON with these fields. " + " ".join(
    f"{name}: {field['description']} One of {', '.join(field.get('enum', ['true', 'false']))}."
    for name, field in FIELDS.items()
)


def labels_of(image):
    category, color = LABELS[Path(image).stem]
    return dict(zip(FIELDS, (category == "person", category == "animal", category, color), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("folder", type=Path)
    arguments, flags = parser.parse_known_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    schema, out = arguments.folder / "photo.json", arguments.folder / "photos.jsonl"
    schema.write_text(json.dumps({"properties": FIELDS, "required": [*FIELDS]}, indent=2))
    command = [sys.executable, "-m", "intarsia_cli", "batch", arguments.photos, "--out", out, "--html"]
    command += ["--schema", schema, *flags, *(["--prompt", PROMPT] if "--one-answer" in flags else [])]
    if (status := subprocess.run(command).returncode) not in (0, 3):  # a failed row counts as wrong
        return status
    rows = [json.loads(line) for line in out.read_text().splitlines()]
    by_certainty = {True: [], False: []}
    for field in FIELDS:
        labelled = [(row, label) for row in rows if (label := labels_of(row["image"])[field]) is not None]
        print(f"{field}: {sum(row[field] == label for row, label in labelled)} of {len(labelled)}")
        for row, label in labelled:
            if row[field] != label:
                print(f"  {row['image']}: {row[field]!r}, not {label!r}")
            if probability := row.get(f"{field}_probability"):
                by_certainty[probability >= 0.8].append(row[field] == label)
    for is_sure, marks in by_certainty.items():
        if marks:
            print(f"probability {'0.8 or more' if is_sure else 'under 0.8'}: {sum(marks)} of {len(marks)}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
