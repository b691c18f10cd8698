"""One HTTP exchange under the address policy. Importing this loads aiohttp."""

import asyncio
import io
import os
import socket
import ssl
from collections.abc import Mapping
from contextlib import AsyncExitStack
from dataclasses import dataclass
from importlib.metadata import version
from weakref import WeakValueDictionary

import aiohttp
from aiohttp.abc import ResolveResult
from yarl import URL

from intarsia.errors import ImageError
from intarsia.jobs.data_url import file_too_large
from intarsia.settings import Settings
from intarsia_media.budget import MemoryBudget
from intarsia_media.fetching.addresses import AddressPolicy, literal_address, refusal
from intarsia_media.fetching.urls import Target

_CONNECT_SECONDS = 10
_MAX_HEADER_BYTES = 64 * 1024  # security policies and signed redirects outgrow aiohttp's 8 KiB
_MAX_DRAINED_BYTES = 16 * 1024
_UNBUDGETED_BYTES = 2 * 2**20  # so ordinary photos never wait for large, slow files


class TransientFailure(Exception):
    """Another try may work."""

    def __init__(self, reason: str, wait: float = 0) -> None:
        super().__init__(reason)
        self.wait = wait


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Mapping[str, str]  # with lower-case names
    body: bytes  # empty unless the status is 200 or 203


class _PolicyResolver(aiohttp.ThreadedResolver):
    """The connector dials only what this returns, so no second look-up can swap the address."""

    def __init__(self, policy: AddressPolicy) -> None:
        super().__init__()
        self._policy = policy

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        found = await super().resolve(host, port, family)
        permitted = [entry for entry in found if self._policy.permits(host, port, entry["host"])]
        if not permitted:
            raise refusal(host)
        return permitted


class Transport:
    def __init__(self, settings: Settings) -> None:
        self._max_host_fetches = settings.max_host_fetches
        self._host_slots: WeakValueDictionary[str, asyncio.Semaphore] = WeakValueDictionary()
        self._budget = MemoryBudget(settings.fetch_memory_mb * 2**20)
        self._proxy = settings.fetch_proxy
        self._policy = AddressPolicy(settings.allow_host)
        connector = aiohttp.TCPConnector(
            limit=settings.max_fetches,
            # The proxy is the operator's own choice, and usually private.
            resolver=aiohttp.ThreadedResolver() if self._proxy else _PolicyResolver(self._policy),
        )
        self._session = aiohttp.ClientSession(
            connector=connector,
            cookie_jar=aiohttp.DummyCookieJar(),  # one user's cookies must not reach another's fetch
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            headers={
                "User-Agent": f"Intarsia/{version('intarsia')} (image fetcher for a vision-language model)",
                # Naming AVIF or WebP would make CDNs recompress the picture.
                "Accept": "image/jpeg, image/png, */*;q=0.8",
            },
            max_line_size=_MAX_HEADER_BYTES,
            max_field_size=_MAX_HEADER_BYTES,
        )

    async def get(self, target: Target, headers: Mapping[str, str], limit: tuple[int, str]) -> Reply:
        """Follows no redirect. Raises ImageError or TransientFailure, and neither quotes the URL."""
        if target.authorization:
            headers = {**headers, "Authorization": target.authorization}
        slot = self._host_slots.setdefault(target.origin, asyncio.Semaphore(self._max_host_fetches))
        await self._check(target)
        try:
            async with (
                slot,
                self._session.get(
                    URL(target.url, encoded=True), headers=headers, allow_redirects=False, proxy=self._proxy
                ) as response,
            ):
                named = {name.lower(): response.headers[name] for name in response.headers}
                if "cache-control" in named:
                    named["cache-control"] = ",".join(response.headers.getall("cache-control"))
                return Reply(response.status, named, await self._read(response, *limit))
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError) as error:
            raise _explain(error, "the proxy" if self._proxy else target.host) from None

    async def close(self) -> None:
        await self._session.close()

    async def _check(self, target: Target) -> None:
        """The cases that never reach the connector's resolver: an address, or a name behind a proxy."""
        host, port = target.host, target.port
        if literal_address(host):
            addresses = [host]
        elif self._proxy and not self._policy.opens_name(host, port):
            try:
                found = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
            except OSError:
                raise ImageError(
                    f"{host} does not resolve here, so its address cannot be checked; "
                    f"the server's --allow-host {host} would leave it to the proxy"
                ) from None
            addresses = [str(entry[4][0]) for entry in found]
        else:
            return
        if not all(self._policy.permits(host, port, address) for address in addresses):
            raise refusal(host)

    async def _read(self, response: aiohttp.ClientResponse, max_bytes: int, flag: str) -> bytes:
        declared = response.content_length
        if response.status not in (200, 203):
            if declared and declared <= _MAX_DRAINED_BYTES:
                await response.content.read(_MAX_DRAINED_BYTES)  # lets the connection be used again
            return b""
        if declared and declared > max_bytes:
            raise file_too_large(declared, max_bytes, flag)
        body = io.BytesIO()
        most_bytes = declared if declared and "content-encoding" not in response.headers else max_bytes
        async with AsyncExitStack() as held:
            async for chunk in response.content.iter_any():  # decompressed a bounded piece at a time
                if (size := body.tell() + len(chunk)) > max_bytes:
                    raise file_too_large(size, max_bytes, flag, at_least=True)
                if body.tell() <= _UNBUDGETED_BYTES < size:
                    # All at once, since downloads that each held a part could wait for each other.
                    await held.enter_async_context(self._budget.hold(most_bytes))
                body.write(chunk)
        return body.getvalue()


def _explain(error: Exception, peer: str) -> ImageError | TransientFailure:
    # aiohttp's own messages quote the URL with its query, and the proxy's with its password.
    match error:
        case aiohttp.ClientConnectorCertificateError(certificate_error=ssl.SSLCertVerificationError() as bad):
            return ImageError(f"the TLS certificate is not trusted: {bad.verify_message}")
        case aiohttp.ClientSSLError():
            return ImageError("the TLS handshake failed")
        case aiohttp.ClientConnectorDNSError():
            kind = TransientFailure if error.os_error.errno == socket.EAI_AGAIN else ImageError
            return kind(f"the name of {peer} does not resolve")
        case aiohttp.ClientHttpProxyError():
            return ImageError(f"the proxy answered HTTP {error.status}")
        case TimeoutError():
            return TransientFailure(f"{peer} accepted no connection within {_CONNECT_SECONDS} s")
        case aiohttp.ClientConnectorError():
            cause = os.strerror(error.errno).lower() if error.errno else "no address answered"
            return TransientFailure(f"cannot connect to {peer}: {cause}")
        case aiohttp.ClientPayloadError():
            return TransientFailure("the download was cut short, or its compression is damaged")
        case aiohttp.ClientConnectionError() | OSError():
            return TransientFailure(f"{peer} dropped the connection")
    return ImageError(f"{peer} did not answer in valid HTTP, or used an unknown content encoding")
