"""The Python client, for asyncio programs."""

import asyncio
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, Unpack, cast

from redis.asyncio import Redis

from intarsia.client.arguments import SubmitOptions, build_submission, image_source
from intarsia.client.gateway_requests import needs_redis
from intarsia.client.images import ImageInput
from intarsia.client.vectors import (
    RerankOptions,
    VectorOptions,
    Vectors,
    images_request,
    rerank_request,
    texts_request,
)
from intarsia.errors import sees_no_images, wrong_task
from intarsia.jobs.builder import JobBuilder, url_scheme
from intarsia.jobs.results import Delta, Result, error_of
from intarsia.queue import JobQueue
from intarsia.queue.demand import encoder_loaded
from intarsia.settings import Settings, load_settings
from intarsia.transport.connections import queue_redis
from intarsia.transport.fleet import members
from intarsia.transport.offers import Offers
from intarsia.v1.fleet_pb2 import TASK_EMBED, TASK_GENERATE, TASK_RERANK, Task

if TYPE_CHECKING:
    from intarsia.client.embedders import Embedders
    from intarsia.client.gateways import Gateways
    from intarsia.tensors import FloatArray


@dataclass(frozen=True)
class Embedding:
    """One piece of an image: a tile, or all of it where the model does not tile."""

    key: str
    shape: tuple[int, ...]
    cached: bool
    tensor: "FloatArray | None"


