"""Which processes are alive. Each announces itself in the queue Redis once a second."""

import asyncio
import hashlib
import json
import logging
import os
import socket
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, Literal, Self

from redis.asyncio import Redis

from intarsia.telemetry.metrics import Metrics
from intarsia.telemetry.totals import flush_metrics
from intarsia.transport.connections import KEY_PREFIX, REDIS_ERRORS, reaching
from intarsia.v1.fleet_pb2 import ModelFacts

log = logging.getLogger(__name__)

RELEASE = "0.3.0"  # as in pyproject.toml
MEMBERS_KEY = f"{KEY_PREFIX}{{fleet}}:members"
# Models that were served lately. While one has no worker, its requests must not fall to another model.
KNOWN_MODELS_KEY = f"{KEY_PREFIX}{{fleet}}:known-models"
HEARTBEAT_SECONDS = 1
SILENCE_SECONDS = 6  # after this a process counts as dead

# A supervisor is a member once for each model that it loads on demand.
Role = Literal["worker", "encoder", "gateway", "supervisor"]

# Times come from Redis, so that hosts' clocks need not agree. A value is "<last seen> <JSON>".
_ANNOUNCE = """#!lua flags=allow-oom
redis.call('HSET', KEYS[1], ARGV[1], redis.call('TIME')[1] .. ' ' .. ARGV[2])
redis.call('EXPIRE', KEYS[1], 3600)
"""
_LIST = """#!lua flags=allow-oom
local now, fields, live = redis.call('TIME')[1], redis.call('HGETALL', KEYS[1]), {}
for index = 1, #fields, 2 do
  local seen, member = string.match(fields[index + 1], '^(%d+) (.*)$')
  if seen and now - seen <= tonumber(ARGV[1]) then
    table.insert(live, member)
  else
    redis.call('HDEL', KEYS[1], fields[index])
  end
end
return live
"""


@dataclass(frozen=True)
class Member:
    id: str  # "<role>@<host>:<pid>"
    role: Role
    model: str
    info: dict[str, Any] = field(default_factory=dict)  # of the process, such as its address
    gauges: dict[str, float] = field(default_factory=dict)
    facts: ModelFacts = field(default_factory=ModelFacts)  # of its model

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {"facts": facts_as_json(self.facts)}


def facts_as_json(facts: ModelFacts) -> dict[str, Any]:
    """`ModelFacts(**result)` reads it back. Protobuf's own JSON would write large numbers as text."""
    return {field.name: value for field, value in facts.ListFields()}


def process_id(role: Role) -> str:
    return f"{role}@{socket.gethostname()}:{os.getpid()}"


@cache
def machine_id() -> str:
    """The same for all processes that share a machine's cores, in whichever container."""
    boot_id = Path("/proc/sys/kernel/random/boot_id")
    name = boot_id.read_bytes() if os.access(boot_id, os.R_OK) else socket.gethostname().encode()
    return hashlib.sha256(name).hexdigest()[:16]


def same_tower(one: str, other: str) -> bool:
    """Whether two towers' fingerprints agree. Where one is unknown, the model's name must do."""
    return not (one and other) or one == other


async def members(redis: Redis) -> list[Member]:
    """Those of this release. Any other is left unread, and named in the log."""
    with reaching(redis):
        records = map(json.loads, await redis.register_script(_LIST)([MEMBERS_KEY], [SILENCE_SECONDS]))
    found = []
    for record in records:
        if (release := record.pop("release", "0.2 or earlier")) == RELEASE:
            found.append(Member(**record | {"facts": ModelFacts(**record["facts"])}))
        else:
            _warn_once_of(record["id"], release)
    return sorted(found, key=lambda member: member.id)


@lru_cache(4096)
def _warn_once_of(member_id: str, release: str) -> None:
    log.warning("%s is of release %s, and this is %s; a fleet must run one", member_id, release, RELEASE)


class Announcer:
    """Keeps this process in the fleet, and its metrics flushed, for the length of an `async with`.

    Each heartbeat reads `info` and `facts`, which may change. `suffix` tells a process's members apart.
    """

    def __init__(
        self,
        redis: Redis,
        role: Role,
        model: str,
        info: dict[str, Any],
        metrics: Metrics,
        suffix: str = "",
        facts: ModelFacts | None = None,
    ) -> None:
        self.member = Member(
            process_id(role) + suffix, role, model, info, metrics.gauges, facts or ModelFacts()
        )
        self._redis = redis
        self._metrics = metrics
        self._announce = redis.register_script(_ANNOUNCE)

    async def __aenter__(self) -> Self:
        await self.beat()
        self._task = asyncio.create_task(self._keep_beating())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])
        with suppress(*REDIS_ERRORS):
            await self._redis.hdel(MEMBERS_KEY, self.member.id)
        await flush_metrics(self._metrics, self._redis)

    async def beat(self) -> None:
        record = json.dumps(self.member.as_json() | {"release": RELEASE})
        try:
            await self._announce([MEMBERS_KEY], [self.member.id, record])
        except REDIS_ERRORS as error:
            log.debug("missed a heartbeat: %s", error)
        await flush_metrics(self._metrics, self._redis)

    async def _keep_beating(self) -> None:
        while True:
            await asyncio.sleep(HEARTBEAT_SECONDS)
            await self.beat()
