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


_SMOL = {"<|im_start|>": 1, "<|im_end|>": 2, "<repo_name>": 3}, range(49152, 49281)
_QWEN = {"<|endoftext|>": 151643, "<|im_start|>": 151644}, range(151646, 152065)
SIBLINGS = (
    Sibling("HuggingFaceTB/SmolLM2-135M-Instruct", 135_000_000, *_SMOL, ("llama",)),
    # Even without the picture, it guesses a larger SmolVLM's words better than the text model does.
    Sibling("HuggingFaceTB/SmolVLM-256M-Instruct", 163_000_000, *_SMOL, ("idefics3",)),
    Sibling("Qwen/Qwen2.5-0.5B-Instruct", 494_000_000, *_QWEN, ("qwen2", "qwen2_vl", "qwen2_5_vl")),
    Sibling("Qwen/Qwen3-0.6B", 596_000_000, *_QWEN, ("qwen3", "qwen3_vl")),
)

# By the width of the Gemma 4 that each was trained with. They cost so little that even a mixture may gain.
_ASSISTANTS = {
    width: Sibling(f"google/gemma-4-{size}-it-assistant", weights, {}, range(262144, 262145), ("gemma4",))
    for width, size, weights in (
        (1536, "E2B", 78_000_000),
        (2560, "E4B", 79_000_000),
        (2816, "26B-A4B", 420_000_000),
        (5376, "31B", 470_000_000),
    )
}


def count_weights(spec: DecoderSpec) -> int:
    return sum(map(math.prod, weight_shapes(spec).values()))


def sibling_of(spec: DecoderSpec, tokenizer: Tokenizer) -> Sibling | None:
    """No whole model drafts for a mixture of experts, in which each further row reads further weights."""
    assistant = _ASSISTANTS.get(spec.hidden_size)
    if assistant and tokenizer.family.name in assistant.families and spec.vocab_size in assistant.vocab_sizes:
        return assistant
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
