"""The worker's model as vLLM serves it: makes sure that it is the same one, and asks it for tokens."""

import hashlib
import json
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from intarsia.errors import ConfigError, IntarsiaError, Unavailable
from intarsia_runtime.models.base import DecoderFamily
from intarsia_runtime.models.qwen2_vl.facts import Qwen2VL
from intarsia_runtime.tokenizers.base import Tokenizer
from intarsia_worker.engine.prompt import Prompt
from intarsia_worker.engine.sampler import Sampled
from intarsia_worker.engine.sequence import Slot
from intarsia_worker.vllm.routes import GridPrompts, Route, SplicedPrompts
from intarsia_worker.vllm.server import Json, VllmServer

GRAMMAR_FLAG = "--structured-outputs-config.backend guidance"

_PROBE_TEXT = "What colour is the cat in this picture? It is"
_PROBE_SAMPLING = {"max_tokens": 1, "temperature": 0, "repetition_penalty": 1, "logprobs": 5}
_PROBE_TOLERANCE = (
    0.5  # in a log probability; 16-bit logits move by an eighth with the batch that they are in
)


@dataclass(frozen=True)
class Listing:
    name: str
    source: str | None
    max_model_len: int


@dataclass(frozen=True)
class Reply:
    tokens: list[Sampled]
    cached_tokens: int = 0  # told at a stream's end, if vLLM has --enable-prompt-tokens-details


class ServedModel:
    def __init__(self, server: VllmServer, name: str, family: DecoderFamily, tokenizer: Tokenizer) -> None:
        if family.tiktoken_vocabulary:
            raise ConfigError(f"--backend vllm: vLLM no longer runs the first Qwen-VL, which {name} is")
        if not family.decoder.has_plain_attention:
            raise ConfigError(
                f"--backend vllm cannot run {family.name}, since vLLM would not know where its images are"
            )
        self.server = server
        self.listing = Listing(name, None, 0)  # as it was at the last check
        self._name, self._family = name, family
        table = _embedding_table(family)
        self.route: Route = (
            GridPrompts(family.merge) if isinstance(family, Qwen2VL) else SplicedPrompts(table)
        )
        self._probes = _probes(family, tokenizer.encode_text(_PROBE_TEXT), table)

    async def find(self) -> Listing:
        """Raises ConfigError if vLLM does not list the model."""
        cards, checkpoint = await self.server.models(), self._family.checkpoint
        names = self._name, str(checkpoint.adapter_folder or checkpoint.folder)
        matches = (card for key in ("id", "root") for card in cards if card.get(key) in names)
        if not (card := next(matches, None)):
            raise ConfigError(
                f"vLLM at {self.server.url} serves {', '.join(each['id'] for each in cards)}, and not "
                f"{self._name}; if that is the same model, give vLLM --served-model-name {self._name}"
            )
        # An adapter is listed with no length of its own, after its base.
        return Listing(card["id"], card.get("root"), card["max_model_len"] or cards[0]["max_model_len"])

    async def check(self) -> None:
        """Raises ConfigError unless vLLM has this model's embedding table, and the flags that it needs."""
        self.listing = await self.find()
        as_tokens, as_embeddings = self._probes
        advice = f"it must serve {self._name}, with {self.route.flags}"
        expected = await self._probe(as_tokens, advice)
        if self._family.decoder.deepstack_layers and await self._has_no_tower():
            raise ConfigError(
                f"vLLM at {self.server.url} has left its tower out, and would crash on this model's "
                "embeddings; start it without --language-model-only, and with no --limit-mm-per-prompt of 0"
            )
        found = await self._probe(as_embeddings, advice)
        if not (_agrees(expected, found) and _agrees(found, expected)):
            raise ConfigError(
                f"vLLM at {self.server.url} has other weights, or ignores embeddings: a prompt gets "
                f"one answer as tokens and another as this model's embeddings; {advice}"
            )
        token_id = as_tokens.token_ids[0]
        held = {"structured_outputs": {"grammar": one_of([token_id])}}
        if (await self._probe(as_tokens, f"it needs {GRAMMAR_FLAG}", held)).token_id != token_id:
            raise ConfigError(
                f"vLLM at {self.server.url} does not hold an answer's first token to a grammar; "
                f"it needs {GRAMMAR_FLAG}, and no --reasoning-parser"
            )

    async def stream(self, prompt: Prompt, answer: Sequence[int], parameters: Json) -> AsyncGenerator[Reply]:
        """At least one token. The last reply comes once the connection is free for another request."""
        make_body = partial(self.route.body, self.listing.name, prompt, answer, parameters)
        last, cached_tokens, has_tokens = None, 0, False
        async with aclosing(self.server.stream(self.route.path, make_body)) as events:
            async for event in events:
                details = (event.get("usage") or {}).get("prompt_tokens_details") or {}
                cached_tokens = details.get("cached_tokens") or 0
                for choice in event["choices"]:
                    tokens = self.route.tokens(choice, parameters.get("logprobs"))
                    has_tokens = has_tokens or bool(tokens)
                    if choice.get("finish_reason") in ("stop", "length"):
                        last = tokens
                    elif tokens:
                        yield Reply(tokens)
        if last is None:
            raise Unavailable(f"vLLM at {self.server.url} broke an answer off")
        if not has_tokens:
            raise IntarsiaError("vLLM ended an answer and gave no token ids; it may be too old")
        yield Reply(last, cached_tokens)

    async def _has_no_tower(self) -> bool:
        """Sends an empty image. vLLM refuses that either way, but it counts images before it reads them."""
        image = {"type": "image_url", "url": "data:image/png;base64,"}
        body = {"token_ids": [0], "sampling_params": {"max_tokens": 1}, "content_parts": [image]}
        try:
            async with aclosing(self.server.stream(self.route.path, json.dumps(body).encode)) as events:
                await anext(events, None)
        except Unavailable:
            raise
        except IntarsiaError as error:
            return "At most 0 image" in error.message
        return False

    async def _probe(self, prompt: Prompt, advice: str, parameters: Json | None = None) -> Sampled:
        try:
            replies = [reply async for reply in self.stream(prompt, (), _PROBE_SAMPLING | (parameters or {}))]
        except Unavailable:
            raise
        except IntarsiaError as error:
            raise ConfigError(
                f"{self.server.url} failed a trial request; {advice}. {error.message}"
            ) from None
        return replies[0].tokens[0]


