"""Files for batches, and reading them without a stack."""

import json

from intarsia.settings import load_settings
from intarsia_pipelines.catalogues.inputs import open_source
from intarsia_pipelines.catalogues.options import Options
from testbed.vision import picture

SETTINGS = load_settings(model="some/model")


def options_for(*inputs, out="out.jsonl", **options):
    return Options(tuple(map(str, inputs)), out, **options)


def read(*inputs, **options):
    """The source, and its rows."""
    source = open_source(options_for(*inputs, **options), SETTINGS)
    return source, list(source.rows)


def draw(folder, *names):
    """A different picture under each name."""
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        picture(seed, (64, 64)).save(folder / name, "PNG")
    return folder


def draw_pdf(path, num_pages):
    first, *rest = (picture(100 + seed, (64, 64)) for seed in range(num_pages))
    first.save(path, "PDF", save_all=True, append_images=rest)


def records(path):
    return [json.loads(line) for line in path.read_text().splitlines()]
