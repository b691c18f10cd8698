"""Compares an image tower, from the picture on, and an embedder's text tower."""

from dataclasses import dataclass

import numpy as np

from intarsia.settings import Settings
from intarsia.tensors import FloatArray
from intarsia.v1.common_pb2 import DETAIL_HIGH
from intarsia.v1.fleet_pb2 import TASK_RERANK
from intarsia_cli.model_check.reference import Reference
from intarsia_cli.model_check.report import Finding, limits_of
from intarsia_cli.model_check.samples import QUESTION, SENTENCES, picture
from intarsia_runtime.models.base import ImagePlan, TowerFamily
from intarsia_runtime.models.embedders import TextTowerFamily, TwoTowerFamily
from intarsia_runtime.models.text_tower import TextTower
from intarsia_runtime.tokenizers.for_embedders import TextReader
from intarsia_vision.encoders.base import Encoder
from intarsia_vision.resolving.preprocess import cut_pieces
from intarsia_worker.runners.stages import row_errors


@dataclass(frozen=True)
class Embedded:
    plan: ImagePlan
    rows: FloatArray


def embed_picture(family: TowerFamily, encoder: Encoder) -> Embedded:
    image = picture()
    plan = family.plan_image(*image.size, DETAIL_HIGH, 0)
    pieces = [encoder.encode(family.tower_inputs(pixels))[0] for pixels in cut_pieces(image, plan.pieces)]
    return Embedded(plan, np.concatenate(pieces).astype(np.float32))


def compare_image(ours: Embedded, theirs: FloatArray, precision: str) -> Finding:
    if ours.rows.shape != theirs.shape:
        detail = f"the picture gives {list(ours.rows.shape)} values, and {list(theirs.shape)} in Transformers"
        return Finding("Image", "differences", 1, 0, detail)
    ends = np.cumsum([piece.rows for piece in ours.plan.pieces])
    errors = [np.median(each) for each in np.split(row_errors(ours.rows, theirs), ends[:-1])]
    pieces = f", in the worst of {len(errors)} pieces" if len(errors) > 1 else ""
    detail = f"from a picture to its embedding{pieces}"
    return Finding("Image", "error", float(max(errors)), limits_of(precision).whole, detail)


def compare_texts(
    family: TextTowerFamily, tower: TextTower, encoder: Encoder, reference: Reference, settings: Settings
) -> list[Finding]:
    reader, limit = TextReader(family, settings.cache_dir), limits_of(encoder.precision).whole
    if family.task == TASK_RERANK:
        texts = reader.pairs(QUESTION, SENTENCES, truncate=True)
    else:
        texts = reader.texts(list(enumerate(SENTENCES, 1)), 0, truncate=True)
    pooled = encoder.encode(tower.pack(texts))[0].astype(np.float32)
    if isinstance(family, TwoTowerFamily):
        ours, theirs = np.array([*map(family.finish, pooled)]), [*map(reference.text_vector, texts)]
    else:
        ours = pooled
        theirs = [
            family.rules.shares(len(text.ids), text.prompt_length) @ reference.text_states(text)
            for text in texts
        ]
    error, worst = float(row_errors(ours, np.array(theirs)).max()), f"the worst of {len(texts)}"
    findings = [Finding("Texts", "error", error, limit, f"from tokens to a vector, in {worst}")]
    if family.task == TASK_RERANK:
        scores = np.exp(-np.logaddexp(0, [-family.finish(row)[0] for row in pooled]))
        error = float(np.abs(scores - [*map(reference.score, texts)]).max())
        findings.append(Finding("Scores", "error", error, limit, f"on a scale of 0 to 1, in {worst}"))
    return findings
