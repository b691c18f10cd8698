"""The Python client over HTTP, and what it does when gateways die or are overloaded."""

import asyncio
import socket
import threading
from contextlib import suppress

import pytest

from intarsia import AsyncClient, Client
from intarsia.errors import (
    ConfigError,
    Conflict,
    ImageError,
    InvalidRequest,
    JobCancelled,
    NotFound,
    QueueFull,
    Unavailable,
    UnknownFormat,
)
from intarsia.jobs.keys import job_key, model_shard, new_job_id
from intarsia_stack.processes import free_port
from testbed.image_origin import png
from testbed.job_logs import answers, lasting_keys
from tests.reliability.rig import FIVE_TILES, PATIENCE

pytestmark = pytest.mark.slow

KEY, CAPACITY = "a-key", 12
RIG_SETTINGS = {"gateways": 2, "api_key": (KEY,), "max_queued_jobs": CAPACITY, "max_sequences": 4}
HELLO = {"prompt": "Hello", "max_tokens": 8}


@pytest.fixture
def urls(rig):
    return [gateway.base_url for gateway in rig.gateways]


@pytest.fixture
def client(urls):
    with Client(urls, api_key=KEY) as client:
        yield client


EVERY_OPTION = {
    "temperature": 0.8,
    "top_p": 0.9,
    "top_k": 20,
    "min_p": 0.01,
    "seed": -(2**62),
    "n": 2,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.2,
    "repetition_penalty": 1.1,
    "logit_bias": {70: 1.1},
    "stop": ["never", "ever"],
    "stop_token_ids": [3],
    "logprobs": 20,
    "detail": "high",
    "max_pixels": 20000,
    "min_pixels": 10000,
    "pages": "1",
    "dpi": 72,
}


@pytest.mark.parametrize(
    "options", [{}, EVERY_OPTION, {"json_schema": {"enum": ["é", 1]}, "logprobs": 0, "priority": "batch"}]
)
def test_a_request_makes_the_same_job_through_a_gateway_as_through_redis(rig, client, options):
    image = {"type": "image", "image": png(1, FIVE_TILES)}
    chat = [{"role": "system", "content": "Be brief"}, {"role": "user", "content": [image]}]
    jobs = [via.submit(chat, max_tokens=30, **options) for via in (client, rig.jobs)]
    over_http = client.wait(jobs[0], PATIENCE)
    assert answers(over_http) == rig.answers(jobs[1])
    assert over_http == rig.jobs.wait(jobs[0])
    assert rig.field(jobs[0], "fingerprint") == rig.field(jobs[1], "fingerprint")
    deltas = list(client.stream(jobs[0]))
    assert list(client.stream(jobs[0], after=deltas[0].event)) == deltas[1:]
    assert list(client.stream(jobs[0], after=10**30)) == []


@pytest.mark.parametrize("key", ["plain", "", " é\r\nx: y", "k" * 3000])
def test_any_text_is_an_idempotency_key(client, key):
    job = client.submit(**HELLO, idempotency_key=key)
    assert client.submit(**HELLO, idempotency_key=key) == job
    with pytest.raises(Conflict):
        client.submit("Another", idempotency_key=key)


def test_a_stream_goes_on_through_the_death_of_each_gateway(rig, client):
    (worker,), request = rig.workers, {"prompt": "Tell me", "max_tokens": 200}
    worker.set_fault(action="stall", tokens=20)
    job = client.submit(**request)
    stream = client.stream(job)
    deltas = [next(stream)]
    for gateway in rig.gateways:
        gateway.kill()
    rig.gateways[0].start()
    worker.set_fault(action="stall", tokens=100)
    while sum(len(delta.token_ids) for delta in deltas) < 2:
        deltas.append(next(stream))
    rig.gateways[0].kill()
    for gateway in reversed(rig.gateways):
        gateway.start()
    worker.lift_fault()
    deltas += stream
    [(token_ids, text, _)] = rig.undisturbed(request)
    assert [token for delta in deltas for token in delta.token_ids] == token_ids
    assert "".join(delta.text for delta in deltas) == text
    rig.wait_ready(*rig.gateways)


