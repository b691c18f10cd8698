"""Workers on a real queue, whose answers the test writes event by event."""

import asyncio
import queue
import threading
from contextlib import AsyncExitStack, contextmanager

from intarsia.queue import JobQueue
from intarsia.queue.consumer import JobConsumer
from intarsia.telemetry.metrics import Metrics
from intarsia.transport.connections import queue_redis
from intarsia.transport.fleet import Announcer
from intarsia.v1.common_pb2 import Error
from intarsia.v1.fleet_pb2 import ModelFacts
from intarsia.v1.jobs_pb2 import Event, Final, Job, Started, Tokens, Usage


class Asked:
    """A job that has been claimed. `chat` is each message's role and parts, with a file as its bytes."""

    def __init__(self, job, chat):
        self.job, self.chat = job, chat
        self.events = queue.SimpleQueue()
        self.cancelled = threading.Event()
        self._is_started = False

    def say(self, text="", **fields):
        if not self._is_started:
            self.events.put(Event(started=Started()))
            self._is_started = True
        self.events.put(Event(tokens=Tokens(token_ids=[1], text=text, **fields)))

    def finish(self, text="", image_tokens=0):
        self.say(text, finish_reason="stop")
        self.events.put(Event(final=Final(usage=Usage(prompt_tokens=1, image_tokens=image_tokens))))

    def fail(self, message):
        self.events.put(Event(final=Final(error=Error(code="invalid_request", message=message))))


class ScriptedModels:
    def __init__(self, settings, facts):
        """`facts` has what each model announces, by its name."""
        self._settings, self._facts = settings, facts
        self._asked = queue.SimpleQueue()
        self._is_ready, self._is_done = threading.Event(), threading.Event()

    def next(self):
        return self._asked.get(timeout=30)

    def unread(self):
        return [self._asked.get() for _ in range(self._asked.qsize())]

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

    async def _serve(self):
        async with (
            queue_redis(self._settings) as redis,
            AsyncExitStack() as stack,
            asyncio.TaskGroup() as tasks,
        ):
            consumers, jobs = [], JobQueue(redis, self._settings)
            for model, facts in self._facts.items():
                for role in ("worker", "encoder"):
                    await stack.enter_async_context(
                        Announcer(redis, role, model, {}, Metrics(), model, ModelFacts(**facts))
                    )
                consumers.append(
                    JobConsumer(redis, self._settings.model_copy(update={"model": model}), model)
                )
            self._is_ready.set()
            while not self._is_done.is_set():
                for consumer in consumers:
                    for lease in (await consumer.claim(["live"]))[0]:
                        tasks.create_task(self._run(lease, consumer, jobs))
                await asyncio.sleep(0.03)

    async def _run(self, lease, consumer, jobs):
        async def content(part):
            url = part.image.url
            return (
                await jobs.read_upload(lease.job_id, url) if url.startswith("upload:") else url or part.text
            )

        job = Job.FromString(lease.payload)
        asked = Asked(job, [(m.role, *[await content(p) for p in m.parts]) for m in job.chat.messages])
        self._asked.put(asked)
        while not lease.is_over and not self._is_done.is_set():
            while not asked.events.empty():
                lease.append(asked.events.get())
            await consumer.write([lease])
            await asyncio.sleep(0.02)
        if lease.lost:
            asked.cancelled.set()
