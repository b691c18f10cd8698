"""From a job's input to the prompt that the engine reads: token ids, and embeddings as they arrive."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing
from functools import partial

from intarsia.errors import InvalidRequest, Unavailable, prompt_too_long, sees_no_images
from intarsia.queue.consumer import Lease
from intarsia.spans import find_spans
from intarsia.transport.fleet import machine_id
from intarsia.transport.vision_pool import EncoderLost
from intarsia.v1.common_pb2 import PRIORITY_BATCH, ImageSource
from intarsia.v1.jobs_pb2 import Job, Started, Timeline, Usage
from intarsia.v1.vision_pb2 import ImageLayout, Layout, ResolveRequest
from intarsia_worker.engine.prompt import Prompt
from intarsia_worker.engine.sequence import Slot
from intarsia_worker.jobs.given_embeddings import load_given_embeddings, refuse_images_with_no_grid
from intarsia_worker.jobs.image_feed import ImageFeed, content_hashes, pin_content
from intarsia_worker.jobs.page_words import room_for_words, with_words
from intarsia_worker.jobs.services import Services
from intarsia_worker.text.schema_prompt import with_schema

INLINE_RENDER_BYTES = 4096  # a shorter chat takes less time than the hop to a thread

# Given the prompt, whose slots may still be empty, and each span's content hash.
OnPrompt = Callable[[Prompt, list[str]], Awaitable[None]]


class PromptLoader:
    """`may_hold` says whether the worker has room to keep a job that no vision service will take."""

    def __init__(
        self, lease: Lease, services: Services, timeline: Timeline, may_hold: Callable[[], bool]
    ) -> None:
        self.awaits_images = False
        self.is_truncated = False  # an embedder's text
        self.given_schema = ""  # of the answer, as the request wrote it
        self.ignored_fields: list[str] = []  # options that cannot apply to some image
        self.ready_at = time.monotonic()  # when the last embedding came
        self.stream: list[int] = []  # the prompt's tokens, with a span for each image
        self._lease = lease
        self._services = services
        self._timeline = timeline
        self._may_hold = may_hold

    async def load(self, job: Job, started: Started | None, on_prompt: OnPrompt) -> None:
        """Returns once every slot is filled. Raises Unavailable if the job should go back to the queue."""
        services = self._services
        token_ids, sources = await self._token_stream(job)
        self.stream, given = token_ids, job.tokens.embeddings
        # Given embeddings may overwrite a span of Qwen-VL's own ids, which then names no image.
        if not given and (request := self._request_for_images(job, token_ids, sources)):
            pin_content(request, list(started.content_hashes) if started else [])
            await self._load_images(request, partial(self._with_words, job, started), on_prompt)
            return
        self._check_length(token_ids)  # first, since it also bounds the embeddings
        refuse_images_with_no_grid(given, token_ids, services.family)
        is_live = job.priority != PRIORITY_BATCH
        embeddings = await load_given_embeddings(given, len(token_ids), self._lease, is_live, services)
        prompt = self._prompt(token_ids, list(embeddings), [])
        for slot, embedding in embeddings.items():
            prompt.fill(slot, embedding)
        self.ready_at = time.monotonic()
        await on_prompt(prompt, [])

    async def count(self, job: Job) -> Usage:
        """The prompt may be up to twice as long as the context. No embedding is awaited."""
        services = self._services
        token_ids, sources = await self._token_stream(job)
        if not (request := self._request_for_images(job, token_ids, sources)):
            return Usage(prompt_tokens=len(token_ids))
        request.max_prompt_tokens *= 2
        width = services.family.decoder.embedding_width
        feed = ImageFeed(services.vision, services.store, services.embeddings, request, width)
        async with aclosing(feed.replies(self._may_retry)) as replies:
            layout = await anext(replies)
        assert isinstance(layout, Layout)
        if any(image.text for image in layout.images):
            layout = await asyncio.to_thread(self._with_words, job, None, layout)
        rows = sum(piece.rows for image in layout.images for piece in image.pieces)
        return Usage(prompt_tokens=len(layout.token_ids), image_tokens=rows)

    def _request_for_images(
        self, job: Job, token_ids: list[int], sources: list[ImageSource]
    ) -> ResolveRequest | None:
        services = self._services
        if job.HasField("raw") or not find_spans(token_ids, services.family.span_start_id):
            return None
        if not services.family.sees_images:
            raise sees_no_images(job.model)
        return ResolveRequest(
            model=job.model,
            tower_fingerprint=services.vision.fingerprint,
            token_ids=token_ids,
            images=sources,
            job_id=self._lease.job_id,
            priority=job.priority,
            max_prompt_tokens=services.engine.limits.max_model_len - 1,
        )

    async def _token_stream(self, job: Job) -> tuple[list[int], list[ImageSource]]:
        if embedder := self._services.embedder:
            if job.embedded.HasField("image") and not self._services.family.sees_images:
                raise sees_no_images(job.model)
            token_ids, sources, self.is_truncated = await asyncio.to_thread(embedder.render, job.embedded)
            return token_ids, sources
        if job.HasField("raw"):
            encode = self._services.renderer.encode_raw
            return list(job.raw.ids) or await asyncio.to_thread(encode, job.raw.text), []
        if not job.HasField("chat"):
            return list(job.tokens.ids), list(job.tokens.images)
        parts = (part for message in job.chat.messages for part in message.parts)
        if not self._services.family.sees_images and any(part.HasField("image") for part in parts):
            raise sees_no_images(job.model)
        if len(self._lease.payload) <= INLINE_RENDER_BYTES:
            return self._render(job)
        return await asyncio.to_thread(self._render, job)

    def _render(self, job: Job) -> tuple[list[int], list[ImageSource]]:
        chat = job.chat
        if job.sampling.shows_schema and self.given_schema:
            # As many characters as the model has positions fill about a third of its context.
            chat = with_schema(chat, self.given_schema, self._services.family.decoder.max_positions)
        return self._services.renderer.render(chat)

    def _with_words(self, job: Job, started: Started | None, layout: Layout) -> Layout:
        services, length = self._services, len(layout.token_ids)
        if started:  # the same pages fit, whatever context and settings the job's first worker had
            room = started.prompt_tokens - length
        else:
            num_free = services.engine.limits.max_model_len - 1 - length
            room = room_for_words(job, services.family, num_free) if services.settings.pdf_words else 0
        return with_words(layout, services.tokenizer, room)

    async def _load_images(
        self, request: ResolveRequest, add_words: Callable[[Layout], Layout], on_prompt: OnPrompt
    ) -> None:
        services, timeline, began = self._services, self._timeline, time.monotonic()
        width = services.family.decoder.embedding_width
        feed = ImageFeed(services.vision, services.store, services.embeddings, request, width)
        self.awaits_images = True
        try:
            async with aclosing(feed.replies(self._may_retry)) as replies:
                async for reply in replies:
                    self.ready_at = time.monotonic()
                    if isinstance(reply, Layout):
                        if any(image.text for image in reply.images):
                            reply = await asyncio.to_thread(add_words, reply)
                        pieces = [piece for image in reply.images for piece in image.pieces]
                        is_here = reply.cpu_machine == machine_id()
                        slots = [slot for image in reply.images for slot in _slots(image, is_here)]
                        prompt = self._prompt(list(reply.token_ids), slots, list(reply.images))
                        timeline.encoder, timeline.pieces = reply.encoder, len(slots)
                        self.ignored_fields = list(reply.ignored_fields)
                        timeline.fetch_seconds = self.ready_at - began
                        sizes = {piece.key: piece.rows * width for piece in pieces}
                        await services.embeddings.reserve(
                            self._lease, sizes, request.priority != PRIORITY_BATCH
                        )
                        await on_prompt(prompt, content_hashes(reply))
                    else:
                        prompt.fill(prompt.slots[reply.index], reply.embedding)
                        timeline.cached_pieces += reply.was_cached
        finally:
            self.awaits_images = False
        timeline.encode_seconds = max(0, self.ready_at - began - timeline.fetch_seconds)

    def _may_retry(self, error: Unavailable, waited: float) -> bool:
        self._lease.lost_encoder = isinstance(error, EncoderLost)
        # The queue counts a lost encoder as a strike. A suspect that waited here would keep its worker idle.
        if self._lease.lost_encoder or self._lease.is_suspect:
            return False
        return waited < self._services.settings.image_wait_seconds and self._may_hold()

    def _check_length(self, token_ids: list[int]) -> None:
        limit = self._services.engine.limits.max_model_len - 1
        if len(token_ids) > limit:
            raise prompt_too_long(len(token_ids), limit)
        if not token_ids:
            raise InvalidRequest("the prompt has no tokens")

    def _prompt(self, token_ids: list[int], slots: list[Slot], images: list[ImageLayout]) -> Prompt:
        family = self._services.family
        self._check_length(token_ids)
        check_ids(token_ids, family.decoder.vocab_size, "token_ids")
        text_layer = "\n".join(image.text for image in images if image.text)
        return Prompt(token_ids, slots, family.rotary(len(token_ids), images), text_layer=text_layer)


def _slots(image: ImageLayout, shares_cores: bool) -> list[Slot]:
    # The same frames at other times have the same tokens and embeddings, but other keys in the KV cache.
    time = f"@{image.time_offset}" if image.time_offset else ""
    return [
        Slot(each.position, each.rows, each.key + time, shares_cores=shares_cores) for each in image.pieces
    ]


def check_ids(token_ids: Iterable[int], vocab_size: int, param: str) -> None:
    for token_id in token_ids:
        if not 0 <= token_id < vocab_size:
            raise InvalidRequest(
                f"{param} holds {token_id}, and the model's ids are 0 to {vocab_size - 1}", param
            )
