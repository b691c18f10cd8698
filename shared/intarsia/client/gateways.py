"""The queue as the client and the commands reach it over HTTP: through whichever gateway answers."""

import asyncio
import io
import json
import random
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import cached_property
from typing import Any

import aiohttp
from google.protobuf.json_format import Parse, ParseError
from yarl import URL

from intarsia.client.gateway_requests import PROTOBUF, error_of_reply, needs_redis, request_body
from intarsia.errors import ConfigError, NotFound, Unavailable, UnknownFormat
from intarsia.jobs.builder import Submission
from intarsia.jobs.keys import job_shard
from intarsia.queue.producer import FIRST_CONTACT_SECONDS, OUTAGE_SECONDS
from intarsia.v1.jobs_pb2 import Event
from intarsia.v1.vision_pb2 import RerankReply, RerankRequest, VectorsReply, VectorsRequest

CONNECT_SECONDS = 3
SILENCE_SECONDS = 30  # three of a gateway's keep-alive periods
CALL_SECONDS = 600  # for an embedder's reply, which may wait for its model to be built
ROUND_SECONDS = 0.25  # the pause once every gateway has failed
# A file this large is not sent again while an earlier job holds it, as for the pages of one PDF.
LENT_BYTES = 2**18
MAX_LENDERS = 64


class _Outage:
    """The failures in a row of one call."""

    def __init__(self, patience: float, num_gateways: int) -> None:
        self._patience = patience
        self._num_gateways = num_gateways
        self._began = 0.0
        self._failures = 0

    async def endure(self, error: Unavailable) -> None:
        self._began = self._began if self._failures else time.monotonic()
        self._failures += 1
        if self._failures % self._num_gateways == 0:
            if time.monotonic() - self._began > self._patience:
                raise error
            await asyncio.sleep(ROUND_SECONDS)


