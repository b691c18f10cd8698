"""One claimed job, from its stored bytes to its final event."""

import asyncio
import hashlib
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass

from intarsia.errors import IntarsiaError, InvalidRequest, Unavailable, prompt_too_long
from intarsia.job_formats import parse_stored
from intarsia.jobs import validate_job
from intarsia.metrics import Metrics
from intarsia.models.base import Family
from intarsia.queue.consumer import Lease
from intarsia.results import Result
from intarsia.rpc import error_message
from intarsia.settings import Settings
from intarsia.spans import find_spans
from intarsia.store import EmbeddingStore
from intarsia.v1.common_pb2 import PRIORITY_BATCH, ImageSource
from intarsia.v1.jobs_pb2 import Event, Final, Job, Started, Timeline
from intarsia.v1.vision_pb2 import ImageLayout, Layout, ResolveRequest
from intarsia.vision_pool import VisionPool
from intarsia_worker.engine_thread import EngineThread, Progress
from intarsia_worker.generation import Generation
from intarsia_worker.given_embeddings import load_given_embeddings
from intarsia_worker.grammar import Grammar
from intarsia_worker.image_feed import ImageFeed, content_hashes, pin_content
from intarsia_worker.lease_keeper import LeaseKeeper
from intarsia_worker.prompt import PromptRenderer
from intarsia_worker.sequence import Slot
from intarsia_worker.splice import Prompt
from intarsia_worker.tokenizer import Tokenizer

log = logging.getLogger(__name__)

REQUEUE_DELAY_SECONDS = 1.0
INLINE_RENDER_BYTES = 4096  # a shorter chat takes less time than the hop to a thread


@dataclass(frozen=True)
class Services:
    """What all of a worker's jobs share."""

    settings: Settings
    family: Family
    tokenizer: Tokenizer
    renderer: PromptRenderer
    engine: EngineThread
    keeper: LeaseKeeper
    vision: VisionPool
    store: EmbeddingStore
    metrics: Metrics


