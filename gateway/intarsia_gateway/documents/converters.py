"""Conversions run in processes of their own, since laying out a page would hold up the gateway's streams."""

import pickle
from functools import partial
from typing import Any

from intarsia.errors import QueueFull, error_from_code
from intarsia.settings import Settings
from intarsia_media.file_process import FileProcess
from intarsia_media.process_pool import ProcessPool

_AT_ONCE = 2  # each uses all cores; the second keeps a long file from holding up all others
_MAX_WAITING = 64


class Converters:
    def __init__(self, settings: Settings) -> None:
        self._pool = ProcessPool(partial(_Converter, settings), _AT_ONCE)
        self._num_open = 0

    async def convert(self, data: bytes, **request: object) -> dict[str, Any]:
        if self._num_open >= _AT_ONCE + _MAX_WAITING:
            raise QueueFull(f"{_MAX_WAITING} documents are waiting to be converted; try again")
        self._num_open += 1
        try:
            reply = await self._pool.run(lambda converter: converter.convert(data, request))
        finally:
            self._num_open -= 1
        if "refusal" in reply:
            raise error_from_code(*reply["refusal"])
        return reply

    def close(self) -> None:
        self._pool.close()


class _Converter(FileProcess):
    def __init__(self, settings: Settings) -> None:
        super().__init__(f"{__package__}.process")
        self._settings = pickle.dumps(settings)

    def convert(self, data: bytes, request: dict[str, object]) -> dict[str, Any]:
        return self._ask(self._settings + data, lengths=[len(self._settings), len(data)], **request)

    def kill(self) -> None:
        """It first withdraws its jobs and deletes its files."""
        self._process.terminate()

    def close(self) -> None:
        self._process.kill()
        super().close()

    def _cause_of_death(self, is_late: bool) -> str:
        return "the conversion stopped, perhaps for want of memory"