class AsyncClient:
    """Submits jobs and reads their logs.

    `url` names the queue's Redis, a gateway, or several gateways. Arguments left out come from the
    INTARSIA_* variables. With no model named anywhere, it uses the fleet's default or only one.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        *,
        api_key: str | None = None,
        model: str | None = None,
        vision_target: str | None = None,
        _settings: Settings | None = None,
    ) -> None:
        if url is None or (isinstance(url, str) and url_scheme(url) not in ("http", "https")):
            redis_url, gateway_urls = url, None
        else:
            redis_url, gateway_urls = None, [url] if isinstance(url, str) else url
        given = _settings.model_dump(exclude_unset=True) if _settings else {}
        named = {"redis_url": redis_url, "model": model, "vision_target": vision_target}
        self._settings = load_settings(**given | {name: value for name, value in named.items() if value})
        self._chosen_models: dict[Task.ValueType | None, str] = {}
        self._gateways: Gateways | None = None
        if gateway_urls is not None:
            from intarsia.client import gateways  # here, since aiohttp is slow to import

            key = api_key or next(iter(self._settings.api_key), None)
            self._gateways = gateways.Gateways(gateway_urls, key)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def submit(
        self,
        prompt: str | Sequence[Mapping[str, Any]] | None = None,
        images: Sequence[ImageInput] = (),
        **options: Unpack[SubmitOptions],
    ) -> str:
        """Enqueue a question, a list of OpenAI-style messages or `token_ids`, and return the job's id."""
        builder = JobBuilder(self._settings, await self._model(TASK_GENERATE))
        submission = await asyncio.to_thread(build_submission, builder, prompt, images, options)
        return await self._queue.submit(submission, options.get("idempotency_key"))

    async def stream(self, job_id: str, after: int = 0) -> AsyncGenerator[Delta]:
        """The answer as it grows, from past event number `after`. Raises the job's error if it fails."""
        async with aclosing(self._queue.follow(job_id, after)) as events:
            async for number, event in events:
                if event.HasField("tokens"):
                    yield Delta.from_tokens(event.tokens, number)
                elif event.HasField("final") and (error := error_of(event.final)):
                    raise error

    async def wait(self, job_id: str, timeout: float | None = None) -> Result:
        """The whole result. Raises the job's error if it fails, or TimeoutError, which leaves it running."""
        result = Result(job_id)
        async with asyncio.timeout(timeout), aclosing(self._queue.follow(job_id)) as events:
            async for _, event in events:
                result.add(event)
        if result.error:
            raise result.error
        return result

    async def cancel(self, job_id: str) -> bool:
        """False if the job had already finished."""
        return await self._queue.cancel(job_id)

    async def embed(
        self,
        images: Sequence[ImageInput],
        *,
        detail: str = "auto",
        max_pixels: int = 0,
        min_pixels: int = 0,
        fps: float = 0,
        num_frames: int = 0,
        tensors: bool = False,
    ) -> list[list[Embedding]]:
        """The pieces of each image, page of a PDF or frame of a video. They stay in the embedding store."""
        # Imported here, so that programs which only generate load neither gRPC nor NumPy.
        from intarsia.tensors import array_from_tensor
        from intarsia.transport.vision_pool import VisionPool
        from intarsia.v1.vision_pb2 import EmbedRequest

        settings = self._settings
        is_direct = bool(settings.vision_target)
        if self._gateways and not is_direct:
            raise needs_redis("embed() with no vision_target")
        model = await self._called_model()
        builder, request = JobBuilder(settings, model), EmbedRequest(model=model, include_tensors=tensors)
        for image in images:
            source = await asyncio.to_thread(
                image_source, builder, image, detail, max_pixels, "", 0, min_pixels, fps, num_frames
            )
            data = builder.uploads.get(source.url)
            if data is not None:
                source.url = ""
            request.inputs.add(source=source, data=data)
        pool = VisionPool(None if is_direct else self._redis, settings, model)
        offer = None if is_direct else Offers.of(await members(self._redis)).models.get(model)
        if offer and not offer.sees_images:
            raise sees_no_images(model)
        loaded = encoder_loaded(self._redis, offer) if offer and offer.facts.starts_encoder else nullcontext()
        async with loaded, aclosing(pool), pool.stub() as stub:
            reply = await stub.Embed(request, metadata=pool.metadata)
        return [
            [
                Embedding(
                    p.key, tuple(p.shape), p.cached, array_from_tensor(p.tensor) if p.tensor.data else None
                )
                for p in image.pieces
            ]
            for image in reply.images
        ]

    async def embed_texts(self, texts: str | Sequence[str], **options: Unpack[VectorOptions]) -> Vectors:
        """An embedder's vector for each text. One that is too long is refused, unless `truncate` is set."""
        request = texts_request(await self._called_model(TASK_EMBED), texts, options)
        return Vectors.of(await self._embedders.vectors(request))

    async def embed_images(
        self, images: Sequence[ImageInput], *, pages: str = "", **options: Unpack[VectorOptions]
    ) -> Vectors:
        """An embedder's vector for each image, page of a PDF or frame of a video."""
        model = await self._called_model(TASK_EMBED)
        builder = JobBuilder(self._settings, model)
        request = await asyncio.to_thread(images_request, model, builder, images, pages, options)
        return Vectors.of(await self._embedders.vectors(request))

    async def rerank(
        self, query: str, documents: Sequence[str], **options: Unpack[RerankOptions]
    ) -> list[float]:
        """How well each document answers the query, from 0 to 1, in the order of `documents`."""
        request = rerank_request(await self._called_model(TASK_RERANK), query, documents, options)
        return [result.score for result in (await self._embedders.rerank(request)).results]

    async def close(self) -> None:
        if "_embedders" in vars(self) and self._embedders is not self._gateways:
            await cast("Embedders", self._embedders).aclose()
        if "_queue" in vars(self):
            await self._queue.close()
        if "_redis" in vars(self):
            await self._redis.aclose()

    @cached_property
    def _redis(self) -> Redis:
        return queue_redis(self._settings)

    @cached_property
    def _queue(self) -> "JobQueue | Gateways":
        return self._gateways or JobQueue(self._redis, self._settings)

    @cached_property
    def _embedders(self) -> "Embedders | Gateways":
        if self._gateways and not self._settings.vision_target:
            return self._gateways
        from intarsia.client.embedders import Embedders  # here, since it loads gRPC

        if self._settings.vision_target:
            return Embedders(self._settings, None, None)
        assert isinstance(self._queue, JobQueue)
        return Embedders(self._settings, self._redis, self._queue)

    async def _called_model(self, task: Task.ValueType | None = None) -> str:
        """A vision service that is called directly runs one model, so it needs no name."""
        if self._settings.vision_target:
            return self._settings.model if "model" in self._settings.model_fields_set else ""
        return await self._model(task)

    async def _model(self, task: Task.ValueType | None) -> str:
        is_named = "model" in self._settings.model_fields_set
        if self._gateways:
            return self._settings.model if is_named else ""  # the gateway chooses
        if task not in self._chosen_models:
            fleet = await members(self._redis)
            offers, served = Offers.of(fleet), {member.model for member in fleet if member.model}
            if is_named:
                model = offers.named(self._settings.model)
            else:
                model = offers.fallback_for(task or TASK_GENERATE) or (
                    served.pop() if len(served) == 1 else None
                )
            if not model:
                return self._settings.model
            if task is not None and model in offers.models and offers.models[model].facts.task != task:
                raise wrong_task(model, offers.models[model].facts.task, task)
            self._chosen_models[task] = model
        return self._chosen_models[task]
