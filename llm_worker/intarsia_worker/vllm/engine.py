"""Runs requests on a vLLM server, and gives them up while that is down."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import NoReturn, Self

from intarsia.errors import ConfigError, IntarsiaError, InvalidRequest, Unavailable
from intarsia.settings import Settings
from intarsia.telemetry.metrics import Metrics
from intarsia.v1.jobs_pb2 import Tokens
from intarsia_runtime.models.base import DecoderFamily
from intarsia_runtime.tokenizers.base import Tokenizer
from intarsia_worker.engine.generation import generations_of
from intarsia_worker.engine.paged import (
    BASE_INTERVAL_SECONDS,
    INTERVAL_SECONDS_PER_STREAM,
    MAX_INTERVAL_SECONDS,
)
from intarsia_worker.engine.prompt import Prompt
from intarsia_worker.engine.protocol import Limits, Progress, Request
from intarsia_worker.engine.sampler import Sampled
from intarsia_worker.vllm.choice import MAX_BIASES, ChoiceRun
from intarsia_worker.vllm.model import ServedModel
from intarsia_worker.vllm.server import VllmServer

log = logging.getLogger(__name__)

WATCH_SECONDS = 0.5  # far less than vLLM takes to start, so no restart goes unnoticed


class VllmEngine:
    @classmethod
    @asynccontextmanager
    async def open(
        cls, family: DecoderFamily, tokenizer: Tokenizer, settings: Settings, metrics: Metrics
    ) -> AsyncIterator[Self]:
        """Raises ConfigError for the wrong server, and Unavailable for none."""
        if not settings.engine_url:
            raise ConfigError("--backend vllm needs --engine-url, the address of a vLLM server")
        async with aclosing(VllmServer(settings.engine_url, settings.engine_api_key)) as server:
            model = ServedModel(server, settings.model, family, tokenizer)
            await _check(model, settings.max_model_len, settings)
            yield cls(model, family, tokenizer, settings, metrics)

    def __init__(
        self,
        model: ServedModel,
        family: DecoderFamily,
        tokenizer: Tokenizer,
        settings: Settings,
        metrics: Metrics,
    ) -> None:
        max_model_len = settings.max_model_len or model.listing.max_model_len
        self.limits = Limits("vllm", "external", "external", max_model_len)
        self._model, self._family, self._tokenizer = model, family, tokenizer
        self._settings, self._metrics = settings, metrics
        self._tasks: dict[Request, asyncio.Task[None]] = {}
        self._at_server: set[Request] = set()  # the others still wait for their images
        self._unsent: dict[ChoiceRun, None] = {}
        self._is_checked = True  # since the server last failed

    async def add(self, request: Request) -> None:
        self._model.route.check(request.prompt, request.sampling)
        if len(request.sampling.logit_bias) > MAX_BIASES:
            raise InvalidRequest(
                f"--backend vllm takes a logit_bias of at most {MAX_BIASES} ids", "logit_bias"
            )
        choices = await asyncio.to_thread(self._choices_of, request)
        if not self._is_checked:
            raise Unavailable(f"vLLM at {self._model.server.url} is down")
        self._tasks[request] = asyncio.create_task(self._serve(request, choices))

    def abort(self, request: Request) -> None:
        self._at_server.discard(request)
        if task := self._tasks.pop(request, None):
            task.cancel()

    def expect(self, prompt: Prompt, token_ids: list[int]) -> None:
        """The server does not say when it is idle, so nothing is computed ahead."""

    def has_capacity(self, is_live: bool) -> bool:
        """vLLM queues what it has no memory for, so only --max-sequences limits what it is sent."""
        return self._is_checked

    async def run(self) -> NoReturn:
        """Raises ConfigError if the server comes back as one that the start would have refused."""
        try:
            while True:
                try:
                    await self._watch()
                except Unavailable as error:
                    self._give_up_all(error)
                await self._wait_for_server()
        except ConfigError as error:
            self._give_up_all(Unavailable(error.message))
            raise

    def _choices_of(self, request: Request) -> list[ChoiceRun]:
        family = self._family
        vocabulary = family.decoder.vocab_size, family.stop_token_ids
        generations = generations_of(
            request, self._tokenizer, self.limits.max_model_len, family.stop_token_ids
        )
        return [ChoiceRun(self._model, request, each, *vocabulary, self._accept) for each in generations]

    async def _serve(self, request: Request, choices: list[ChoiceRun]) -> None:
        filled = asyncio.Event()
        request.prompt.on_fill = filled.set
        while not all(slot.is_ready for slot in request.prompt.slots):
            await filled.wait()
            filled.clear()
        self._at_server.add(request)
        try:
            async with asyncio.TaskGroup() as tasks:
                for choice in choices:
                    tasks.create_task(choice.run())
        except ExceptionGroup as group:
            error = group.exceptions[0]
            if not isinstance(error, IntarsiaError):
                log.error("a request to vLLM failed", exc_info=error)
                error = IntarsiaError(f"the worker failed on this job ({type(error).__name__}); see its log")
            if isinstance(error, Unavailable):
                self._distrust(error)
            self._fail(request, error)

    def _accept(self, choice: ChoiceRun, sampled: Sampled) -> None:
        generation, previous_token_at = choice.generation, choice.generation.last_token_at
        generation.accept(sampled)
        self._metrics.count("generated_tokens")
        if previous_token_at:
            self._metrics.observe("token_gap_seconds", generation.last_token_at - previous_token_at)
        if generation.is_over or not previous_token_at:
            self._send(choice)
            return
        if not self._unsent:
            interval = BASE_INTERVAL_SECONDS + INTERVAL_SECONDS_PER_STREAM * self._model.server.num_streams
            asyncio.get_running_loop().call_later(min(interval, MAX_INTERVAL_SECONDS), self._send_all)
        self._unsent[choice] = None

    def _send(self, choice: ChoiceRun) -> None:
        self._unsent.pop(choice, None)
        if choice.request in self._tasks:
            choice.request.on_progress(Progress(choice.generation.take_unsent(), None, choice.cached_tokens))

    def _send_all(self) -> None:
        for choice in list(self._unsent):
            self._send(choice)

    def _fail(self, request: Request, error: IntarsiaError) -> None:
        self._send_all()
        if request in self._tasks:
            lost_server = isinstance(error, Unavailable) and request in self._at_server
            self.abort(request)
            request.on_progress(Progress(Tokens(), error, lost_server=lost_server))

    def _distrust(self, error: Unavailable) -> None:
        if self._is_checked:
            log.warning("taking no jobs for now: %s", error)
        self._is_checked = False

    def _give_up_all(self, error: Unavailable) -> None:
        self._distrust(error)
        for request in list(self._tasks):
            self._fail(request, error)

    async def _watch(self) -> None:
        """Returns once the server must be checked again. Raises Unavailable if it is down or hangs."""
        server, timeout_seconds = self._model.server, self._settings.engine_timeout_seconds
        ticks, seen = 0, -1  # not time, so that a pause of this process is not taken for a hang
        while self._is_checked:
            await asyncio.sleep(WATCH_SECONDS)
            if await self._model.find() != self._model.listing:
                raise Unavailable(f"vLLM at {server.url} has changed")
            ticks = ticks + 1 if server.num_streams and server.num_chunks == seen else 0
            seen = server.num_chunks
            if ticks * WATCH_SECONDS >= timeout_seconds:
                raise _hung(self._model, timeout_seconds)

    async def _wait_for_server(self) -> None:
        while not self._is_checked:
            try:
                await _check(self._model, self.limits.max_model_len, self._settings)
            except Unavailable as error:
                self._give_up_all(error)
                await asyncio.sleep(WATCH_SECONDS)
            else:
                log.info("vLLM at %s is back", self._model.server.url)
                self._is_checked = True


async def _check(model: ServedModel, max_model_len: int | None, settings: Settings) -> None:
    try:
        async with asyncio.timeout(settings.engine_timeout_seconds):
            await model.check()
    except TimeoutError:
        raise _hung(model, settings.engine_timeout_seconds) from None
    if (max_model_len or 0) > model.listing.max_model_len:
        raise ConfigError(
            f"vLLM at {model.server.url} has a --max-model-len of {model.listing.max_model_len}, "
            f"and this worker's is {max_model_len}"
        )


def _hung(model: ServedModel, seconds: float) -> Unavailable:
    return Unavailable(
        f"vLLM at {model.server.url} made no token in {seconds:g} s (--engine-timeout-seconds)"
    )