def one_of(token_ids: Sequence[int] | NDArray[Any]) -> str:
    """A grammar of one token from a sorted list. vLLM's `allowed_token_ids` takes only 1,024."""
    ids = np.asarray(token_ids)
    is_last = np.append(np.diff(ids) > 1, True)
    ranges = zip(ids[np.roll(is_last, 1)].tolist(), ids[is_last].tolist(), strict=True)
    return f"start: <[{','.join(f'{first}-{last}' for first, last in ranges)}]>"


def _embedding_table(family: DecoderFamily) -> NDArray[Any]:
    checkpoint = family.checkpoint
    checkpoint.require_tensors()
    names = (name for name in checkpoint.weight_map if name.endswith("embed_tokens.weight"))
    for _, table in checkpoint.tensors(tuple(names)):
        return table
    raise ConfigError(f"{checkpoint.folder} has no embed_tokens.weight")


def _probes(family: DecoderFamily, token_ids: list[int], table: NDArray[Any]) -> tuple[Prompt, Prompt]:
    """One text, twice. In the second, the last token is an image of one cell, which is placed like text."""
    rotary = family.rotary(len(token_ids), ())
    row = np.zeros((1, family.decoder.embedding_width), np.float32)
    row[0, : table.shape[1]] = table[token_ids[-1]]
    slot = Slot(len(token_ids) - 1, 1, hashlib.sha256(row.tobytes()).hexdigest())
    spliced = Prompt([*token_ids[:-1], token_ids[0]], [slot], rotary, {slot: row})
    return Prompt(token_ids, [], rotary), spliced


def _agrees(one: Sampled, other: Sampled) -> bool:
    """A token that the other does not list is at most as likely there as the last that it does."""
    listed, floor = dict(other.top), other.top[-1][1]
    gaps = (logprob - listed.get(token_id, floor) for token_id, logprob in one.top)
    return max(gaps) <= _PROBE_TOLERANCE and any(token_id in listed for token_id, _ in one.top)
