"""Embedders' towers beside ONNX Runtime and OpenVINO: cosines with Transformers in fp32, and speed.

    python -m benchmarks.embedders PHOTOS [--model ID ...] [--rounds 7] [--threads N] [--images N] [--alone]

The engines take turns on the same tokens and pixels, and a ratio is the median of the rounds' ratios. Peers
get batches of eight, texts sorted by length. Passages are the manual's paragraphs, and queries its headings.
A reranker's "cosine" is the correlation of its logits.
"""

import argparse
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nncf
import numpy as np
import onnxruntime
import torch
from onnxruntime.quantization import quantize_dynamic
from PIL import Image

from intarsia.settings import Settings, load_settings
from intarsia.v1.common_pb2 import DETAIL_HIGH
from intarsia.v1.fleet_pb2 import TASK_RERANK
from intarsia_runtime.cpu import allowed_cores, cpu_flags
from intarsia_runtime.models import load_family
from intarsia_runtime.models.embedders import TextTowerFamily, TwoTowerFamily
from intarsia_runtime.models.text_tower import Text, TextTower
from intarsia_runtime.openvino_runtime import import_openvino
from intarsia_runtime.tokenizers.for_embedders import TextReader
from intarsia_vision.batching.text_batcher import FULL_CPU_PACK_TOKENS
from intarsia_vision.encoders import open_encoder
from intarsia_vision.encoders.base import stack_inputs
from intarsia_vision.resolving.preprocess import cut_pieces
from testbed.embedder_oracle import Oracle, cosines

MODELS = (
    "google/siglip2-base-patch16-224",
    "sentence-transformers/all-MiniLM-L6-v2",
    "intfloat/e5-small-v2",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
)
EXPORTS = Path("build/benchmark/embedders")  # kept for the next run
BATCH = 8
EXACT = 0.995  # the mean cosine from which a peer counts as exact
OURS = "Intarsia"
_REST_SECONDS = 0.5  # for the last engine's threads to stop spinning

Engine = Callable[[], Any]  # gives a row for each input
Batch = Mapping[str, Any]


@dataclass(frozen=True)
class Workload:
    title: str
    expected: Any
    ours: Engine
    # For the peers, where the speed is compared: Transformers' model, and that as a function of a batch.
    model: torch.nn.Module | None = None
    forward: Callable[..., torch.Tensor] | None = None
    batches: Sequence[Batch] = ()


def manual() -> tuple[list[str], list[str]]:
    """Passages of about 100 words, as a retriever cuts them, shortest first; and headings."""
    pages = [path.read_text() for path in sorted((Path(__file__).parents[1] / "docs").glob("*.md"))]
    passages = [""]
    for paragraph in (each for page in pages for each in page.split("\n\n") if each[:1].isalpha()):
        passages[-1] = f"{passages[-1]} {' '.join(paragraph.split())}".strip()
        passages += [""] * (len(passages[-1].split()) >= 70)
    headings = [each for page in pages for each in re.findall(r"^##+ (.*)", page, re.MULTILINE)]
    return sorted(passages[:64], key=len), headings[:64]


def workloads(settings: Settings, photos: Sequence[Path], has_texts: bool) -> Iterator[Workload]:
    family = load_family(settings)
    assert isinstance(family, TextTowerFamily)
    oracle, reader, tower = Oracle(family.checkpoint.folder), TextReader(family), TextTower(family)
    if isinstance(family, TwoTowerFamily):
        yield _images(family, settings, oracle, photos)
        if not has_texts:
            return
    encoder, (passages, headings) = open_encoder(tower, settings)[0], manual()

    def ours(texts: Sequence[Text]) -> Engine:
        packs: list[list[Text]] = [[]]
        for text in texts:
            packs += [[]] * (sum(len(each.ids) for each in packs[-1]) >= FULL_CPU_PACK_TOKENS)
            packs[-1].append(text)
        return lambda: [
            family.finish(row) for pack in packs for row in encoder.run(tower.pack(pack))[0].astype("f")
        ]

    def read(texts: Sequence[str]) -> list[Text]:
        return reader.texts(list(enumerate(texts)), 0, truncate=True)

    if family.task == TASK_RERANK:
        queries, documents = headings[::8], passages[::4]
        scores = np.concatenate([oracle.scores(query, documents) for query in queries])
        pairs = [pair for query in queries for pair in reader.pairs(query, documents, truncate=True)]
        yield Workload("pairs", np.log(scores / (1 - scores)).reshape(len(queries), -1), ours(pairs))
        return
    yield Workload("queries", oracle.texts(headings), ours(read(headings)))
    if isinstance(family, TwoTowerFamily):
        yield Workload("passages", oracle.texts(passages[::4]), ours(read(passages[::4])))
        return

    def pooled(ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states: torch.Tensor = oracle.model(ids, mask).last_hidden_state
        return states[:, 0] if family.rules.pooling == "cls" else (states * mask[:, :, None]).sum(1)

    passages.sort(key=lambda passage: len(read([passage])[0].ids))
    oracle.tokenizer.pad_token_id = oracle.model.config.pad_token_id  # older tokenizers name none
    options = {"padding": True, "truncation": True, "max_length": family.rules.max_tokens}
    encoded = (
        oracle.tokenizer(passages[at : at + BATCH], **options) for at in range(0, len(passages), BATCH)
    )
    batches = [
        {"ids": np.array(each["input_ids"]), "mask": np.array(each["attention_mask"])} for each in encoded
    ]
    title = f"passages of {statistics.mean(len(each.ids) for each in read(passages)):.0f} tokens"
    yield Workload(title, oracle.texts(passages), ours(read(passages)), oracle.model, pooled, batches)


def _images(family: TwoTowerFamily, settings: Settings, oracle: Oracle, photos: Sequence[Path]) -> Workload:
    images = [Image.open(path).convert("RGB") for path in photos]
    pieces = [cut_pieces(image, family.plan_image(*image.size, DETAIL_HIGH, 0).pieces)[0] for image in images]
    encoder, _ = open_encoder(family, settings)
    pixels = oracle.processor(images, return_tensors="np")["pixel_values"]
    return Workload(
        "images",
        oracle.images(images),
        lambda: encoder.encode(stack_inputs(family, pieces), len(pieces))[:, 0],
        oracle.model,
        lambda batch: oracle.model.get_image_features(batch).pooler_output,
        [{"pixels": pixels[at : at + BATCH]} for at in range(0, len(pixels), BATCH)],
    )


def export(work: Workload, folder: Path) -> None:
    example, plain = work.batches[0], folder / "fp32.onnx"
    axes = {name: {0: "batch"} | ({1: "tokens"} if x.ndim == 2 else {}) for name, x in example.items()}
    module = type("Exported", (torch.nn.Module,), {"forward": staticmethod(work.forward)})()
    module.model = work.model  # or its weights become constants, which ONNX Runtime does not quantise
    arguments = tuple(map(torch.from_numpy, example.values()))
    folder.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        module.eval(), arguments, plain, input_names=[*example], dynamic_axes=axes, dynamo=False
    )
    # As its manual advises: without VNNI, full-range products saturate.
    options = {"per_channel": True, "reduce_range": _has("avx2") and not _has("vnni")}
    quantize_dynamic(plain, folder / "int8.onnx", op_types_to_quantize=["MatMul"], **options)
    openvino = import_openvino()
    openvino.save_model(nncf.compress_weights(openvino.Core().read_model(plain)), folder / "int8.xml", False)


