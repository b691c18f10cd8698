"""Decoders with random weights, their Transformers twins, and a driver that feeds any runner."""

import dataclasses
import hashlib
import itertools
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np

from intarsia_runtime.checkpoints.checkpoint import Rounding
from intarsia_runtime.models.base import DecoderSpec, rope_frequencies
from intarsia_runtime.models.layers import Attention, Layer, RmsNorm, SwiGlu
from intarsia_worker.runners.base import NO_SLOT, StateMoves, StepBatch


def llama_spec(
    hidden_size=96,
    intermediate_size=128,
    num_layers=3,
    num_heads=6,
    num_kv_heads=2,
    head_size=32,
    qkv_bias=False,
    qk_norm=False,
    max_positions=1024,
    **rest,
):
    """A decoder whose layers are all alike."""
    norm = RmsNorm(1e-5)
    attention = Attention(num_heads, num_kv_heads, head_size, qkv_bias, norm if qk_norm else None)
    layers = (Layer(norm, attention, norm, SwiGlu(intermediate_size)),) * num_layers
    return DecoderSpec(300, hidden_size, layers, norm, 10000.0, max_positions, **rest)


SPECS = {
    "grouped": llama_spec(),
    "biased": llama_spec(num_heads=2, qkv_bias=True),
    "deepstack": llama_spec(num_kv_heads=1, qk_norm=True, tied_head=True, deepstack_layers=2),
}


class RandomFamily:
    """What a runner needs of a family. Its weights are bfloat16, as real checkpoints' are."""

    draft_layers = None

    def __init__(self, spec):
        self.decoder = spec
        fingerprint = hashlib.sha256(Path(__file__).read_bytes()).hexdigest()
        self.checkpoint = SimpleNamespace(fingerprint=fingerprint, holds_only_ir=False)

    def decoder_roundings(self) -> dict[str, Rounding]:
        return {}

    def decoder_weights(self):
        spec, random = self.decoder, np.random.default_rng(0)
        hidden, inner, attention = spec.hidden_size, spec.layers[0].mlp.inner_size, spec.attention
        widths = {"q": attention.num_heads, "k": attention.num_kv_heads, "v": attention.num_kv_heads}
        layer = {f"self_attn.{p}_proj.weight": (n * attention.head_size, hidden) for p, n in widths.items()}
        if attention.qkv_bias:
            layer |= {f"self_attn.{p}_proj.bias": (n * attention.head_size,) for p, n in widths.items()}
        if attention.qk_norm:
            layer |= {f"self_attn.{p}_norm.weight": (attention.head_size,) for p in "qk"}
        layer |= {
            "self_attn.o_proj.weight": (hidden, attention.num_heads * attention.head_size),
            "input_layernorm.weight": (hidden,),
            "post_attention_layernorm.weight": (hidden,),
            "mlp.gate_proj.weight": (inner, hidden),
            "mlp.up_proj.weight": (inner, hidden),
            "mlp.down_proj.weight": (hidden, inner),
        }
        shapes = {
            f"layers.{i}.{name}": shape for i in range(len(spec.layers)) for name, shape in layer.items()
        }
        shapes |= {"embed_tokens.weight": (spec.vocab_size, hidden), "norm.weight": (hidden,)}
        if not spec.tied_head:
            shapes["lm_head.weight"] = (spec.vocab_size, hidden)
        for name in sorted(shapes):
            values = np.empty(shapes[name], ml_dtypes.bfloat16)
            for rows in np.array_split(values, 16):
                rows[:] = random.standard_normal(rows.shape, np.float32) * values.shape[-1] ** -0.5 + (
                    "norm" in name
                )
            yield name, values