class Gateways:
    """JobQueue's methods for a producer. It stays with one gateway until that one fails."""

    def __init__(self, urls: Sequence[str], api_key: str | None) -> None:
        self._bases = list(dict.fromkeys(map(_api_base, urls)))
        if not self._bases:
            raise ConfigError("the list of gateways is empty")
        self._current = random.choice(self._bases)  # spreads clients over the gateways
        if api_key and not (api_key.isascii() and api_key.strip().isprintable()):
            raise ConfigError("an API key must be printable ASCII")
        self._headers = {"authorization": f"Bearer {api_key.strip()}"} if api_key else {}
        self._has_reached_one = False
        self._lenders: dict[str, str] = {}  # the latest job of each large file, by handle

    async def submit(self, submission: Submission, idempotency_key: str | None = None) -> str:
        if not submission.job.HasField("chat"):
            raise needs_redis("token_ids")
        submission.job.ClearField("id")  # so the gateway chooses the model, as it does for any request
        # There is always a key, so that a request whose reply was lost can be sent again.
        key = secrets.token_hex(16) if idempotency_key is None else idempotency_key
        return (await self.submit_group([submission], [key]))[0]

    async def submit_group(
        self, submissions: Sequence[Submission], idempotency_keys: Sequence[str | None]
    ) -> list[str]:
        """A job has its id or its key already, so one whose reply was lost can be sent again."""
        files = {handle: data for each in submissions for handle, data in each.uploads.items()}

        async def send(lenders: Mapping[str, str]) -> list[str]:
            body = await asyncio.to_thread(request_body, submissions, idempotency_keys, files, lenders)
            reply = await self._call("POST", "queue", body, headers={"content-type": "application/json"})
            job_ids: list[str] = reply["ids"]
            for submission, job_id in zip(submissions, job_ids, strict=True):
                self._note_lender(job_id, submission.uploads)
            return job_ids

        if lenders := {handle: self._lenders[handle] for handle in files.keys() & self._lenders}:
            with suppress(NotFound):  # the lender has finished, and its files are gone
                return await send(lenders)
        return await send({})

    async def cancel(self, job_id: str) -> bool:
        if (await self._call("GET", _job_path(job_id)))["status"] not in ("queued", "running"):
            return False
        return bool((await self._call("POST", f"{_job_path(job_id)}/cancel"))["status"] == "cancelled")

    async def follow(self, job_id: str, after: int = 0) -> AsyncGenerator[tuple[int, Event]]:
        path, after = _job_path(job_id), min(max(after, 0), 10**14)
        outage = _Outage(OUTAGE_SECONDS if self._has_reached_one else FIRST_CONTACT_SECONDS, len(self._bases))
        while True:
            try:
                async with self._reply(
                    "GET", f"{path}/events", headers={"last-event-id": str(after)}
                ) as reply:
                    if reply.status == 204:
                        return
                    outage = _Outage(OUTAGE_SECONDS, len(self._bases))
                    async for number, event in _events(reply.content):
                        after = number
                        yield number, event
                        if event.HasField("final"):
                            return
                # A stream never says why it ends early. If the job is at fault, this raises the cause.
                async with self._reply("GET", path):
                    await asyncio.sleep(ROUND_SECONDS)
            except Unavailable as error:
                await outage.endure(error)

    async def vectors(self, request: VectorsRequest) -> VectorsReply:
        return VectorsReply.FromString(await self._call_embedder("vectors", request.SerializeToString()))

    async def rerank(self, request: RerankRequest) -> RerankReply:
        return RerankReply.FromString(await self._call_embedder("rerank", request.SerializeToString()))

    async def close(self) -> None:
        if "_session" in vars(self):
            await self._session.close()

    def _note_lender(self, job_id: str, files: Mapping[str, bytes]) -> None:
        for handle, data in files.items():
            if len(data) >= LENT_BYTES:
                self._lenders.pop(handle, None)
                self._lenders[handle] = job_id
        for handle in list(self._lenders)[:-MAX_LENDERS]:
            del self._lenders[handle]

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # each stream holds a connection
            headers=self._headers,
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=SILENCE_SECONDS),
        )

    async def _call(self, method: str, path: str, body: bytes = b"", **options: Any) -> dict[str, Any]:
        reply: dict[str, Any] = json.loads(await self._read(method, path, body, **options))
        return reply

    async def _call_embedder(self, name: str, body: bytes) -> bytes:
        timeout = aiohttp.ClientTimeout(sock_connect=CONNECT_SECONDS, sock_read=CALL_SECONDS)
        return await self._read(
            "POST", f"calls/{name}", body, headers={"content-type": PROTOBUF}, timeout=timeout
        )

    async def _read(self, method: str, path: str, body: bytes, **options: Any) -> bytes:
        outage = _Outage(FIRST_CONTACT_SECONDS, len(self._bases))
        while True:
            try:
                async with self._reply(
                    method, path, data=io.BytesIO(body) if body else None, **options
                ) as reply:
                    return await reply.read()
            except Unavailable as error:
                await outage.endure(error)

    @asynccontextmanager
    async def _reply(self, method: str, path: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        """One try. After Unavailable, the next goes to another gateway."""
        base = self._current
        try:
            async with self._session.request(method, base / path, allow_redirects=False, **options) as reply:
                if reply.status >= 300:
                    raise error_of_reply(reply.status, await reply.read())
                if reply.status != 204 and reply.content_type not in (
                    "application/json",
                    "text/event-stream",
                    PROTOBUF,
                ):
                    raise ConfigError(f"{base.origin()} does not answer like a gateway")
                self._has_reached_one = True
                yield reply
        except (aiohttp.ClientError, OSError, Unavailable) as error:
            if self._current == base:  # other calls may have moved on already
                self._current = self._bases[(self._bases.index(base) + 1) % len(self._bases)]
            cause = " ".join(str(error).split()) or type(error).__name__
            raise Unavailable(f"the gateway at {base.origin()} is unavailable: {cause}") from None


def _api_base(url: str) -> URL:
    try:
        base = URL(url.strip().rstrip("/").removesuffix("/v1"))
        if base.scheme in ("http", "https") and base.host and not (base.user or base.password or base.query):
            return base / "v1"
    except ValueError:
        pass
    raise ConfigError("a gateway's URL looks like http://HOST:PORT, and its key goes in `api_key`")


def _job_path(job_id: str) -> str:
    job_shard(job_id)  # raises NotFound for anything that could leave its place in the path
    return f"jobs/{job_id}"


async def _events(content: aiohttp.StreamReader) -> AsyncIterator[tuple[int, Event]]:
    """Split by hand, since aiohttp limits a line's length and an event with log probabilities is long."""
    unended, number = b"", 0
    async for chunk in content.iter_any():
        *lines, unended = (unended + chunk).split(b"\n")
        for line in lines:
            try:
                if line.startswith(b"id:"):
                    number = int(line[3:])
                elif line.startswith(b"data:"):
                    yield number, Parse(line[5:], Event(), ignore_unknown_fields=True)
            except (ValueError, ParseError):
                raise UnknownFormat("the gateway sent something that is not a job's event") from None
