"""The built-in engine with its thread, asked with token ids."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass

from intarsia.settings import load_settings
from intarsia.telemetry.metrics import Metrics
from intarsia.v1.jobs_pb2 import Sampling, Tokens
from intarsia_runtime.models import load_family
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_worker.engine.paged import PagedEngine
from intarsia_worker.engine.prompt import Prompt
from intarsia_worker.engine.protocol import Request


@dataclass
class Reply:
    tokens: Tokens  # with log probabilities, so equal ones show equal bits
    cached: int = 0


class AskedEngine(PagedEngine):
    def prompt(self, token_ids, slots=()):
        return Prompt(list(token_ids), list(slots), self._family.rotary(len(token_ids), []))

    async def ask(self, prompt, begun=(), new_tokens=3, **fields):
        """`begun` is the start of its answer."""
        prompt = prompt if isinstance(prompt, Prompt) else self.prompt(prompt)
        reply, ended = Reply(Tokens()), asyncio.Event()

        def on_progress(progress):
            progress.tokens.ClearField("text")  # which a merge would not join
            reply.tokens.MergeFrom(progress.tokens)
            reply.cached = progress.cached_tokens
            if progress.tokens.finish_reason or progress.error:
                ended.set()

        sampling = Sampling(max_tokens=len(begun) + new_tokens, logprobs=2, ignore_eos=True)
        request = Request(
            prompt, sampling, None, {0: begun}, on_progress=on_progress, **{"is_live": True} | fields
        )
        try:
            await self.add(request)
            await ended.wait()
        finally:
            self.abort(request)
        return reply


@asynccontextmanager
async def running_engine(model, *arguments, **values):
    settings = load_settings(
        **{"model": str(model), "device": "cpu", "threads": 1, "kv_cache_mb": 64} | values
    )
    family = load_family(settings)
    engine = AskedEngine(family, load_tokenizer(family), settings, Metrics(), *arguments)
    task = asyncio.create_task(engine.run())
    try:
        yield engine
    finally:
        task.cancel()
        await asyncio.wait([task])


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)