@dataclasses.dataclass
class Stream:
    """A sequence's inputs. Its angles and query scales are irregular, so a runner must use those given."""

    token_ids: np.ndarray
    is_image: np.ndarray
    features: np.ndarray
    angles: np.ndarray
    scales: np.ndarray
    blocks: list = dataclasses.field(default_factory=list)
    past: int = 0
    state_slot: int = NO_SLOT  # has its recurrent state after `past` tokens
    saves: dict = dataclasses.field(default_factory=dict)  # a slot, by a count of tokens

    @classmethod
    def random(cls, spec, length, seed, image=range(0)):
        random = np.random.default_rng(seed)
        positions = np.arange(length)[:, None] + random.integers(0, 4, (length, spec.rotary_size // 2))
        return cls(
            random.integers(0, spec.vocab_size, length, np.int32),
            np.isin(np.arange(length), image),
            random.standard_normal((length, spec.embedding_width), np.float32) / 4,
            positions.astype(np.float32) * rope_frequencies(spec.rope_base, spec.rotary_size),
            random.uniform(1, 1.5, length).astype(np.float32),
        )

    def continued_by(self, other, after):
        """This stream's first `after` tokens and then the rest of `other`, with nothing computed."""
        pairs = zip(dataclasses.astuple(self)[:5], dataclasses.astuple(other)[:5], strict=True)
        return Stream(*(np.concatenate((own[:after], rest[after:])) for own, rest in pairs))


class Driver:
    """Hands out a runner's blocks in a scattered order, and makes its batches."""

    def __init__(self, runner, most_blocks=256):
        self.runner = runner
        self.free = np.random.default_rng(1).permutation(min(runner.num_blocks, most_blocks)).tolist()
        self._own_slots = {}

    def _moves(self, chunks):
        """A stream's state goes where its `saves` say, or else to a slot of its own after the chunk."""
        sources, saves = [stream.state_slot for stream, _ in chunks], []
        for stream, count in chunks:
            ends = range(stream.past + 1, stream.past + count + 1)
            if not stream.saves:
                slot = self._own_slots.setdefault(id(stream), (len(self._own_slots), stream))[0]
                stream.saves = {ends[-1]: slot}
            saves += [stream.saves.get(end, NO_SLOT) for end in ends]
            stream.state_slot, stream.saves = stream.saves[max(stream.saves)], {}
        return StateMoves(np.array(sources, np.int32), np.array(saves, np.int32))

    def batch(self, *chunks, logit_rows=None):
        """Each chunk is (stream, tokens). The streams advance."""
        states = self._moves(chunks) if self.runner.num_states else None
        windows, tables = [], []
        for stream, count in chunks:
            windows.append((stream, slice(stream.past, stream.past + count)))
            stream.past += count
            needed = -(-stream.past // self.runner.block_size)
            stream.blocks += [self.free.pop() for _ in range(needed - len(stream.blocks))]
            tables.append(stream.blocks[:needed])

        def joined(field):
            return np.concatenate([getattr(stream, field)[window] for stream, window in windows])

        def ints(values):
            return np.array(list(values), np.int32)

        is_image = joined("is_image")
        return StepBatch(
            token_ids=joined("token_ids"),
            splice_rows=ints(np.flatnonzero(is_image)),
            splice_values=joined("features")[is_image],
            positions=ints(index for _, window in windows for index in range(window.start, window.stop))[
                None
            ],
            rope_angles=joined("angles"),
            query_scales=joined("scales"),
            past_lens=ints(window.start for _, window in windows),
            token_starts=ints(itertools.accumulate((count for _, count in chunks), initial=0)),
            block_ids=ints(itertools.chain(*tables)),
            block_starts=ints(itertools.accumulate(map(len, tables), initial=0)),
            logit_rows=ints(range(len(is_image)) if logit_rows is None else logit_rows),
            states=states,
            splice_ends=ints(
                index + np.argmin([*stream.is_image[index:], False])
                for stream, window in windows
                for index in range(window.start, window.stop)
                if stream.is_image[index]
            ),
        )

    def run(self, *chunks, logit_rows=None):
        return self.runner.logits(self.batch(*chunks, logit_rows=logit_rows)).copy()


def transformers_twin(family):
    import torch
    import transformers

    spec, attention = family.decoder, family.decoder.attention
    kind = "qwen3" if attention.qk_norm else "qwen2" if attention.qkv_bias else "llama"
    config = transformers.AutoConfig.for_model(
        kind,
        vocab_size=spec.vocab_size,
        hidden_size=spec.hidden_size,
        intermediate_size=spec.layers[0].mlp.inner_size,
        num_hidden_layers=len(spec.layers),
        num_attention_heads=attention.num_heads,
        num_key_value_heads=attention.num_kv_heads,
        head_dim=attention.head_size,
        rms_norm_eps=spec.norm.eps,
        tie_word_embeddings=False,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    weights = {name: torch.from_numpy(array.astype(np.float32)) for name, array in family.decoder_weights()}
    head = weights.pop("lm_head.weight", weights["embed_tokens.weight"])
    model.load_state_dict({"lm_head.weight": head, **{f"model.{name}": w for name, w in weights.items()}})
    return model


def reference_logits(twin, stream):
    """Transformers' logits for every token, in one pass with no cache."""
    import torch

    hidden = twin.config.hidden_size
    angles = torch.from_numpy(np.tile(stream.angles, 2))[None]
    given = torch.from_numpy(stream.features * stream.is_image[:, None]).split(hidden, dim=1)
    scales = torch.from_numpy(stream.scales)

    def scale(module, arguments, queries):  # scaling commutes with the rotation
        return queries * scales.view(1, -1, *[1] * (queries.ndim - 2))

    hooks = [twin.model.rotary_emb.register_forward_hook(lambda *_: (angles.cos(), angles.sin()))]
    for layer in twin.model.layers:
        hooks.append(getattr(layer.self_attn, "q_norm", layer.self_attn.q_proj).register_forward_hook(scale))
    for layer, added in zip(twin.model.layers, given[1:], strict=False):
        hooks.append(layer.register_forward_hook(lambda module, arguments, out, added=added: out + added))
    with torch.no_grad():
        embeds = twin.model.embed_tokens(torch.from_numpy(stream.token_ids))
        embeds = torch.where(torch.from_numpy(stream.is_image)[:, None], given[0], embeds)
        logits = twin(inputs_embeds=embeds[None], use_cache=False).logits[0].numpy()
    for hook in hooks:
        hook.remove()
    return logits
