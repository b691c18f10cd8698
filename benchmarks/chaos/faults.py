"""The faults of a chaos run. Each heals by itself after a while, so they overlap."""

import asyncio
import random

from intarsia.errors import Unavailable

# Target, action, weight. Workers hold the most state, so they get the most.
FAULTS = (
    ("worker", "kill", 5),
    ("worker", "pause", 3),
    ("worker", "terminate", 2),
    ("encoder", "kill", 2),
    ("encoder", "pause", 1),
    ("encoder", "terminate", 1),
    ("gateway", "kill", 2),
    ("gateway", "pause", 1),
    ("gateway", "terminate", 1),
    ("queue", "kill", 2),
    ("queue", "pause", 1),
    ("cache", "kill", 2),
    ("cache", "pause", 1),
)


def draw_faults(chance: random.Random, count: int) -> list[tuple[str, str]]:
    """One of each kind first, so that a short run has them all."""
    kinds, weights = [(target, action) for target, action, _ in FAULTS], [weight for *_, weight in FAULTS]
    return (chance.sample(kinds, len(kinds)) + chance.choices(kinds, weights, k=count))[:count]


class Saboteur:
    def __init__(self, stack, tasks: asyncio.TaskGroup) -> None:
        self._stack = stack
        self._tasks = tasks
        self._struck: set[object] = set()
        self._targets = {
            "worker": stack.workers,
            "encoder": stack.encoders,
            "gateway": stack.gateways,
            "queue": [stack.queue],
            "cache": [stack.cache],
        }

    async def choose(self, target: str, draw: float):
        """A process of that kind which is not still suffering its last fault."""
        while not (healthy := [process for process in self._targets[target] if process not in self._struck]):
            await asyncio.sleep(0.05)
        return healthy[int(draw * len(healthy))]

    def strike(self, victim, action: str, draw: float) -> None:
        self._struck.add(victim)
        getattr(victim, action)()
        self._tasks.create_task(self._heal(victim, action, draw))

    async def _heal(self, victim, action: str, draw: float) -> None:
        if action == "pause":
            await asyncio.sleep((0.5 + 1.5 * draw) * self._stack.settings.lease_seconds)
            victim.resume()
        elif victim in (self._stack.queue, self._stack.cache):
            await asyncio.sleep(2 * draw)
            await asyncio.to_thread(victim.start)
        else:
            while victim.running:
                await asyncio.sleep(0.05)
            assert action == "kill" or victim.exit_status == 0, f"{victim.cause_of_death()} after SIGTERM"
            await asyncio.sleep(draw)
            await self._restart(victim)
        self._struck.remove(victim)

    async def _restart(self, victim) -> None:
        while True:
            if not victim.running:  # a service refuses to start while the queue is down
                victim.start()
            await asyncio.sleep(0.2)
            if self._stack.queue not in self._struck and await asyncio.to_thread(_is_ready, victim):
                return


def _is_ready(process) -> bool:
    try:
        return process.is_ready()
    except (AssertionError, Unavailable):  # it has exited, or the queue has just been struck
        return False
