"""Random decoders of any shape, batches for them, and the same decoder in plain fp32 NumPy."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from intarsia_runtime.models.base import rope_frequencies
from intarsia_worker.runners.base import StepBatch
from testbed.random_decoder import llama_spec


class RandomDecoder:
    """The part of a DecoderFamily that a runner reads."""

    draft_layers = None

    def __init__(self, **shape):
        sizes = {"hidden_size": 128, "intermediate_size": 192, "num_layers": 2}
        heads = {"num_heads": 4, "num_kv_heads": 2, "head_size": 64}
        self.decoder = llama_spec(**sizes | heads | shape, max_positions=4096)
        self.checkpoint = SimpleNamespace(fingerprint=hashlib.sha256(Path(__file__).read_bytes()).hexdigest())

    def __reduce__(self):
        # The artifact's builder runs in a process that cannot import the tests.
        weights = list(self.decoder_weights())
        return SimpleNamespace, (), {"decoder": self.decoder, "decoder_weights": weights.copy}

    def decoder_roundings(self):
        return {}

    def decoder_weights(self):
        spec, random = self.decoder, np.random.default_rng(0)
        hidden, attention = spec.hidden_size, spec.attention

        def matrix(rows, columns, scale=1.0):
            return (random.standard_normal((rows, columns)) * scale / columns**0.5).astype(np.float32)

        def gains(size):
            return random.uniform(0.5, 1.5, size).astype(np.float32)

        yield "embed_tokens.weight", matrix(spec.vocab_size, hidden, hidden**0.5)
        yield "norm.weight", gains(hidden)
        if not spec.tied_head:
            yield "lm_head.weight", matrix(spec.vocab_size, hidden)
        for index, layer in enumerate(spec.layers):
            at, inner = f"layers.{index}.", layer.mlp.inner_size
            yield at + "input_layernorm.weight", gains(hidden)
            for part, heads in zip("qkv", attention.qkv_heads, strict=True):
                yield f"{at}self_attn.{part}_proj.weight", matrix(heads * attention.head_size, hidden)
                if attention.qkv_bias:
                    yield f"{at}self_attn.{part}_proj.bias", gains(heads * attention.head_size) - 1
                if attention.qk_norm and part != "v":
                    yield f"{at}self_attn.{part}_norm.weight", gains(attention.head_size)
            yield at + "self_attn.o_proj.weight", matrix(hidden, attention.num_heads * attention.head_size, 2)
            yield at + "mlp.gate_proj.weight", matrix(inner, hidden)
            yield at + "mlp.up_proj.weight", matrix(inner, hidden)
            yield at + "mlp.down_proj.weight", matrix(hidden, inner)
            yield at + "post_attention_layernorm.weight", gains(hidden)


@dataclass
class Prompt:
    token_ids: np.ndarray
    image_rows: np.ndarray
    image_values: np.ndarray
    angles: np.ndarray
    query_scales: np.ndarray
    blocks: np.ndarray


def random_prompt(spec, length, seed, blocks):
    random = np.random.default_rng(seed)
    rows = np.flatnonzero(random.random(length) < 0.3)
    return Prompt(
        random.integers(spec.vocab_size, size=length),
        rows,
        random.standard_normal((len(rows), spec.embedding_width), np.float32),
        np.arange(length, dtype=np.float32)[:, None] * rope_frequencies(spec.rope_base, spec.rotary_size),
        random.uniform(0.7, 1.5, length).astype(np.float32),
        random.permutation(blocks),
    )


def batch_of(*chunks):
    """A batch of (prompt, start, stop) chunks that wants every token's logits."""
    starts = np.cumsum([0, *(stop - start for _, start, stop in chunks)], dtype=np.int32)
    blocks = [prompt.blocks[: -(-stop // 16)] for prompt, _, stop in chunks]
    splice_rows, splice_values = [], []
    for (prompt, start, stop), offset in zip(chunks, starts, strict=False):
        inside = (prompt.image_rows >= start) & (prompt.image_rows < stop)
        splice_rows.append(prompt.image_rows[inside] - start + offset)
        splice_values.append(prompt.image_values[inside])

    def joined(field):
        return np.concatenate([getattr(prompt, field)[start:stop] for prompt, start, stop in chunks])

    return StepBatch(
        token_ids=joined("token_ids").astype(np.int32),
        splice_rows=np.concatenate(splice_rows).astype(np.int32),
        splice_values=np.concatenate(splice_values),
        positions=np.zeros((1, starts[-1]), np.int32),
        rope_angles=joined("angles"),
        query_scales=joined("query_scales"),
        past_lens=np.array([start for _, start, _ in chunks], np.int32),
        token_starts=starts,
        block_ids=np.concatenate(blocks).astype(np.int32),
        block_starts=np.cumsum([0, *map(len, blocks)], dtype=np.int32),
        logit_rows=np.arange(starts[-1], dtype=np.int32),
    )


def reference_logits(family, prompt):
    spec, weights, length = family.decoder, dict(family.decoder_weights()), len(prompt.token_ids)
    size, half, attention = spec.hidden_size, spec.rotary_size // 2, spec.attention
    cos, sin = np.cos(prompt.angles), np.sin(prompt.angles)

    def norm(kind, rows, name):
        return rows / np.sqrt((rows**2).mean(-1, keepdims=True) + kind.eps) * weights[f"{name}.weight"]

    def linear(rows, name):
        return rows @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def heads(rows, name):
        rows = linear(rows, f"{name}_proj").reshape(length, -1, attention.head_size).transpose(1, 0, 2)
        if not name.endswith("v"):
            rows = norm(attention.qk_norm, rows, f"{name}_norm") if attention.qk_norm else rows
            low, high = rows[..., :half], rows[..., half:]
            rows = np.concatenate([low * cos - high * sin, high * cos + low * sin], -1)
        return rows.repeat(attention.num_heads // len(rows), 0)

    hidden = weights["embed_tokens.weight"][prompt.token_ids]
    hidden[prompt.image_rows] = prompt.image_values[:, :size]
    for index, layer in enumerate(spec.layers):
        at = f"layers.{index}."
        normed = norm(layer.mixer_norm, hidden, at + "input_layernorm")
        q, k, v = (heads(normed, f"{at}self_attn.{part}") for part in "qkv")
        scores = q * prompt.query_scales[:, None] @ k.transpose(0, 2, 1) / attention.head_size**0.5
        scores = np.where(np.tri(length, dtype=bool), scores, -np.inf)
        scores = np.exp(scores - scores.max(-1, keepdims=True))
        attended = (scores / scores.sum(-1, keepdims=True) @ v).transpose(1, 0, 2).reshape(length, -1)
        hidden += linear(attended, at + "self_attn.o_proj")
        normed = norm(layer.mlp_norm, hidden, at + "post_attention_layernorm")
        gate = linear(normed, at + "mlp.gate_proj")
        hidden += linear(
            gate / (1 + np.exp(-gate)) * linear(normed, at + "mlp.up_proj"), at + "mlp.down_proj"
        )
        if index < spec.deepstack_layers:
            hidden[prompt.image_rows] += prompt.image_values[:, (index + 1) * size : (index + 2) * size]
    return linear(norm(spec.norm, hidden, "norm"), "embed_tokens" if spec.tied_head else "lm_head")


def row_errors(actual, expected):
    return np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1)


def worst_row_error(actual, expected):
    return row_errors(actual, expected).max()
