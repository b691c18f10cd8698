"""What a stack of containers must do, on any engine."""

import base64
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from scripts.containers import ROOT, Failure, require
from scripts.containers.compose import Compose
from scripts.containers.gateway import chat, wait_for

SAMPLE = base64.b64encode((ROOT / "docs" / "images" / "sample.png").read_bytes()).decode()
QUESTION = "What colour is the house?"
LONG_ANSWER_TOKENS = 400  # so that the kill comes before its end


def look_inside(compose: Compose) -> dict[str, Any]:
    probe = Path(__file__).with_name("probe.py").read_text()
    printed = compose("exec", "-T", "gateway", "python", "-c", probe, QUESTION, given=SAMPLE)
    return json.loads(printed.splitlines()[-1])


def check_image(compose: Compose, found: dict[str, Any]) -> None:
    image = compose.ask_engine("inspect", "--format={{.Image}}", *compose.containers("worker"))
    size = int(compose.ask_engine("image", "inspect", "--format={{.Size}}", image))
    print(f"The worker's image has {size / 1e6:,.0f} MB", flush=True)
    require(found["user"] != 0 and found["is_read_only"], "roles are not root, and cannot change their image")
    require(not found["missing_fonts"], f"PDFs have their fonts (missing: {list(found['missing_fonts'])})")
    require(found["reads_video"], "PyAV has its codecs")


def check_answers(compose: Compose, found: dict[str, Any], right_word: str | None) -> None:
    require(0 < found["spread"] < float("inf"), f"gRPC gives an embedding ({found['shape']})")
    is_right = found["answer"] and (right_word or "") in found["answer"].lower()
    require(is_right, f"the queue answers{' rightly' if right_word else ''} ({found['answer']!r})")
    answer = "".join(compose.gateway.stream(chat(QUESTION, SAMPLE)))
    require(answer == found["answer"], f"HTTP gives the same answer ({answer!r})")


def check_documents(compose: Compose, found: dict[str, Any]) -> None:
    text = compose.gateway.call("PUT", "/process", base64.b64decode(found["scan"]), "image/png")[
        "page_content"
    ]
    require(found["scanned_words"] in text, f"the gateway reads a scan ({text!r})")


def check_two_encoders(compose: Compose, found: dict[str, Any]) -> None:
    [first], gateway = compose.containers("vision"), compose.gateway
    compose("up", "--wait", "--no-recreate", "--scale=worker=2", "--scale=vision=2")
    wait_for(lambda: gateway.processes("worker") == gateway.processes("encoder") == 2, "two of each")
    compose.ask_engine("stop", first)
    timeline = gateway.finished(gateway.submit(chat(QUESTION, found["scan"])))["timeline"]
    is_encoded = timeline["cached_pieces"] < timeline["pieces"]
    require(is_encoded, "of two workers and two encoders, the second encoder takes a new picture")


def check_a_kill(compose: Compose) -> None:
    """It needs a second worker."""
    gateway = compose.gateway
    fields = {"max_tokens": LONG_ANSWER_TOKENS, "ignore_eos": True, "skip_special_tokens": False}
    body = chat("Tell a long story.", **fields)

    def resumptions() -> float:
        return sum(gateway.metric("resumptions_total").values())

    owner, spare = compose.containers("worker")
    compose.ask_engine("pause", spare)  # so that the job's owner is known
    before, pieces = resumptions(), gateway.stream(body)
    first = next(pieces, "")
    compose.ask_engine("kill", owner)
    compose.ask_engine("unpause", spare)
    answer = first + "".join(pieces)
    undisturbed = "".join(gateway.stream(body))
    require(resumptions() > before, "a worker's container is killed mid-answer, and the other takes over")
    require(answer == undisturbed, f"nothing is repeated or lost ({len(answer)} characters)")


def check_down_and_up(compose: Compose, found: dict[str, Any]) -> None:
    gateway = compose.gateway
    running = compose("ps", "--quiet", given="").split()
    compose("stop")
    statuses = compose.ask_engine("inspect", "--format={{.State.ExitCode}}", *running).split()
    require(set(statuses) == {"0"}, f"every container stops cleanly ({' '.join(statuses)})")
    compose("down")
    compose("up", "--wait")
    [choice] = gateway.finished(found["job"])["choices"]
    require(choice["message"]["content"] == found["answer"], "after down and up, the job is still there")
    timeline = gateway.finished(gateway.submit(chat("What else is there?", SAMPLE)))["timeline"]
    require(timeline["cached_pieces"] == timeline["pieces"] > 0, "so is the picture's embedding")


@contextmanager
def logs_on_failure(compose: Compose) -> Iterator[None]:
    try:
        yield
    except Failure:
        compose("logs", "--tail=40", check=False)
        raise


def check_stack(compose: Compose, right_word: str | None) -> dict[str, Any]:
    """Builds and starts it, and leaves it up. `right_word` is None for a model with random weights."""
    compose("build")
    with logs_on_failure(compose):
        compose("up", "--wait")
        found = look_inside(compose)
        check_image(compose, found)
        check_answers(compose, found, right_word)
        check_documents(compose, found)
        check_two_encoders(compose, found)
        check_a_kill(compose)
        check_down_and_up(compose, found)
    return found
