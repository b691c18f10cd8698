"""Picks up unfinished batches. One gateway at a time drives each, under a lease."""

import asyncio
import logging
import secrets
import time
from contextlib import suppress

from intarsia.errors import NotFound, Unavailable, UnknownFormat
from intarsia.transport.connections import REDIS_ERRORS, reaching
from intarsia_gateway.context import Gateway
from intarsia_gateway.openai.batch.run import OpenAIBatchRun

log = logging.getLogger(__name__)

SCAN_SECONDS = 1
FAULT_PAUSE_SECONDS = 60


async def run_batches(gateway: Gateway) -> None:
    """Runs until it is cancelled, and then gives up its leases."""
    token = secrets.token_hex(16)
    driving: dict[str, asyncio.Task[None]] = {}
    async with asyncio.TaskGroup() as tasks:
        while True:
            gateway.batch_created.clear()
            driving = {batch_id: task for batch_id, task in driving.items() if not task.done()}
            with suppress(*REDIS_ERRORS):
                for batch_id in await gateway.batches.unfinished():
                    if batch_id not in driving:
                        driving[batch_id] = tasks.create_task(_try_to_drive(gateway, batch_id, token))
            with suppress(TimeoutError):
                async with asyncio.timeout(SCAN_SECONDS):
                    await gateway.batch_created.wait()


async def _try_to_drive(gateway: Gateway, batch_id: str, token: str) -> None:
    try:
        with reaching(gateway.redis):
            await _drive(gateway, batch_id, token)
    except (Unavailable, NotFound) as error:
        log.info("batch %s is interrupted: %s", batch_id, error)
    except Exception as error:
        log.error("batch %s cannot go on: %s", batch_id, error, exc_info=not isinstance(error, UnknownFormat))
        await asyncio.sleep(FAULT_PAUSE_SECONDS)


async def _drive(gateway: Gateway, batch_id: str, token: str) -> None:
    store, lease_seconds = gateway.batches, gateway.settings.lease_seconds
    if not await store.lease(batch_id, token, lease_seconds):
        return None
    batch = await store.describe(batch_id)
    run = OpenAIBatchRun(gateway, batch_id, batch["input_file_id"])
    goal, work = "", None
    try:
        while status := await store.lease(batch_id, token, lease_seconds):
            wanted = "expired" if time.time() >= batch["expires_at"] else "completed"
            wanted = "cancelled" if status == "cancelling" else wanted
            if work is None or wanted != goal:
                await _stop(work)
                goal, work = wanted, asyncio.create_task(run.bring_to(wanted))
            await asyncio.wait([work], timeout=lease_seconds / 4)
            if work.done():
                return work.result()
    finally:
        await _stop(work)
        with suppress(*REDIS_ERRORS):
            await store.release(batch_id, token)


async def _stop(work: asyncio.Task[None] | None) -> None:
    if work is not None:
        work.cancel()
        await asyncio.gather(work, return_exceptions=True)
