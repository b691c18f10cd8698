"""The one thread that runs the encoder, so that the event loop never does."""

import asyncio
import contextlib
import gc
import logging
import os
import queue
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import numpy as np
import psutil

from intarsia.errors import IntarsiaError, Unavailable, describe
from intarsia.settings import Settings
from intarsia.transport.vision_pool import EncoderLost
from intarsia_runtime.devices import PassedOver, torch_version
from intarsia_runtime.models.text_tower import Tower
from intarsia_vision.encoders import ENCODERS, open_encoder
from intarsia_vision.encoders.base import Embeddings, Encoder, Inputs, sample_inputs

log = logging.getLogger(__name__)
T = TypeVar("T")

_LAST_PASS_SECONDS = 10


class TowerThread:
    encoder: Encoder
    passed_over: dict[str, PassedOver]

    def __init__(self, family: Tower, settings: Settings) -> None:
        self.family, self._settings = family, settings
        self._tasks: queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = queue.SimpleQueue()
        self._turn = asyncio.Lock()
        self.on_fallback: Callable[[], None] = lambda: None
        # Done, with the cause, once the thread has hung or died or its device has stopped working.
        self.broken: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        # A daemon, so that a hung pass cannot keep the process from exiting.
        self._thread = threading.Thread(target=self._work, name="tower", daemon=True)
        self._thread.start()

    async def open(self) -> None:
        """Call it before starting other threads: those that appear meanwhile count as the encoder's."""
        await self._call(self._open)

    async def close(self) -> None:
        self._tasks.put(None)
        if not self.broken.done():  # native code that is still running can crash an exiting interpreter
            await asyncio.to_thread(self._thread.join, _LAST_PASS_SECONDS)

    def mark_broken(self, cause: str) -> None:
        if not self.broken.done():
            self.broken.set_result(cause)

    async def encode(self, inputs: Inputs, count: int) -> Embeddings:
        """[count, rows, width], all finite.

        Raises EncoderLost if this pass ended the encoder, and Unavailable if an earlier one did.
        """
        seconds = self._settings.encoder_timeout_seconds
        async with self._turn:
            if self.broken.done():
                raise Unavailable(f"the encoder has stopped: {self.broken.result()}")
            encoder = self.encoder
            try:
                async with asyncio.timeout(seconds):
                    return await self._call(lambda: self._encode(inputs, count))
            except TimeoutError:
                self.mark_broken(f"a tower pass took over {seconds:g} s (--encoder-timeout-seconds)")
            except Unavailable as error:
                self.mark_broken(error.message)
            finally:
                if self.encoder is not encoder:
                    self.on_fallback()
            raise EncoderLost(f"the encoder has stopped: {self.broken.result()}")

    async def _call(self, function: Callable[[], T]) -> T:
        future: Future[T] = Future()
        self._tasks.put((function, future))
        return await asyncio.wrap_future(future)

    def _work(self) -> None:
        while task := self._tasks.get():
            function, future = task
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)
                except BaseException as error:
                    future.set_exception(Unavailable(f"its thread died of {error!r}"))
                    return
            del task, function, future  # or an idle thread would keep the last batch alive

    def _open(self) -> None:
        others = _thread_ids() - {threading.get_native_id()}
        self.encoder, self.passed_over = open_encoder(self.family, self._settings)
        if self.encoder.on_cpu:
            # Only now, or a busy machine would slow the start too. Later threads inherit the value.
            for thread_id in _thread_ids() - others:
                with contextlib.suppress(OSError):
                    os.setpriority(os.PRIO_PROCESS, thread_id, self._settings.encoder_nice)

    def _encode(self, inputs: Inputs, count: int) -> Embeddings:
        try:
            return self._checked_pass(inputs, count)
        except Exception as error:
            log.debug("a tower pass failed", exc_info=True)
            cause, overflowed = describe(error), isinstance(error, ArithmeticError)
        name = self.encoder.name
        if overflowed and self.encoder.overflows_like_torch and self._encodes_sample():
            raise IntarsiaError(f"the {name} encoder failed on it: {cause}")
        is_auto = ENCODERS.is_auto(ENCODERS.settings_for(self.family, self._settings))
        can_fall_back = is_auto and name != "torch" and bool(torch_version())
        try:
            if can_fall_back:
                self._fall_back(cause)
            else:
                self._checked_pass(sample_inputs(self.family), 1)  # tells a bad input from a broken device
        except Exception as error:
            raise Unavailable(f"{name} failed ({cause}), and then: {describe(error)}") from None
        if not can_fall_back:
            raise IntarsiaError(f"the {name} encoder failed on it: {cause}")
        return self._encode(inputs, count)

    def _checked_pass(self, inputs: Inputs, count: int) -> Embeddings:
        embeddings = self.encoder.encode(inputs, count)
        if not np.isfinite(embeddings).all():
            raise ArithmeticError(f"it gave NaN or infinity in {self.encoder.precision}")
        return embeddings

    def _encodes_sample(self) -> bool:
        try:
            self._checked_pass(sample_inputs(self.family), 1)
        except Exception:
            return False
        return True

    def _fall_back(self, cause: str) -> None:
        name = self.encoder.name
        log.warning("the %s encoder failed while serving, so Torch takes over: %s", name, cause)
        self.encoder.close()  # Torch may need its device memory
        gc.collect()
        self.encoder = ENCODERS.open_named("torch", self.family, self._settings)
        self.passed_over = {**self.passed_over, name: PassedOver(name, f"it failed while serving: {cause}")}


def _thread_ids() -> set[int]:
    """Empty except on Linux, the only system where a nice value belongs to a thread."""
    return {thread.id for thread in psutil.Process().threads()} if sys.platform == "linux" else set()
