"""How far the fast paths are from fp32 on image prompts: top-1 agreement, KL divergence, embedding cosine.

python -m benchmarks.kernel_accuracy IMAGE_OR_FOLDER ... [--model ID] [--tokens N]

Torch in fp32 describes each image greedily. Each path then encodes the image with its own tower and
decodes that same answer token by token, and its distribution is compared at each step.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.kernel_batches import Prompt, step_batch
from intarsia.settings import load_settings
from intarsia.spans import find_spans
from intarsia.tensors import FloatArray
from intarsia.v1.common_pb2 import DETAIL_LOW, ImageSource
from intarsia.v1.jobs_pb2 import Chat, Message, Part
from intarsia.v1.vision_pb2 import ImageLayout
from intarsia_runtime.models import load_family
from intarsia_runtime.models.base import VisionLanguageFamily
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_vision.encoders import open_encoder
from intarsia_vision.encoders.base import Encoder, stack_inputs
from intarsia_vision.resolving.preprocess import cut_pieces
from intarsia_worker.runners import Runner, open_runner
from intarsia_worker.text.renderer import PromptRenderer

QUESTION = "Describe this image in detail."
REFERENCE = {"encoder": "torch", "backend": "torch", "precision": "fp32"}
PATHS = {"default": {}, "openvino": {"encoder": "openvino", "backend": "openvino", "precision": "int8"}}


def image_prompt(family: VisionLanguageFamily, stream: list[int], encoder: Encoder, path: Path) -> Prompt:
    image = Image.open(path).convert("RGB")
    plan = family.plan_image(image.width, image.height, DETAIL_LOW, 0)
    (span,) = find_spans(stream, family.span_start_id)
    token_ids = [*stream[: span.begin], *plan.token_ids, *stream[span.end :]]
    layout = ImageLayout(grid_rows=plan.grid[0], grid_columns=plan.grid[1])
    for piece in plan.pieces:
        layout.pieces.add(position=span.begin + piece.offset, rows=piece.rows)
    rows = [piece.position + row for piece in layout.pieces for row in range(piece.rows)]
    pieces = [encoder.encode(stack_inputs(family, [pixels]))[0] for pixels in cut_pieces(image, plan.pieces)]
    embeddings = np.concatenate(pieces).astype(np.float32)
    return Prompt(token_ids, np.array(rows, np.int32), embeddings, family.rotary(len(token_ids), [layout]))


def answer(
    family: VisionLanguageFamily, runner: Runner, prompt: Prompt, limit: int, forced: Sequence[int] = ()
) -> FloatArray:
    """[steps, vocabulary] log probabilities along the `forced` answer, or else the greedy one."""
    steps: list[FloatArray] = []
    chunk, past = prompt.token_ids, 0
    while len(steps) < limit and not (past and chunk[0] in family.stop_token_ids):
        logits = runner.logits(step_batch(prompt, chunk, past, runner.block_size))[0]
        shifted = logits - logits.max()
        chunk, past = [forced[len(steps)] if forced else int(logits.argmax())], past + len(chunk)
        steps.append(shifted - np.log(np.exp(shifted).sum()))
    return np.stack(steps)


def cosines(rows: FloatArray, others: FloatArray) -> FloatArray:
    result: FloatArray = (
        (rows * others).sum(1) / np.linalg.norm(rows, axis=1) / np.linalg.norm(others, axis=1)
    )
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("images", nargs="+", type=Path, help="JPEG or PNG files, or folders of them")
    parser.add_argument("--model")
    parser.add_argument("--tokens", type=int, default=32, help="the longest answer")
    parser.add_argument("--paths", nargs="+", choices=PATHS, default=list(PATHS))
    arguments = parser.parse_args()
    files = [
        file for path in arguments.images for file in (sorted(path.iterdir()) if path.is_dir() else [path])
    ]
    files = [file for file in files if file.suffix.lower() in (".jpg", ".jpeg", ".png")]
    if not files:
        parser.error("found no JPEG or PNG file")
    settings = load_settings(model=arguments.model)
    family = load_family(settings)
    chat = Chat(
        messages=[Message(role="user", parts=[Part(image=ImageSource(url="image")), Part(text=QUESTION)])]
    )
    stream, _ = PromptRenderer(family, load_tokenizer(family)).render(chat)

    def open_path(overrides: dict[str, str]) -> tuple[Encoder, Runner]:
        changed = settings.model_copy(update=overrides)
        return open_encoder(family, changed)[0], open_runner(family, changed)

    encoder, runner = open_path(REFERENCE)
    prompts = [image_prompt(family, stream, encoder, file) for file in files]
    references = [answer(family, runner, prompt, arguments.tokens) for prompt in prompts]
    print(f"{settings.model}: {len(files)} images, {sum(map(len, references))} tokens\n")
    print("| Path | Tower | Decoder | Top-1 agreement | Mean KL | Mean cosine | Least cosine |")
    print("|---" * 7 + "|")
    for name in arguments.paths:
        encoder, runner = open_path(PATHS[name])
        agreements, divergences, similarities = [], [], []
        for file, reference_prompt, expected in zip(files, prompts, references, strict=True):
            prompt = image_prompt(family, stream, encoder, file)
            actual = answer(family, runner, prompt, len(expected), expected.argmax(1).tolist())
            agreements += list(actual.argmax(1) == expected.argmax(1))
            divergences += list((np.exp(expected) * (expected - actual)).sum(1))
            similarities += list(cosines(prompt.embeddings, reference_prompt.embeddings))
        print(
            f"| {name} | {encoder.name} {encoder.precision} | {runner.name} {runner.precision} "
            f"| {np.mean(agreements):.1%} | {np.mean(divergences):.4f} "
            f"| {np.mean(similarities):.4f} | {min(similarities):.4f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
