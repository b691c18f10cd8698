"""Build the images, start the compose file and use it. Exits 0 only if every check held.

It needs Python, and Docker or Podman with its `compose` command. The stack gets a name, volumes, a port and
Redis servers of its own, and is removed afterwards. Other settings come from `.env`, as usual.
"""

import argparse
import base64
import http.client
import json
import os
import re
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
SAMPLE = base64.b64encode((ROOT / "docs" / "images" / "sample.png").read_bytes()).decode()
QUESTION, ANSWER = "What colour is the house?", "red"
ENGINES = ("docker", "podman")
ROLES = ("vision", "worker", "gateway")
LONG_ANSWER_TOKENS = 1000  # several seconds' worth, so that the kill comes before its end
SETTLING_SECONDS = 3  # for an answer that had ended before the kill to arrive
PATIENCE_SECONDS = 600

# gRPC and Redis are not published, so this runs in a container. The image arrives on standard input.
INSIDE = """
import base64, json, os, sys
import av, numpy
from intarsia import Client
from intarsia.settings import load_settings
from intarsia_media.font_check import missing_scripts

image, question = base64.b64decode(sys.stdin.read()), sys.argv[1]
with Client() as client:
    [[piece]] = client.embed([image], detail="low", tensors=True)
    answer = client.wait(client.submit(question, [image], max_tokens=32), timeout=600).text
print(json.dumps({
    "user": os.getuid(),
    "missing_fonts": missing_scripts(load_settings()),
    "reads_video": "h264" in av.codecs_available,
    "shape": piece.tensor.shape,
    "spread": float(piece.tensor.astype(numpy.float32).std()),
    "answer": answer,
}))
"""


class Failure(Exception):
    pass


def require(is_met: object, what: str) -> None:
    if not is_met:
        raise Failure(f"not so: {what}")
    print(f"ok: {what}", flush=True)


