"""Requests for an engine, made as a worker makes them, with random embeddings for images."""

import asyncio
import json
import os
from contextlib import asynccontextmanager
from dataclasses import replace

import numpy as np
import pytest

from intarsia.jobs.results import Result
from intarsia.settings import load_settings
from intarsia.telemetry.metrics import Metrics
from intarsia.v1.common_pb2 import DETAIL_LOW
from intarsia.v1.jobs_pb2 import Event, Job
from intarsia.v1.vision_pb2 import ImageLayout
from intarsia_runtime.models import load_family
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_worker.engine.prompt import Prompt
from intarsia_worker.engine.protocol import Request
from intarsia_worker.engine.sequence import Slot
from intarsia_worker.jobs.shaping import answer_shape
from intarsia_worker.text.answer_grammar import answer_grammar
from intarsia_worker.text.grammar import Grammar, grammar_tokenizer
from intarsia_worker.text.renderer import PromptRenderer
from intarsia_worker.vllm.engine import VllmEngine

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "size": {"enum": ["small", "large"]},
        "count": {"type": "integer", "minimum": 10, "maximum": 999},
    },
    "required": ["name", "size", "count"],
    "additionalProperties": False,
}
KEY = "sesame"

needs_vllm = pytest.mark.skipif(
    not os.environ.get("PEERS"),  # only on request, since each start of vLLM is slow
    reason="needs vLLM in $PEERS/vllm; benchmarks/README.md says how to install it",
)


class Model:
    def __init__(self, folder):
        self.name = str(folder)
        self.family = load_family(load_settings(model=self.name))
        self.tokenizer = load_tokenizer(self.family)
        self._renderer = PromptRenderer(self.family, self.tokenizer, 4096)

    def id_of(self, text):
        control = self.tokenizer.control_tokens.get(text)
        (token_id,) = [control.id] if control else self.tokenizer.encode_text(text)
        return token_id

    @asynccontextmanager
    async def engine(self, url, **values):
        """Running. Its `running` is the task."""
        settings = load_settings(model=self.name, backend="vllm", engine_url=url, **values)
        async with VllmEngine.open(self.family, self.tokenizer, settings, Metrics()) as engine:
            engine.running = asyncio.create_task(engine.run())
            try:
                yield engine
            finally:
                engine.running.cancel()
                await asyncio.wait([engine.running])

    def request(self, images=((128, 64), (64, 96)), chat=None, begun="", **sampling):
        """Greedy, unless `sampling` says otherwise. `images` are sizes, and `begun` is JSON to go on from."""
        messages = [{"role": "user", "parts": [{"text": "What is this?"}]}]
        sampling = {"max_tokens": 24, "seed": 1} | sampling
        if think := self.tokenizer.control_tokens.get("<think>"):  # only when the prompt opens a thought
            sampling["logit_bias"] = {think.id: -100} | sampling.get("logit_bias", {})
        job = Job(id="job", chat={"messages": messages} | (chat or {}), sampling=sampling)
        prompt = self._prompt(self._renderer.render(job.chat)[0], images)
        shape = answer_shape(job, prompt.token_ids, self.tokenizer, self._renderer.template)
        grammar = None if begun else answer_grammar(shape, self.tokenizer)
        if not grammar and (schema := job.sampling.json_schema):
            grammar = Grammar.from_json_schema(schema, grammar_tokenizer(self.tokenizer), begun)
        choices = dict.fromkeys(range(job.sampling.n or 1), ())
        return Request(
            prompt, job.sampling, grammar, choices, True, print, shape=None if shape.is_plain else shape
        )

    def _prompt(self, text_ids, sizes):
        token_ids, embeddings, layouts = text_ids[:3], {}, []
        for size in sizes:
            plan = self.family.plan_image(*size, DETAIL_LOW, 0)
            (piece,) = plan.pieces
            slot = Slot(len(token_ids) + piece.offset, piece.rows, str(size), is_ready=True)
            shape = piece.rows, self.family.decoder.embedding_width
            embeddings[slot] = np.random.default_rng(size).standard_normal(shape, np.float32)
            rows, columns = plan.grid
            layouts.append(
                ImageLayout(grid_rows=rows, grid_columns=columns, pieces=[{"position": slot.position}])
            )
            token_ids += plan.token_ids
        token_ids += text_ids[3:]
        return Prompt(token_ids, list(embeddings), self.family.rotary(len(token_ids), layouts), embeddings)


class Run:
    """A request's progress, gathered as in a job's log."""

    def __init__(self, request, logged=None):
        choices = request.choices if logged is None else {0: logged}
        self.request = replace(request, choices=choices, on_progress=self._add)
        self.result, self.cached_tokens = Result("job"), 0
        self._ended = asyncio.get_running_loop().create_future()

    async def on(self, engine):
        """The result. Raises the error that the engine reports."""
        await engine.add(self.request)
        try:
            await asyncio.wait_for(self._ended, 300)
        finally:
            engine.abort(self.request)
        return self.result

    def _add(self, progress):
        assert not self._ended.done()
        if progress.error:
            self._ended.set_exception(progress.error)
            return
        self.result.add(Event(tokens=progress.tokens))
        self.cached_tokens = progress.cached_tokens
        if sum(bool(choice.finish_reason) for choice in self.result.choices) == len(self.request.choices):
            self._ended.set_result(None)


def tools(**options):
    return {"tools": [{"name": "count", "parameters": json.dumps(SCHEMA)}], **options}


async def until(condition, seconds=60):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.01)