class JobRun:
    def __init__(self, lease: Lease, services: Services) -> None:
        self.lease = lease
        self.awaits_images = False
        self.has_progressed = False  # a token was generated here
        self.job = Job()
        self._services = services
        self._log = logging.LoggerAdapter(log, {"job_id": lease.job_id})
        self._result = Result(lease.job_id)
        self._started: Started | None = None
        self._grammar: Grammar | None = None
        self._generations: list[Generation] = []
        self._num_unfinished = 0
        self._ended: asyncio.Future[IntarsiaError | None] = asyncio.get_running_loop().create_future()
        self._timeline = Timeline(queue_seconds=lease.age_seconds, backend=services.engine.engine.runner.name)
        self._claimed_at = self._ready_at = time.monotonic()
        try:
            self._read_stored()
        except IntarsiaError as error:
            self._ended.set_result(error)

    @property
    def is_live(self) -> bool:
        return self.job.priority != PRIORITY_BATCH

    @property
    def num_choices(self) -> int:
        return self.job.sampling.n or 1

    async def run(self, may_hold: Callable[[], bool]) -> None:
        """Ends by finishing the job or handing it over.

        `may_hold` says whether the worker has room to keep a job that no vision service will take.
        """
        try:
            if not self._ended.done():
                await self._start(may_hold)
            self._finish(await self._ended)
        except Unavailable as error:
            self._log.debug("back to the queue: %s", error)
            self._services.keeper.hand_over(self.lease, REQUEUE_DELAY_SECONDS)
        except IntarsiaError as error:
            self._finish(error)
        except Exception as error:
            self._log.exception("the job failed")
            self._finish(
                IntarsiaError(f"the worker failed on this job ({type(error).__name__}); see its log")
            )
        finally:
            for generation in self._generations:
                self._services.engine.remove(generation)

    def _read_stored(self) -> None:
        self.job = parse_stored(Job, self.lease.payload)
        validate_job(self.job)
        if self.job.model != self._services.settings.model:
            raise InvalidRequest(f"the job is for {self.job.model!r}, but is in another model's queue")
        if not self.job.sampling.HasField("seed"):
            self.job.sampling.seed = int.from_bytes(hashlib.sha256(self.lease.job_id.encode()).digest()[:7])
        for data in self.lease.events:
            event = parse_stored(Event, data)
            self._result.add(event)
            if event.HasField("started"):
                self._started = event.started

    async def _start(self, may_hold: Callable[[], bool]) -> None:
        services, sampling = self._services, self.job.sampling
        if self._started:
            services.metrics.count("resumptions")
            self._log.info("resuming after %d tokens", self._result.usage.completion_tokens)
        self._check_ids(sampling.logit_bias, "logit_bias")
        self._check_ids(sampling.stop_token_ids, "stop_token_ids")
        if sampling.json_schema:
            self._grammar = await asyncio.to_thread(
                lambda: Grammar.from_json_schema(sampling.json_schema, services.tokenizer.grammar_tokenizer())
            )
        token_ids, sources = await self._token_stream()
        given = self.job.tokens.embeddings
        # Given embeddings may overwrite a span of Qwen-VL's own ids, which then names no image.
        if not given and find_spans(token_ids, services.family.span_start_id):
            await self._start_with_images(token_ids, sources, may_hold)
            return
        width = services.family.decoder.embedding_width
        embeddings = await load_given_embeddings(given, len(token_ids), width, services.store)
        prompt = self._prompt(token_ids, list(embeddings), [])
        for slot, embedding in embeddings.items():
            prompt.fill(slot, embedding)
        self._ready_at = time.monotonic()
        await self._generate(prompt, [])

    async def _token_stream(self) -> tuple[list[int], list[ImageSource]]:
        if not self.job.HasField("chat"):
            return list(self.job.tokens.ids), list(self.job.tokens.images)
        if len(self.lease.payload) <= INLINE_RENDER_BYTES:
            return self._services.renderer.render(self.job.chat)
        return await asyncio.to_thread(self._services.renderer.render, self.job.chat)

    async def _start_with_images(
        self, token_ids: list[int], sources: list[ImageSource], may_hold: Callable[[], bool]
    ) -> None:
        services, timeline = self._services, self._timeline
        request = ResolveRequest(
            model=self.job.model,
            token_ids=token_ids,
            images=sources,
            job_id=self.lease.job_id,
            priority=self.job.priority,
            max_prompt_tokens=services.engine.engine.max_model_len - 1,
        )
        if self._started:
            pin_content(request, list(self._started.content_hashes))
        feed = ImageFeed(services.vision, services.store, request, services.family.decoder.embedding_width)

        def may_wait(waited: float) -> bool:
            # A suspect is not left idle here, where another job's crash would cost it a try.
            return waited < services.settings.image_wait_seconds and not self.lease.tries and may_hold()

        self.awaits_images, in_tower = True, 0
        try:
            async with aclosing(feed.replies(may_wait)) as replies:
                async for reply in replies:
                    if isinstance(reply, Layout):
                        pieces = [piece for image in reply.images for piece in image.pieces]
                        slots = [Slot(piece.position, piece.rows, piece.key) for piece in pieces]
                        prompt = self._prompt(list(reply.token_ids), slots, list(reply.images))
                        timeline.encoder, timeline.pieces = reply.encoder, len(slots)
                        timeline.fetch_seconds = time.monotonic() - self._claimed_at
                        in_tower = int(self.is_live)
                        services.engine.live_jobs_in_tower += in_tower
                        await self._generate(prompt, content_hashes(reply))
                    else:
                        prompt.fill(prompt.slots[reply.index], reply.embedding)
                        timeline.cached_pieces += reply.was_cached
                        services.engine.wake()
                        self._ready_at = time.monotonic()
        finally:
            self.awaits_images = False
            services.engine.live_jobs_in_tower -= in_tower
        timeline.encode_seconds = self._ready_at - self._claimed_at - timeline.fetch_seconds

    def _prompt(self, token_ids: list[int], slots: list[Slot], images: list[ImageLayout]) -> Prompt:
        limit = self._services.engine.engine.max_model_len - 1
        if len(token_ids) > limit:
            raise prompt_too_long(len(token_ids), limit)
        if not token_ids:
            raise InvalidRequest("the prompt has no tokens")
        self._check_ids(token_ids, "token_ids")
        return Prompt(token_ids, slots, self._services.family.rotary(len(token_ids), images))

    def _check_ids(self, token_ids: Iterable[int], param: str) -> None:
        size = self._services.family.decoder.vocab_size
        for token_id in token_ids:
            if not 0 <= token_id < size:
                raise InvalidRequest(
                    f"{param} holds {token_id}, and the model's ids are 0 to {size - 1}", param
                )

    async def _generate(self, prompt: Prompt, hashes: list[str]) -> None:
        if self._started is None:
            image_tokens = sum(slot.rows for slot in prompt.slots)
            started = Started(
                prompt_tokens=len(prompt.token_ids), image_tokens=image_tokens, content_hashes=hashes
            )
            self._append(Event(started=started))
        elif self._started.prompt_tokens != len(prompt.token_ids):
            raise IntarsiaError("the job cannot go on: this worker gives its prompt another length")
        if self._result.choices:  # replaying a long answer must not hold up lease renewal
            self._generations = await asyncio.to_thread(self._unfinished_generations, prompt)
        else:
            self._generations = self._unfinished_generations(prompt)
        self._num_unfinished = len(self._generations)
        for generation in self._generations:
            self._services.engine.add(generation, self._on_progress)
        if not self._generations:
            self._ended.set_result(None)

    def _unfinished_generations(self, prompt: Prompt) -> list[Generation]:
        services, logged = self._services, self._result.choices
        max_model_len, generations = services.engine.engine.max_model_len, []
        for choice in range(self.num_choices):
            if choice < len(logged) and logged[choice].finish_reason:
                continue
            generation = Generation(
                prompt,
                self.job.sampling,
                services.tokenizer,
                max_total_tokens=max_model_len,
                stop_token_ids=services.family.stop_token_ids,
                choice=choice,
                grammar=self._grammar and self._grammar.copy(),
                is_live=self.is_live,
            )
            generation.replay(logged[choice].token_ids if choice < len(logged) else ())
            if generation.is_over:  # the last owner had a longer context
                raise prompt_too_long(len(generation.sequence.token_ids), max_model_len - 1)
            generations.append(generation)
        return generations

    def _on_progress(self, progress: Progress) -> None:
        if self._ended.done():
            return
        if progress.tokens.token_ids:
            self.has_progressed = True
            if not self._result.choices:
                waited = self.lease.age_seconds + time.monotonic() - self._claimed_at
                self._services.metrics.observe("time_to_first_token_seconds", waited)
            self._append(Event(tokens=progress.tokens))
        self._num_unfinished -= bool(progress.tokens.finish_reason)
        if progress.error or not self._num_unfinished:
            self._ended.set_result(progress.error)

    def _append(self, event: Event) -> None:
        self._result.add(event)
        self._services.keeper.append(self.lease, event)

    def _finish(self, error: IntarsiaError | None) -> None:
        usage, timeline, metrics = self._result.usage, self._timeline, self._services.metrics
        if self._generations:
            usage.cached_tokens = min(self._generations[0].sequence.num_cached_tokens, usage.prompt_tokens)
        if first_tokens_at := [g.first_token_at for g in self._generations if g.first_token_at]:
            timeline.prefill_seconds = max(0, min(first_tokens_at) - self._ready_at)
            timeline.decode_seconds = time.monotonic() - min(first_tokens_at)
        final = Final(error=error and error_message(error), usage=usage, timeline=timeline)
        self._services.keeper.append(self.lease, Event(final=final))
        metrics.count("jobs_finished", outcome=error.code if error else "completed")
        metrics.count("prompt_tokens", usage.prompt_tokens)
        metrics.count("prefix_cached_tokens", usage.cached_tokens)
        metrics.observe("queue_wait_seconds", self.lease.age_seconds)
        self._log.debug("finished: %s", error or "completed")
