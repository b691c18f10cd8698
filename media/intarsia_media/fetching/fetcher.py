"""From a URL to a file: redirects, retries, revalidation and the deadline."""

import asyncio
import hashlib
import importlib
import itertools
import random
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.client import responses
from typing import TYPE_CHECKING

from intarsia.errors import ImageError
from intarsia.jobs.data_url import file_limit, is_data_url, parse_data_url
from intarsia.settings import Settings
from intarsia_media.fetching.url_cache import Known, UrlCache, retry_after
from intarsia_media.fetching.urls import Target, parse_target

if TYPE_CHECKING:
    from intarsia_media.fetching.transport import Transport

Have = Callable[[str], Awaitable[bool]]

_REDIRECTS = {301, 302, 303, 307, 308}
_TRANSIENT = {408, 425, 429, 500, 502, 503, 504}
_FIRST_RETRY_SECONDS = 0.2


@dataclass(frozen=True)
class Fetched:
    content_hash: str  # SHA-256 in hex
    data: bytes | None = field(repr=False)


class Fetcher:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._cache = UrlCache(settings.url_cache_entries)
        self._transport: Transport | None = None
        self._downloads: dict[Target, asyncio.Future[Fetched]] = {}

    async def fetch(self, url: str, have: Have | None = None, is_video: bool = False) -> Fetched:
        """The file at an http(s) or data URL, or ImageError.

        `data` is None only if the content is known to be unchanged, and `have` said of its hash
        that the caller needs no bytes.
        """
        if is_data_url(url):
            limit = file_limit(self._settings, is_video)
            return await asyncio.to_thread(lambda: _hashed(parse_data_url(url, *limit)))
        target = parse_target(url)
        if self._transport is None:
            module = await asyncio.to_thread(importlib.import_module, "intarsia_media.fetching.transport")
            self._transport = self._transport or module.Transport(self._settings)
        seconds = self._settings.fetch_timeout
        deadline = asyncio.timeout(seconds)
        try:
            async with deadline:
                return await self._retry(self._transport, target, have, is_video, deadline.when() or 0)
        except TimeoutError:
            if not deadline.expired():
                raise
            raise ImageError(f"the download took longer than {seconds:g} s (--fetch-timeout)") from None

    async def close(self) -> None:
        if self._transport is not None:
            await self._transport.close()

    async def _retry(
        self, http: "Transport", target: Target, have: Have | None, is_video: bool, deadline: float
    ) -> Fetched:
        from intarsia_media.fetching.transport import TransientFailure

        tries = itertools.count(1)
        while True:
            try:
                return await self._follow(http, target, have, is_video)
            except TransientFailure as failure:
                tried = next(tries)
                wait = max(failure.wait, _FIRST_RETRY_SECONDS * 2 ** (tried - 1) * random.uniform(1, 1.5))
                if (
                    tried > self._settings.fetch_retries
                    or asyncio.get_running_loop().time() + wait > deadline
                ):
                    raise ImageError(
                        f"{failure}" + (f" (tried {tried} times)" if tried > 1 else "")
                    ) from None
            await asyncio.sleep(wait)

    async def _follow(self, http: "Transport", target: Target, have: Have | None, is_video: bool) -> Fetched:
        from intarsia_media.fetching.transport import TransientFailure

        limit = self._settings.max_redirects
        for _ in range(limit + 1):
            # Looked up at each hop, since a validator belongs to the URL that gave the file.
            known, data = await self._recall(target, have)
            if known and known.is_fresh:
                return Fetched(known.content_hash, data)
            with self._downloading(target) as download:
                conditions = known.conditions if known else {}
                reply = await http.get(target, conditions, file_limit(self._settings, is_video))
                if reply.status == 304 and known:
                    self._cache.remember(target, known.content_hash, reply.headers, confirmed=known)
                    return Fetched(known.content_hash, data)
                if reply.status in (200, 203):
                    fetched = await asyncio.to_thread(_hashed, reply.body)
                    self._cache.remember(target, fetched.content_hash, reply.headers)
                    download.set_result(fetched)
                    return fetched
            if reply.status not in _REDIRECTS or "location" not in reply.headers:
                reason = f"the origin answered HTTP {reply.status} {responses.get(reply.status, '')}".strip()
                if reply.status in _TRANSIENT:
                    raise TransientFailure(reason, retry_after(reply.headers))
                raise ImageError(reason)
            target = target.redirected(reply.headers["location"])
        raise ImageError(
            f"the URL redirects at least {limit + 1} times, and the limit is {limit} (--max-redirects)"
        )

    async def _recall(self, target: Target, have: Have | None) -> tuple[Known | None, bytes | None]:
        """What the URL last gave, if the caller has it, or if a download in progress brings its bytes."""
        known = self._cache.get(target)
        if known and have and await have(known.content_hash):
            return known, None
        if download := self._downloads.get(target):
            # Not for long: the file may prove uncacheable, and then needs the time for its own download.
            await asyncio.wait([download], timeout=self._settings.fetch_timeout / 4)
            if download.done() and not download.cancelled():
                known, fetched = self._cache.get(target), download.result()
                if known and known.content_hash == fetched.content_hash:
                    return known, fetched.data
        return None, None

    @contextmanager
    def _downloading(self, target: Target) -> Iterator[asyncio.Future[Fetched]]:
        """Callers that come for the URL meanwhile wait for the first such future."""
        download: asyncio.Future[Fetched] = asyncio.get_running_loop().create_future()
        self._downloads.setdefault(target, download)
        try:
            yield download
        finally:
            download.cancel()  # no effect once it has a result
            if self._downloads.get(target) is download:
                del self._downloads[target]


def _hashed(data: bytes) -> Fetched:
    return Fetched(hashlib.sha256(data).hexdigest(), data)
