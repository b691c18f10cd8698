"""The queue of a server that is known by its HTTP address. Jobs reach it exactly as they would by Redis."""

import asyncio
import json
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing, suppress
from typing import Any

import pybase64
from google.protobuf.json_format import MessageToDict

from intarsia.client.gateways import Gateways
from intarsia.errors import ConfigError, IntarsiaError, NotFound, Unavailable
from intarsia.jobs.builder import Submission
from intarsia.transport.offers import Offers
from intarsia.v1.jobs_pb2 import Event

# Each stream holds a socket, and a process may be allowed as few as 256. Other jobs' logs wait on the server.
MAX_STREAMS = 192
# A file this large is not sent again while an earlier job holds it, as for the pages of one PDF.
LENT_BYTES = 2**18
MAX_LENDERS = 64


class ServerQueue(Gateways):
    def __init__(self, address: str, api_key: str | None) -> None:
        try:
            super().__init__([address if "://" in address else f"http://{address}"], None)
        except ConfigError:
            raise ConfigError("--server looks like http://HOST:PORT, and its key goes in --api-key") from None
        super().__init__([str(self._current)], api_key)
        self._address = str(self._current.parent).rstrip("/")
        self._streams = asyncio.Semaphore(MAX_STREAMS)
        self._lenders: dict[str, str] = {}  # the latest job of each large file, by handle

    async def offers(self) -> Offers:
        try:
            return Offers.from_json(await self._call("GET", "queue"))
        except Unavailable:
            raise
        except (IntarsiaError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise self._refusal(error) from None

    async def submit_group(
        self, submissions: Sequence[Submission], idempotency_keys: Sequence[str | None]
    ) -> list[str]:
        """A job has its id already, so one whose reply was lost can be sent again."""
        files = {handle: data for each in submissions for handle, data in each.uploads.items()}

        async def send(lenders: Mapping[str, str]) -> list[str]:
            body = await asyncio.to_thread(_body, submissions, idempotency_keys, files, lenders)
            reply = await self._call("POST", "queue", body, headers={"content-type": "application/json"})
            job_ids: list[str] = reply["ids"]
            for submission, job_id in zip(submissions, job_ids, strict=True):
                self._note_lender(job_id, submission.uploads)
            return job_ids

        if lenders := {handle: self._lenders[handle] for handle in files.keys() & self._lenders}:
            with suppress(NotFound):  # the lender has finished, and its files are gone
                return await send(lenders)
        return await send({})

    async def follow(self, job_id: str, after: int = 0) -> AsyncGenerator[tuple[int, Event]]:
        async with self._streams, aclosing(super().follow(job_id, after)) as events:
            async for event in events:
                yield event

    def _note_lender(self, job_id: str, files: Mapping[str, bytes]) -> None:
        for handle, data in files.items():
            if len(data) >= LENT_BYTES:
                self._lenders.pop(handle, None)
                self._lenders[handle] = job_id
        for handle in list(self._lenders)[:-MAX_LENDERS]:
            del self._lenders[handle]

    def _refusal(self, error: Exception) -> ConfigError:
        if isinstance(error, ConfigError) and "API key" in error.message:
            problem = "does not accept this API key" if self._headers else "needs an API key"
            return ConfigError(f"{self._address} {problem}; set INTARSIA_API_KEY or --api-key")
        cause = f" ({error.message})" if isinstance(error, IntarsiaError) else ""
        return ConfigError(f"{self._address} is not an Intarsia server of this release{cause}")


def _body(
    submissions: Sequence[Submission],
    keys: Sequence[str | None],
    files: Mapping[str, bytes],
    lenders: Mapping[str, str],
) -> bytes:
    jobs = [
        {"job": MessageToDict(each.job, preserving_proto_field_name=True), "idempotency_key": key}
        for each, key in zip(submissions, keys, strict=True)
    ]
    sent = [pybase64.b64encode_as_string(data) for handle, data in files.items() if handle not in lenders]
    body: dict[str, Any] = {"jobs": jobs, "files": sent, "files_of_jobs": lenders}
    return json.dumps(body).encode()