def objection(engine: str, base: str) -> str:
    """Why this engine cannot run the check, or nothing."""
    if not shutil.which(engine):
        return "it is not installed"
    trials = {
        "it cannot run a container": ["run", "--rm", base, "true"],
        "it has no Compose": ["compose", "ls"],
    }
    for problem, arguments in trials.items():
        done = subprocess.run([engine, *arguments], stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode:
            return f"{problem}: {' '.join(done.stderr.split())[-600:]}"
    return ""


def choose_engine(engines: tuple[str, ...], base: str) -> str:
    objections = []
    for engine in engines:
        if not (reason := objection(engine, base)):
            return engine
        objections.append(f"\n  {engine}: {reason}")
    raise Failure(f"no container ran, and nothing was checked{''.join(objections)}")


class Compose:
    """One stack, and the address and key of its gateway."""

    def __init__(self, engine: str, overrides: list[Path]) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"127.0.0.1:{free.getsockname()[1]}"
        self.key = secrets.token_hex(16)
        files = [f"--file={path}" for path in (ROOT / "docker-compose.yml", *overrides)]
        self._command = [engine, "compose", f"--project-name=intarsia-check-{secrets.token_hex(4)}", *files]
        # Empty addresses win over those in .env, and stand for the stack's own servers.
        own_servers = {"INTARSIA_REDIS_URL": "", "INTARSIA_CACHE_URL": ""}
        self._variables = {"HTTP_ADDRESS": self.address, "INTARSIA_API_KEY": self.key, **own_servers}

    def __call__(self, *arguments: str, given: str | None = None, check: bool = True) -> str:
        """With `given` as its standard input, the output is returned instead of shown."""
        done = subprocess.run(
            [*self._command, *arguments],
            env=os.environ | self._variables,
            input=given or "",
            stdout=subprocess.PIPE if given else None,
            text=True,
        )
        if check and done.returncode:
            raise Failure(f"`compose {arguments[0]}` exited with {done.returncode}")
        return done.stdout


def stream_chat(compose: Compose, question: str, **fields: Any) -> Iterator[str]:
    """The pieces of an answer about the sample, from the published port."""
    image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{SAMPLE}"}}
    messages = [{"role": "user", "content": [image, {"type": "text", "text": question}]}]
    body = json.dumps({"model": "any", "messages": messages, "temperature": 0, "stream": True, **fields})
    headers = {"authorization": f"Bearer {compose.key}", "content-type": "application/json"}
    connection = http.client.HTTPConnection(compose.address, timeout=PATIENCE_SECONDS)
    try:
        connection.request("POST", "/v1/chat/completions", body, headers)
        reply = connection.getresponse()
        if reply.status != 200:
            raise Failure(f"the gateway answered {reply.status}: {reply.read().decode()}")
        for data in (line.removeprefix(b"data: ") for line in reply if line.startswith(b"data: ")):
            if data.strip() == b"[DONE]":
                return
            if "error" in (chunk := json.loads(data)):
                raise Failure(f"the answer failed: {chunk['error']}")
            yield from filter(None, (choice["delta"].get("content") for choice in chunk["choices"]))
        raise Failure("the gateway's stream broke off")
    except (OSError, http.client.HTTPException) as error:
        raise Failure(f"the gateway at {compose.address} failed: {error!r}") from None
    finally:
        connection.close()


def look_inside(compose: Compose) -> dict[str, Any]:
    printed = compose("exec", "-T", "gateway", "python", "-c", INSIDE, QUESTION, given=SAMPLE)
    return json.loads(printed.splitlines()[-1])


def check_image(found: dict[str, Any]) -> None:
    require(found["user"] != 0, f"roles do not run as root (user {found['user']})")
    require(not found["missing_fonts"], f"PDFs have their fonts (missing: {list(found['missing_fonts'])})")
    require(found["reads_video"], "PyAV has its codecs")


def check_answers(compose: Compose, found: dict[str, Any]) -> None:
    require(0 < found["spread"] < float("inf"), f"gRPC gives an embedding ({found['shape']})")
    require(ANSWER in found["answer"].lower(), f"the queue answers rightly ({found['answer']!r})")
    answer = "".join(stream_chat(compose, QUESTION, max_tokens=32))
    require(answer == found["answer"], f"HTTP gives the same answer ({answer!r})")


def check_a_kill(compose: Compose) -> None:
    fields = {"max_tokens": LONG_ANSWER_TOKENS, "ignore_eos": True, "skip_special_tokens": False}
    question = "Describe this picture in detail."
    pieces = stream_chat(compose, question, **fields)
    first = next(pieces, "")
    rest = in_background(lambda: "".join(pieces))
    compose("kill", "--signal=SIGKILL", "worker")
    require(
        wait([rest], timeout=SETTLING_SECONDS).not_done,
        "the worker is killed mid-answer, and the stream waits",
    )
    compose("up", "--wait", "--no-deps", "--no-recreate", "worker")
    if wait([rest], timeout=PATIENCE_SECONDS).not_done:
        raise Failure(f"the answer had not ended {PATIENCE_SECONDS} s after the new worker started")
    undisturbed = "".join(stream_chat(compose, question, **fields))
    require(first + rest.result() == undisturbed, "a new worker finishes it, with nothing repeated or lost")


def in_background(work: Callable[[], str]) -> Future[str]:
    """Unlike a pool's thread, this one does not keep a failed check from ending."""
    future: Future[str] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future


def check_stack(compose: Compose) -> None:
    compose("build")
    try:
        compose("up", "--wait")
        found = look_inside(compose)
        check_image(found)
        check_answers(compose, found)
        check_a_kill(compose)
    except Failure:
        compose("logs", "--tail=40", check=False)
        raise
    finally:
        compose("down", "--volumes", "--rmi=local", check=False)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--engine", choices=ENGINES, help="default: the first that can run a container")
    parser.add_argument("--base", help="a Debian or Ubuntu image with Python 3.11 or later, to build on")
    parser.add_argument("--redis-image", help="an image with Redis 7 or later, whose user `redis` owns /data")
    parser.add_argument("--file", type=Path, action="append", default=[], help="a further compose file")
    options = parser.parse_args()
    services: dict[str, Any] = {}
    if options.base:
        services |= {role: {"build": {"args": {"BASE": options.base}}} for role in ROLES}
    if options.redis_image:
        services |= {name: {"image": options.redis_image} for name in ("secrets", "queue", "cache")}
    [usual_base] = re.findall(r"^ARG BASE=(\S+)", (ROOT / "deploy" / "Dockerfile").read_text(), re.M)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the stack is removed
    try:
        engine = choose_engine((options.engine,) if options.engine else ENGINES, options.base or usual_base)
        with tempfile.TemporaryDirectory() as folder:
            (images := Path(folder, "images.yml")).write_text(json.dumps({"services": services}))
            check_stack(Compose(engine, [*map(Path.resolve, options.file), images]))
    except Failure as failure:
        sys.exit(f"FAILED: {failure}")
    except KeyboardInterrupt:
        sys.exit("FAILED: interrupted")
    print(f"PASSED with {engine}")


if __name__ == "__main__":
    main()
