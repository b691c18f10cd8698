"""A gateway's HTTP API, as the checks use it."""

import http.client
import json
import re
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from scripts.containers import Failure

PATIENCE_SECONDS = 1800  # enough for an emulated machine on a busy host
T = TypeVar("T")


def wait_for(look: Callable[[], T], what: str, every: float = 1) -> T:
    """The first true value of `look`, which may fail until then."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(Failure):
            if found := look():
                return found
        time.sleep(every)
    raise Failure(f"waited {PATIENCE_SECONDS} s for {what}")


def chat(question: str, png: str | None = None, **fields: Any) -> dict[str, Any]:
    """A request's body. `png` is in Base64."""
    images = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{png}"}}] if png else []
    messages = [{"role": "user", "content": [*images, {"type": "text", "text": question}]}]
    return {"model": "any", "messages": messages, "temperature": 0, "max_tokens": 32, **fields}


@dataclass(frozen=True)
class Gateway:
    address: str
    key: str

    @contextmanager
    def _reply(self, method: str, path: str, body: Any, kind: str) -> Iterator[http.client.HTTPResponse]:
        headers = {"authorization": f"Bearer {self.key}", "content-type": kind}
        try:
            with closing(http.client.HTTPConnection(self.address, timeout=PATIENCE_SECONDS)) as connection:
                connection.request(
                    method, path, json.dumps(body) if isinstance(body, dict) else body, headers
                )
                if (reply := connection.getresponse()).status >= 300:
                    raise Failure(f"the gateway answered {reply.status}: {reply.read().decode()}")
                yield reply
        except (OSError, http.client.HTTPException) as error:
            raise Failure(f"the gateway at {self.address} failed: {error!r}") from None

    def call(self, method: str, path: str, body: Any = None, kind: str = "application/json") -> Any:
        with self._reply(method, path, body, kind) as reply:
            return json.load(reply)

    def stream(self, body: dict[str, Any]) -> Iterator[str]:
        """The pieces of a chat's answer."""
        with self._reply(
            "POST", "/v1/chat/completions", body | {"stream": True}, "application/json"
        ) as reply:
            for data in (line.removeprefix(b"data: ") for line in reply if line.startswith(b"data: ")):
                if data.strip() == b"[DONE]":
                    return
                if "error" in (chunk := json.loads(data)):
                    raise Failure(f"the answer failed: {chunk['error']}")
                yield from filter(None, (choice["delta"].get("content") for choice in chunk["choices"]))
        raise Failure("the gateway's stream broke off")

    def submit(self, body: dict[str, Any]) -> str:
        return self.call("POST", "/v1/jobs", body)["id"]

    def finished(self, job_id: str) -> dict[str, Any]:
        """The job once it has completed. One that is unknown or fails is a Failure."""
        while (job := self.call("GET", f"/v1/jobs/{job_id}"))["status"] in ("queued", "running"):
            time.sleep(1)  # its deadline ends it
        if job["status"] != "completed":
            raise Failure(f"{job_id} is {job['status']}: {job['error']}")
        return job

    def metric(self, name: str) -> dict[str, float]:
        """Its values, by their labels."""
        with self._reply("GET", "/metrics", None, "text/plain") as reply:
            found = re.findall(rf"^intarsia_{name}(?:{{(.*)}})? (\S+)$", reply.read().decode(), re.M)
        return {labels: float(value) for labels, value in found}

    def processes(self, role: str) -> float:
        return sum(count for labels, count in self.metric("processes").items() if f'"{role}"' in labels)

    def wait_until_ready(self) -> None:
        wait_for(lambda: self.call("GET", "/readyz"), f"{self.address} to be ready", every=3)
