"""How far the native decoder is from fp32 on text, measured as llama.cpp measures its own formats.

python -m benchmarks.text_accuracy BASE ... --model ID [--precision int8|int6|int4] [--kv-precision f16|u8]

Each BASE is a file that `llama-perplexity --kl-divergence-base` wrote for the fp32 model. It holds chunks of
tokens, and the log probabilities along the second half of each.
"""

import argparse
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from benchmarks.kernel_batches import Prompt, step_batch
from intarsia.settings import load_settings
from intarsia.tensors import FloatArray, IntArray
from intarsia_runtime.models import load_family
from intarsia_worker.runners import open_runner

_MAGIC = b"_logits_"
_LEAST_LOG_PROBABILITY = -16  # the file does not tell smaller ones apart


def read_chunks(path: Path) -> Iterator[tuple[IntArray, FloatArray]]:
    """Each chunk's tokens, and [scored tokens, vocabulary] log probabilities, which end before its last."""
    with path.open("rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise SystemExit(f"{path} was not written by llama-perplexity --kl-divergence-base")
        length, vocabulary, chunks = np.fromfile(file, np.int32, 3).tolist()
        row = np.dtype(
            [("scale", "f4", (1,)), ("least", "f4", (1,)), ("levels", "u2", vocabulary + vocabulary % 2)]
        )
        for tokens in np.fromfile(file, np.int32, chunks * length).reshape(chunks, length):
            rows = np.fromfile(file, row, length - 1 - length // 2)
            yield tokens, rows["levels"][:, :vocabulary] * rows["scale"] + rows["least"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("bases", nargs="+", type=Path)
    for flag in ("--model", "--precision", "--kv-precision", "--threads"):
        parser.add_argument(flag)
    options = vars(parser.parse_args())
    bases = options.pop("bases")
    settings = load_settings(backend="native", **options)
    family = load_family(settings)
    runner = open_runner(family, settings)
    no_image = np.zeros(0, np.int32), np.zeros((0, family.decoder.embedding_width), np.float32)
    print(
        f"{settings.model} in {runner.precision}\n\n"
        "| Text | Tokens | Mean KL | Top-1 agreement |\n|---|---|---|---|"
    )
    for base in bases:
        divergences, agreements = [], []
        for tokens, expected in read_chunks(base):
            prompt = Prompt(tokens.tolist(), *no_image, family.rotary(len(tokens), []))
            scored = np.arange(len(tokens) // 2, len(tokens) - 1, dtype=np.int32)
            batch = replace(step_batch(prompt, prompt.token_ids, 0, runner.block_size), logit_rows=scored)
            logits = runner.logits(batch)
            shifted = logits - logits.max(1, keepdims=True)
            actual = shifted - np.log(np.exp(shifted).sum(1, keepdims=True))
            terms = np.exp(expected) * (expected - actual)
            divergences += list(terms.sum(1, where=expected > _LEAST_LOG_PROBABILITY))
            agreements += list(actual.argmax(1) == expected.argmax(1))
        error = np.std(divergences) / len(divergences) ** 0.5
        kl = f"{np.mean(divergences):.4f} ± {error:.4f}"
        print(f"| {base.stem} | {len(agreements)} | {kl} | {np.mean(agreements):.1%} |", flush=True)


if __name__ == "__main__":
    main()
