"""Small models that can draft for large ones, told by the large one's vocabulary and size."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from intarsia_runtime.checkpoints.decoder_weights import weight_shapes
from intarsia_runtime.models.base import DecoderSpec
from intarsia_runtime.tokenizers.base import Tokenizer

# A draft's calls cost more than its tokens save unless the decoder has this many times the weights.
LEAST_RATIO = 8


@dataclass(frozen=True)
class Sibling:
    model: str
    num_weights: int
    landmarks: Mapping[str, int]  # control tokens whose ids tell the vocabulary
    vocab_sizes: range  # as the larger models pad or extend it
    families: tuple[str, ...]


_QWEN = {"<|endoftext|>": 151643, "<|im_start|>": 151644}, range(151646, 152065)
SIBLINGS = (
    Sibling(
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        135_000_000,
        {"<|im_start|>": 1, "<|im_end|>": 2, "<repo_name>": 3},
        range(49152, 49281),
        ("llama",),
    ),
    Sibling("Qwen/Qwen2.5-0.5B-Instruct", 494_000_000, *_QWEN, ("qwen2",)),
    Sibling("Qwen/Qwen3-0.6B", 596_000_000, *_QWEN, ("qwen3",)),
)


def count_weights(spec: DecoderSpec) -> int:
    return sum(map(math.prod, weight_shapes(spec).values()))


def sibling_of(spec: DecoderSpec, tokenizer: Tokenizer) -> Sibling | None:
    """None for a mixture of experts, in which each further row reads further weights."""
    if spec.has_experts or spec.pools:
        return None
    control_ids = {text: token.id for text, token in tokenizer.control_tokens.items()}
    for sibling in SIBLINGS:
        if (
            tokenizer.family.name in sibling.families
            and spec.vocab_size in sibling.vocab_sizes
            and sibling.landmarks.items() <= control_ids.items()
            and count_weights(spec) >= LEAST_RATIO * sibling.num_weights
        ):
            return sibling
    return None
