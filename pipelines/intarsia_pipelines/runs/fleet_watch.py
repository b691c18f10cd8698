"""Keeps a command from waiting for ever on a fleet that cannot do its work."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

from intarsia.errors import Unavailable, wrong_task
from intarsia.settings import Settings
from intarsia.transport.fleet import HEARTBEAT_SECONDS
from intarsia.transport.offers import Offer
from intarsia.v1.fleet_pb2 import TASK_GENERATE
from intarsia_pipelines.runs.fleets import Fleet

T = TypeVar("T")

# Long enough for a process or Redis to restart.
OUTAGE_SECONDS = 30.0


async def served_model(fleet: Fleet, settings: Settings) -> str:
    """The model that the user named, or else the fleet's default or only one."""
    offers = await fleet.offers()
    is_named = "model" in settings.model_fields_set
    return (offers.named(settings.model) if is_named else offers.fallback) or settings.model


async def require_fleet(fleet: Fleet, model: str, needs_encoder: bool) -> Offer:
    offered = (await fleet.offers()).models
    if model not in offered:
        hint = f"--model can be {', '.join(offered)}" if offered else "start `intarsia worker`"
        raise Unavailable(f"no worker is running for {model}; {hint}")
    if (task := offered[model].facts.task) != TASK_GENERATE:
        raise wrong_task(model, task, TASK_GENERATE)
    if needs_encoder and offered[model].lacks_encoder:
        raise Unavailable(f"no encoder is running for {model}; start `intarsia vision`")
    return offered[model]


async def while_served(work: Coroutine[Any, Any, T], fleet: Fleet, model: str, needs_encoder: bool) -> T:
    """The result of `work`, or Unavailable once a role or the fleet has been gone for OUTAGE_SECONDS."""
    task = asyncio.create_task(work)
    last_served = time.monotonic()
    try:
        while not (await asyncio.wait([task], timeout=HEARTBEAT_SECONDS))[0]:
            try:
                await require_fleet(fleet, model, needs_encoder)
                last_served = time.monotonic()
            except Unavailable:
                if time.monotonic() - last_served > OUTAGE_SECONDS:
                    raise
        return task.result()
    finally:
        task.cancel()
        await asyncio.wait([task])
