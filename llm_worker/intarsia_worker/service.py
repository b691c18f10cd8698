"""The worker process: loads the model, then serves jobs until it is told to stop."""

import asyncio
import gc
import logging
import signal
from contextlib import AsyncExitStack
from dataclasses import asdict
from typing import NoReturn

from intarsia.errors import ConfigError
from intarsia.prefixes.upkeep import Sweeper, shelves_of
from intarsia.queue.consumer import JobConsumer
from intarsia.settings import Settings
from intarsia.store.embeddings import EmbeddingStore
from intarsia.telemetry.metrics import Metrics
from intarsia.telemetry.totals import flush_metrics
from intarsia.transport.connections import cache_redis, check, queue_redis
from intarsia.transport.fleet import Announcer, process_id
from intarsia.transport.vision_pool import VisionPool
from intarsia.v1.fleet_pb2 import ModelFacts
from intarsia_runtime.models import load_with_decoder
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_worker.engine.paged import PagedEngine
from intarsia_worker.engine.protocol import Engine
from intarsia_worker.facts import model_facts
from intarsia_worker.jobs.held_embeddings import HeldEmbeddings, max_embedding_bytes
from intarsia_worker.jobs.lease_keeper import LeaseKeeper
from intarsia_worker.jobs.loop import JobLoop
from intarsia_worker.jobs.services import Services
from intarsia_worker.text.embedded_input import InputRenderer
from intarsia_worker.text.renderer import PromptRenderer

log = logging.getLogger(__name__)

GAUGE_SECONDS = 0.5


async def serve(settings: Settings) -> None:
    async with queue_redis(settings) as queue, cache_redis(settings) as cache, AsyncExitStack() as opened:
        await check(queue)
        family, metrics = load_with_decoder(settings), Metrics()
        tokenizer = load_tokenizer(family)
        shelves = shelves_of(cache, settings)
        engine: Engine
        if settings.backend == "vllm":
            if family.decoder.pools:
                raise ConfigError(f"{settings.model} is an embedder, which --backend vllm cannot run")
            if settings.named_draft_model:
                raise ConfigError("--draft-model cannot draft for vLLM; give vLLM its --speculative-config")
            from intarsia_worker.vllm.engine import VllmEngine

            engine = await opened.enter_async_context(VllmEngine.open(family, tokenizer, settings, metrics))
        elif settings.engine_url:
            raise ConfigError(f"--engine-url needs --backend vllm, and the back end is {settings.backend}")
        else:
            engine = PagedEngine(family, tokenizer, settings, metrics, shelves)
        consumer = JobConsumer(queue, settings, process_id("worker"))
        fingerprint = family.checkpoint.tower_fingerprint if family.sees_images else ""
        longest = engine.limits.max_model_len - 1
        embedder = InputRenderer(family, tokenizer, longest) if family.decoder.pools else None
        services = Services(
            settings=settings,
            family=family,
            tokenizer=tokenizer,
            renderer=PromptRenderer(family, tokenizer, longest),
            engine=engine,
            keeper=LeaseKeeper(consumer, settings.lease_seconds),
            vision=VisionPool(queue, settings, settings.model, fingerprint),
            store=EmbeddingStore(cache, settings),
            embeddings=HeldEmbeddings(max_embedding_bytes(settings)),
            metrics=metrics,
            embedder=embedder,
        )
        limits = asdict(engine.limits)
        log.info(
            "serving %s: %s", settings.model, ", ".join(f"{name} {value}" for name, value in limits.items())
        )
        facts = ModelFacts(**limits, tower_fingerprint=fingerprint)
        facts.MergeFrom(model_facts(family))
        if embedder:
            facts.max_model_len = embedder.max_tokens
        gc.freeze()  # a full collection over the libraries' objects would be a gap in every stream
        announcer = Announcer(queue, "worker", settings.model, {}, metrics, facts=facts)
        await _serve_jobs(JobLoop(consumer, services), services, announcer, Sweeper(queue, shelves))
        await flush_metrics(metrics, queue)


async def _serve_jobs(jobs: JobLoop, services: Services, announcer: Announcer, sweeper: Sweeper) -> None:
    stopping, refusal = asyncio.Event(), None

    async def run_engine() -> None:
        nonlocal refusal
        try:
            await services.engine.run()
        except ConfigError as error:  # stops in good order, so that no job gets a strike
            refusal = error
            stopping.set()

    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    async with asyncio.TaskGroup() as tasks:
        upkeep = [
            tasks.create_task(services.keeper.run()),
            tasks.create_task(run_engine()),
            tasks.create_task(sweeper.run()),
            tasks.create_task(_update_gauges(jobs, services)),
        ]
        jobs.start(tasks)
        await asyncio.sleep(0)  # the first heartbeat then has the gauges
        async with announcer:
            await stopping.wait()
            await jobs.stop_claiming()
        await jobs.drain(services.settings.drain_seconds)
        for task in upkeep:
            task.cancel()
    await services.vision.aclose()
    if refusal:
        raise refusal


async def _update_gauges(jobs: JobLoop, services: Services) -> NoReturn:
    while True:
        services.metrics.gauge("worker_jobs", len(jobs.runs))
        services.metrics.gauge("worker_embedding_bytes", services.embeddings.num_bytes)
        await asyncio.sleep(GAUGE_SECONDS)
