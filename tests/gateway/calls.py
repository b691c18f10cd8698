"""Requests and checks that the gateway's tests share."""

import base64
import io
import json
import random
import socket
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import httpx2
import openai
from openai.types import Batch
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from PIL import Image

from intarsia.jobs.keys import model_shard
from testbed.image_origin import image_origin
from testbed.redis_server import wait_until

CHAT = "/v1/chat/completions"
# The tiny model never stops by itself, so this many choices run until they are cancelled.
ENDLESS = {"max_tokens": 4000, "n": 16}
# Its arguments have so few values that even the tiny model finishes a call.
CITY_TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "enum": ["Oslo", "Lima"]}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}


def picture(seed, size=(64, 64)):
    """Coloured blocks, different for each seed."""
    return Image.frombytes("RGB", (4, 4), random.Random(seed).randbytes(48)).resize(size, Image.NEAREST)


def file_of(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def image_part(image, **options):
    """`image` is a seed, a file's bytes or a URL."""
    image = file_of(picture(image)) if isinstance(image, int) else image
    url = data_url(image) if isinstance(image, bytes) else image
    return {"type": "image_url", "image_url": {"url": url, **options}}


def user(*parts):
    content = [{"type": "text", "text": part} if isinstance(part, str) else part for part in parts]
    return {"role": "user", "content": content}


def chat(*parts, **fields):
    """A short, greedy request."""
    messages = [user(*parts or ["Hello"])]
    return {"model": "gpt-4o", "messages": messages, "max_tokens": 8, "temperature": 0, **fields}


def http_client(gateway, **options):
    return httpx2.Client(base_url=gateway.base_url, timeout=120, trust_env=False, **options)


def openai_client(gateway, api_key="unused", asynchronous=False):
    kind, transport = (
        (openai.AsyncOpenAI, httpx2.AsyncClient) if asynchronous else (openai.OpenAI, httpx2.Client)
    )
    transport = transport(trust_env=False)
    return kind(base_url=f"{gateway.base_url}/v1", api_key=api_key, max_retries=0, http_client=transport)


def anthropic_client(gateway, api_key="unused"):
    import anthropic  # slow, and few tests need it

    transport = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(
        base_url=gateway.base_url, api_key=api_key, max_retries=0, http_client=transport
    )


def complete(http, body, **options):
    response = http.post(CHAT, json=body, **options)
    assert response.status_code == 200, response.text
    return ChatCompletion.model_validate(response.json(), strict=True)


def answer(http, body):
    return complete(http, body).choices[0].message.content


def sse_events(response):
    """Each event's id, or None, and its data."""
    number = None
    for line in response.iter_lines():
        if line.startswith("id: "):
            number = int(line[4:])
        elif line.startswith("data: "):
            yield number, line[6:] if line == "data: [DONE]" else json.loads(line[6:])
            number = None


def stream(http, body, **options):
    with http.stream("POST", CHAT, json={**body, "stream": True}, **options) as response:
        assert response.status_code == 200, response.read()
        *chunks, last = [data for _, data in sse_events(response)]
    assert last == "[DONE]"
    return [ChatCompletionChunk.model_validate(chunk, strict=True) for chunk in chunks]


def joined(chunks, index=0):
    return "".join(c.delta.content or "" for chunk in chunks for c in chunk.choices if c.index == index)


def error_of(response, status):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    return error


def wait_for_job(http, job_id, *statuses):
    def reached():
        job = http.get(f"/v1/jobs/{job_id}").json()
        return job if job["status"] in statuses else None

    return wait_until(reached, what=f"a job to be {statuses}")


def unfinished_job(stack, model):
    """The id of the one live job, for a request whose reply has not told it yet."""
    key = f"{model_shard(model)}open:live"
    with stack.queue.client() as redis:
        [job_id] = wait_until(lambda: redis.zrange(key, 0, -1))
    return job_id.decode()


def send_raw(gateway, body=None, path=CHAT, headers=()):
    """An open socket on which a request was sent: a POST, or with no body a GET."""
    data = b"" if body is None else json.dumps(body).encode()
    lines = [
        f"{'POST' if data else 'GET'} {path} HTTP/1.1",
        "Host: localhost",
        f"Content-Length: {len(data)}",
        *headers,
    ]
    connection = socket.create_connection(("127.0.0.1", gateway.port), timeout=120)
    connection.sendall("\r\n".join([*lines, "", ""]).encode() + data)
    return connection


def read_until(connection, marker):
    received = b""
    while marker not in received:
        data = connection.recv(65536)
        assert data, received
        received += data
    return received


@contextmanager
def held_origin(data):
    """A loopback host that serves `data` once its `release` is set. `asked` is set by a request."""
    asked, release = threading.Event(), threading.Event()

    def file_at(_):
        asked.set()
        release.wait()
        return data

    with image_origin(file_at) as base:
        try:
            yield SimpleNamespace(url=f"{base}/image", asked=asked, release=release)
        finally:
            release.set()


def batch_file(bodies):
    lines = [
        {"custom_id": name, "method": "POST", "url": CHAT, "body": body} for name, body in bodies.items()
    ]
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def start_batch(client, data, **options):
    file = client.files.create(file=("requests.jsonl", data), purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=CHAT, completion_window="24h", **options)


def wait_for_batch(client, batch, condition=("completed", "failed", "cancelled", "expired")):
    """`condition` is a function of the batch, or the statuses to wait for."""

    def reached():
        now = Batch.model_validate_json(client.batches.with_raw_response.retrieve(batch.id).text, strict=True)
        return now if (condition(now) if callable(condition) else now.status in condition) else None

    return wait_until(reached, 180, "the batch", interval=0.05)


def batch_results(client, batch):
    """The output lines and the error lines, each by custom_id. No line has two results."""
    texts = [
        client.files.content(file).text if file else ""
        for file in (batch.output_file_id, batch.error_file_id)
    ]
    outputs, errors = ([json.loads(line) for line in text.splitlines()] for text in texts)
    names = [line["custom_id"] for line in outputs + errors]
    assert len(names) == len(set(names)) == batch.request_counts.total
    assert (len(outputs), len(errors)) == (batch.request_counts.completed, batch.request_counts.failed)
    return ({line["custom_id"]: line for line in lines} for lines in (outputs, errors))