def _has(feature: str) -> bool:
    return any(feature in flag for flag in cpu_flags())


def peers(work: Workload, folder: Path, threads: int) -> dict[str, Engine]:
    if not (folder / "int8.xml").exists():
        export(work, folder)

    def onnx_runtime(path: Path) -> Engine:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = onnxruntime.InferenceSession(path, options)
        return lambda: np.vstack([session.run(None, batch)[0] for batch in work.batches])

    def openvino(path: Path) -> Engine:
        model = import_openvino().Core().compile_model(path, "CPU", {"INFERENCE_NUM_THREADS": threads})
        return lambda: np.vstack([model(batch)[0] for batch in work.batches])

    return {
        "ONNX Runtime, fp32": onnx_runtime(folder / "fp32.onnx"),
        "ONNX Runtime, dynamic int8": onnx_runtime(folder / "int8.onnx"),
        f"OpenVINO, {'bf16' if _has('bf16') else 'fp32'}": openvino(folder / "fp32.onnx"),
        "OpenVINO, int8 weights": openvino(folder / "int8.xml"),
    }


def compare(work: Workload, engines: Mapping[str, Engine], rounds: int) -> None:
    results = {name: np.array(engine(), np.float32) for name, engine in engines.items()}  # it warms them too
    seconds: dict[str, list[float]] = {name: [] for name in engines}
    for _ in range(rounds):
        for name, engine in engines.items():
            time.sleep(_REST_SECONDS * (len(engines) > 1))
            started = time.perf_counter()
            engine()
            seconds[name].append(time.perf_counter() - started)
    ratios = {}
    for name, rows in results.items():
        near, order = _nearness(work, rows)
        rate = len(rows) / statistics.median(seconds[name])
        ratio = statistics.median(np.divide(seconds[name], seconds[OURS]))
        figures = f"{near.mean():.4f} | {near.min():.4f} | {rate:.1f} | {ratio:.2f}"
        print(f"| {work.title} | {name} | {figures} |{order}", flush=True)
        if name != OURS and near.mean() >= EXACT:
            ratios[name] = ratio
    if ratios:
        best = min(ratios, key=ratios.__getitem__)
        print(f"Intarsia is {ratios[best]:.2f} times as fast as the fastest exact peer ({best}).")


def _nearness(work: Workload, rows: Any) -> tuple[Any, str]:
    if work.title != "pairs":
        return cosines(rows, work.expected), ""
    ours, theirs = rows.reshape(work.expected.shape), work.expected
    our_gaps, gaps = (each[:, :, None] - each[:, None] for each in (ours, theirs))
    widest = np.abs(gaps[our_gaps * gaps < 0]).max(initial=0)
    order = (
        f" the same best document for {(ours.argmax(1) == theirs.argmax(1)).sum()} of {len(ours)} queries;"
        f" swapped documents are at most {widest:.3f} apart in logit"
    )
    return cosines(*(each - each.mean(1, keepdims=True) for each in (ours, theirs))), order


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model", action="append", help="default: SigLIP 2, MiniLM, e5-small and a reranker")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--threads", type=int, default=allowed_cores())
    parser.add_argument("--images", type=int, default=32, help="how many of the photos")
    parser.add_argument("--alone", action="store_true", help="no peers, and every tower")
    options = parser.parse_args()
    torch.set_grad_enabled(False)
    photos = sorted(path for path in options.photos.iterdir() if path.suffix in (".jpg", ".jpeg", ".png"))
    for model in options.model or MODELS:
        print(f"\n{model}\n| Inputs | Engine | Mean cosine | Least | A second | Intarsia's speed over its |")
        settings = load_settings(model=model, threads=options.threads, device="cpu")
        for work in workloads(settings, photos[: options.images], options.alone):
            has_peers = work.batches and not options.alone
            others = peers(work, EXPORTS / model, options.threads) if has_peers else {}
            compare(work, {OURS: work.ours, **others}, options.rounds)


if __name__ == "__main__":
    main()
