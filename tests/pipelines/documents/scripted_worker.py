"""A worker on a real queue, whose answers the test writes."""

import asyncio
import io
import threading
from contextlib import contextmanager
from dataclasses import dataclass

from PIL import Image

from intarsia.errors import IntarsiaError
from intarsia.queue import JobQueue
from intarsia.queue.consumer import JobConsumer
from intarsia.settings import load_settings
from intarsia.telemetry.metrics import Metrics
from intarsia.transport.connections import queue_redis
from intarsia.transport.fleet import Announcer
from intarsia.transport.rpc import error_message
from intarsia.v1.fleet_pb2 import ModelFacts
from intarsia.v1.jobs_pb2 import Event, Final, Job, Tokens


@dataclass
class Asked:
    prompt: str
    layer: str
    image: Image.Image
    was_cancelled: bool = False


class Endless(str):
    """An answer that goes no further, and never ends."""


class Cut(str):
    """An answer that meets the token limit."""


class ScriptedWorker:
    def __init__(self, redis_url):
        self.settings = load_settings(redis_url=redis_url, model="scripted")
        self.answer = lambda asked: ""
        self.asked = []
        self.facts = ModelFacts(page_prompt="Read it.", fingerprint="first")
        self._ending = None
        self._is_ready, self._is_done = threading.Event(), threading.Event()

    @contextmanager
    def running(self):
        thread = threading.Thread(target=asyncio.run, args=[self._serve()])
        thread.start()
        try:
            assert self._is_ready.wait(60)
            yield self
        finally:
            self._is_done.set()
            thread.join()

    def finish_endless(self, text):
        self._ending = text

    async def _serve(self):
        async with (
            queue_redis(self.settings) as redis,
            Announcer(redis, "worker", "scripted", {}, Metrics(), facts=self.facts),
            Announcer(redis, "encoder", "scripted", {}, Metrics()),
            asyncio.TaskGroup() as tasks,
        ):
            consumer, queue = JobConsumer(redis, self.settings, "scripted"), JobQueue(redis, self.settings)
            self._is_ready.set()
            while not self._is_done.is_set():
                for lease in (await consumer.claim(["batch"]))[0]:
                    tasks.create_task(self._run(lease, consumer, queue))
                await asyncio.sleep(0.005)

    async def _run(self, lease, consumer, queue):
        job = Job.FromString(lease.payload)
        image, prompt = job.chat.messages[0].parts
        data = await queue.read_upload(lease.job_id, image.image.url)
        if data is None:  # cancelled meanwhile
            return
        self.asked.append(asked := Asked(prompt.text, job.sampling.prediction, Image.open(io.BytesIO(data))))
        try:
            text = self.answer(asked)
            reason = {Endless: "", Cut: "length"}.get(type(text), "stop")
            lease.append(Event(tokens=Tokens(token_ids=[1], text=text, finish_reason=reason)))
            if reason:
                lease.append(Event(final=Final()))
        except IntarsiaError as error:
            lease.append(Event(final=Final(error=error_message(error))))
        while not lease.is_over and not self._is_done.is_set():
            if self._ending and not lease.ends:
                lease.append(Event(tokens=Tokens(token_ids=[1], text=self._ending, finish_reason="stop")))
                lease.append(Event(final=Final()))
            await consumer.write([lease])
            await asyncio.sleep(0.005)
        asked.was_cancelled = lease.lost
