"""Texts from all calls, through the text tower in packs. A text is cheap, so its vector is not stored."""

import asyncio
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from intarsia.errors import IntarsiaError, Unavailable
from intarsia.tensors import FloatArray
from intarsia_runtime.models.text_tower import FULL_PACK_TEXTS, FULL_PACK_TOKENS, Text, TextTower
from intarsia_vision.batching.tile_queue import TileQueue
from intarsia_vision.batching.tower_thread import TowerThread

log = logging.getLogger(__name__)

FULL_CPU_PACK_TOKENS = 512  # more would leave the cache, and lengthen the wait of a live query


@dataclass(frozen=True, eq=False)
class _Waiting:
    text: Text
    outcome: asyncio.Future[FloatArray | IntarsiaError]


class TextBatcher:
    def __init__(self, family: TextTower, tower: TowerThread) -> None:
        self._family, self.tower = family, tower
        self._queue: TileQueue[_Waiting] = TileQueue()
        self._has_work = asyncio.Event()
        self._tasks: list[asyncio.Task[None]] = []

    def start(self) -> None:
        # A second loop gets its pack ready while the first one's runs.
        self._tasks = [asyncio.create_task(self._dispatch()) for _ in range(2)]

    async def stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def pooled(self, texts: Sequence[Text], is_background: bool) -> list[FloatArray]:
        call, loop = object(), asyncio.get_running_loop()
        waiting = [_Waiting(text, loop.create_future()) for text in texts]
        for each in waiting:
            self._queue.add(each, call, is_background)
        self._has_work.set()
        try:
            rows = []
            for each in waiting:
                if isinstance(result := await each.outcome, IntarsiaError):
                    raise result
                rows.append(result)
            return rows
        finally:
            self._queue.withdraw(call, is_background)

    async def _dispatch(self) -> None:
        while True:
            await self._has_work.wait()
            if pack := self._take():
                for each, result in zip(pack, await self._encode(pack), strict=True):
                    if not each.outcome.done():
                        each.outcome.set_result(result)
            else:
                self._has_work.clear()

    def _take(self) -> list[_Waiting]:
        room = FULL_CPU_PACK_TOKENS if self.tower.encoder.on_cpu else FULL_PACK_TOKENS
        pack: list[_Waiting] = []
        while self._queue and room > 0 and len(pack) < FULL_PACK_TEXTS:
            pack += self._queue.take(1, type)
            room -= len(pack[-1].text.ids)
        return pack

    async def _encode(self, pack: Sequence[_Waiting]) -> list[FloatArray | IntarsiaError]:
        try:
            rows = await self.tower.encode(self._family.pack([each.text for each in pack]), 1)
            return list(rows.reshape(len(pack), -1).astype(np.float32, copy=False))
        except Unavailable as error:
            return [error] * len(pack)
        except Exception as error:
            if len(pack) > 1:  # one bad text must not fail the others
                return [result for each in pack for result in await self._encode([each])]
            log.warning("a text could not be encoded: %s", error)
            return [error if isinstance(error, IntarsiaError) else IntarsiaError(f"encoding failed: {error}")]
