"""Sends the script calls that are made in one turn of the event loop in one round trip.

A round trip costs more CPU than the script that it carries, and requests arrive in bursts.
"""

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any

from redis.asyncio import Redis
from redis.exceptions import NoScriptError

from intarsia.errors import Unavailable
from intarsia.queue.lua import script

MAX_CALLS = 64  # a batch takes no more callers, since Redis serves nobody else while it runs one
MAX_BYTES = 2**20  # a larger call goes alone, since Redis may refuse it, and then all that came with it
REPLICA_WAIT_MS = 3000

Call = Sequence[Any]  # the shard, and then the script's arguments
Batch = list[tuple[Sequence[Call], asyncio.Future[list[Any]]]]


class BatchedScript:
    def __init__(self, redis: Redis, name: str) -> None:
        self._redis = redis
        self._script = script(redis, name)
        self._waiting: Batch = []
        self._waiting_bytes = 0
        self._sending: set[asyncio.Task[None]] = set()

    async def __call__(self, calls: Sequence[Call]) -> list[Any]:
        """A reply for each. An error of one call is raised only to its own caller."""
        size = sum(len(argument) for call in calls for argument in call if isinstance(argument, bytes))
        if not 0 < len(self._waiting) < MAX_CALLS or self._waiting_bytes + size > MAX_BYTES:
            self._waiting, self._waiting_bytes = [], 0
            self._sending.add(task := asyncio.create_task(self._answer(self._waiting)))
            task.add_done_callback(partial(self._end, self._waiting))
        self._waiting_bytes += size
        self._waiting.append((calls, answer := asyncio.get_running_loop().create_future()))
        replies: list[Any] = await answer
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies

    async def close(self) -> None:
        for task in self._sending:
            task.cancel()
        await asyncio.gather(*self._sending, return_exceptions=True)

    async def _answer(self, batch: Batch) -> None:
        if batch is self._waiting:
            self._waiting = []
        calls = [call for own_calls, _ in batch for call in own_calls]
        try:
            replies = await self._send(calls)
            if isinstance(replies[0], NoScriptError):
                await self._redis.script_load(self._script.script)
                replies = await self._send(calls)
        except Exception as error:
            replies = [error] * len(calls)
        in_order = iter(replies)
        for own_calls, answer in batch:
            own_replies = [next(in_order) for _ in own_calls]
            if not answer.done():  # its caller may have been cancelled
                answer.set_result(own_replies)

    def _end(self, batch: Batch, task: asyncio.Task[None]) -> None:
        """A callback, since a task that is cancelled before it starts runs none of its code."""
        self._sending.discard(task)
        if batch is self._waiting:
            self._waiting = []
        for _, answer in batch:
            if not answer.done():
                answer.set_result([Unavailable("the connection to the queue was closed")])

    async def _send(self, calls: list[Call]) -> list[Any]:
        return await self._execute([self._command(call) for call in calls])

    def _command(self, call: Call) -> Call:
        return ["EVALSHA", self._script.sha, 1, *call]

    async def _execute(self, commands: list[Call]) -> list[Any]:
        pipeline = self._redis.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        # An error that the pipeline raised would quote its command, which may be another caller's.
        return await pipeline.execute(raise_on_error=False)


class BatchedTransaction(BatchedScript):
    """No other client's command comes between the calls, and `replicas` have them when they return."""

    def __init__(self, redis: Redis, name: str, replicas: int) -> None:
        super().__init__(redis, name)
        self._replicas = replicas

    async def _send(self, calls: list[Call]) -> list[Any]:
        # One connection, since WAIT covers only its own connection's writes; and MULTI by hand,
        # since WAIT does not block inside it.
        wait = [["WAIT", self._replicas, REPLICA_WAIT_MS]] if self._replicas else []
        answers = await self._execute([["MULTI"], *map(self._command, calls), ["EXEC"], *wait])
        for answer in answers:
            if isinstance(answer, Exception):
                raise answer
        replies: list[Any] = answers[len(calls) + 1]
        if wait and answers[-1] < self._replicas:
            late = Unavailable(f"only {answers[-1]} of {self._replicas} Redis replicas confirmed the job")
            return [reply if isinstance(reply, Exception) else late for reply in replies]
        return replies