def test_a_submission_whose_reply_is_lost_makes_one_job(rig, urls, monkeypatch):
    def json_message(connection):
        message = b""
        while not message.endswith(b"}") and (more := connection.recv(65536)):
            message += more
        return message

    def drop_the_reply(listener):
        """Relays one request, and hangs up once the gateway has answered it."""
        with listener.accept()[0] as caller, socket.create_connection(("127.0.0.1", port)) as gateway:
            gateway.sendall(json_message(caller))
            dropped.append(json_message(gateway))

    port, dropped, jobs_before = rig.gateways[0].port, [], set(rig.redis.keys("*:job:*[0-9a-f]"))
    monkeypatch.setattr("random.choice", lambda items: items[0])
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=drop_the_reply, args=(listener,), daemon=True).start()
        with Client([f"http://127.0.0.1:{listener.getsockname()[1]}", urls[1]], api_key=KEY) as client:
            job = client.submit(**HELLO)
            client.wait(job, PATIENCE)
    assert job.encode() in dropped[0]
    assert set(rig.redis.keys("*:job:*[0-9a-f]")) - jobs_before == {job_key(job).encode()}


def test_cancel_ends_the_stream_and_says_whether_it_was_in_time(rig, client):
    rig.workers[0].set_fault(action="freeze", tokens=2)
    job = client.submit("Go on")
    stream = client.stream(job)
    next(stream)
    assert [client.cancel(job), client.cancel(job)] == [True, False]
    with pytest.raises(JobCancelled):
        list(stream)


def test_errors_keep_their_types(rig, client, urls):
    with pytest.raises(ImageError, match="image 1"):
        client.wait(client.submit("What?", [b"not an image"]), PATIENCE)
    for job in (new_job_id(rig.model), "../../healthz"):
        for call in (client.wait, client.cancel):
            with pytest.raises(NotFound):
                call(job)
    for refused in (
        lambda: client.submit(token_ids=[1]),
        lambda: client.embed([png(1)]),
    ):
        with pytest.raises(InvalidRequest, match="cannot go through a gateway"):
            refused()
    with Client(f"{urls[0]}/v1/", api_key="wrong") as stranger, pytest.raises(ConfigError, match="API key"):
        stranger.submit(**HELLO)

    job = client.wait(client.submit(**HELLO), PATIENCE).id
    rig.redis.xtrim(f"{job_key(job)}:events", 0, approximate=False)
    rig.redis.xadd(f"{job_key(job)}:events", {"event": b"\x08\x09"}, "999-0")
    with pytest.raises(UnknownFormat, match="format version 9"):
        client.wait(job, PATIENCE)


@pytest.mark.parametrize("url", [[], "http://", ["redis://127.0.0.1"], "http://user:secret@127.0.0.1"])
def test_a_bad_gateway_url_is_refused_without_being_shown(url):
    with pytest.raises(ConfigError, match="gateway") as refusal:
        Client(url)
    assert "secret" not in str(refusal.value)


def test_with_no_gateway_up_the_error_is_one_line(monkeypatch):
    monkeypatch.setattr("intarsia.client.gateways.FIRST_CONTACT_SECONDS", 0.1)
    with Client(f"http://127.0.0.1:{free_port()}") as client:
        for call in (lambda: client.submit(**HELLO), lambda: client.wait(new_job_id("m"))):
            with pytest.raises(
                Unavailable, match=r"^the gateway at http://127.0.0.1:\d+ is unavailable: .*$"
            ):
                call()


async def test_ten_times_the_capacity_is_refused_at_once_and_accepted_jobs_finish(rig, urls):
    request = {"prompt": "What is this?", "images": [png(2)], "max_tokens": 20}
    expected, accepted = rig.undisturbed(request), []
    rig.workers[0].set_fault(action="stall")  # so no refusal can have waited for a job to end
    async with AsyncClient(urls, api_key=KEY) as client:

        async def offer():
            with suppress(QueueFull):
                accepted.append(await client.submit(**request))

        await asyncio.gather(*(offer() for _ in range(10 * CAPACITY)))
        assert len(accepted) == CAPACITY
        # A refused request leaves nothing behind.
        assert len(rig.redis.keys("*:uploads")) == CAPACITY
        assert int(rig.redis.get(f"{model_shard(rig.model)}bytes")) < CAPACITY * (len(png(2)) + 1000)
        rig.workers[0].lift_fault()
        assert [answers(await client.wait(job, PATIENCE)) for job in accepted] == [expected] * CAPACITY
    assert lasting_keys(rig.redis) == []
