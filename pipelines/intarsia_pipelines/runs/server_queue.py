"""What a whole run needs of a gateway besides its queue: its offers, and a limit on open streams."""

import asyncio
from collections.abc import AsyncGenerator
from contextlib import aclosing

from intarsia.client.gateways import Gateways
from intarsia.errors import ConfigError, IntarsiaError, Unavailable
from intarsia.transport.offers import Offers
from intarsia.v1.jobs_pb2 import Event

# Each stream holds a socket, and a process may be allowed as few as 256. Other jobs' logs wait on the server.
MAX_STREAMS = 192


class ServerQueue(Gateways):
    def __init__(self, address: str, api_key: str | None) -> None:
        try:
            super().__init__([address if "://" in address else f"http://{address}"], None)
        except ConfigError:
            raise ConfigError("--server looks like http://HOST:PORT, and its key goes in --api-key") from None
        super().__init__([str(self._current)], api_key)
        self._address = str(self._current.parent).rstrip("/")
        self._streams = asyncio.Semaphore(MAX_STREAMS)

    async def offers(self) -> Offers:
        try:
            return Offers.from_json(await self._call("GET", "queue"))
        except Unavailable:
            raise
        except (IntarsiaError, AttributeError, KeyError, TypeError, ValueError) as error:
            raise self._refusal(error) from None

    async def follow(self, job_id: str, after: int = 0) -> AsyncGenerator[tuple[int, Event]]:
        async with self._streams, aclosing(super().follow(job_id, after)) as events:
            async for event in events:
                yield event

    def _refusal(self, error: Exception) -> ConfigError:
        if isinstance(error, ConfigError) and "API key" in error.message:
            problem = "does not accept this API key" if self._headers else "needs an API key"
            return ConfigError(f"{self._address} {problem}; set INTARSIA_API_KEY or --api-key")
        cause = f" ({error.message})" if isinstance(error, IntarsiaError) else ""
        return ConfigError(f"{self._address} is not an Intarsia server of this release{cause}")
