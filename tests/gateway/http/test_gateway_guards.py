"""A gateway with no worker: keys, origins, limits and logs."""

import gzip
import socket

import anthropic
import ollama
import openai
import pytest

from intarsia.errors import ConfigError
from intarsia_gateway import service
from testbed.redis_server import wait_until
from testbed.stack import Stack
from tests.gateway.calls import (
    CHAT,
    anthropic_client,
    chat,
    error_of,
    http_client,
    openai_client,
    read_until,
    send_raw,
)

KEY = "first-secret"
ORIGIN = "https://app.example"
OPEN_PATHS = {"/health", "/v1/health", "/healthz", "/readyz", "/metrics", "/", "/playground/{name}"}


@pytest.fixture(scope="module")
def guarded():
    settings = {"api_key": (KEY, "second-secret"), "cors_origin": ORIGIN, "log_level": "debug"}
    with Stack("absent", 0, 0, 1, max_body_mb=1, max_buffered_mb=1, **settings) as stack:
        yield stack.gateways[0]


@pytest.fixture
def keyed(guarded):
    with http_client(guarded, headers={"Authorization": f"Bearer {KEY}"}) as client:
        yield client


def test_every_route_needs_a_key_unless_it_is_listed_as_open(guarded):
    from intarsia_gateway.app import TABLES

    with http_client(guarded) as anonymous:
        for route in (route for table in TABLES for route in table.routes):
            for method in route.methods:
                response = anonymous.request(method, route.path_format.format(id="x", name="app.js"))
                assert (response.status_code != 401) == (route.path in OPEN_PATHS), route
        for path in ("/api/pull", "/api/chat", "/v1/absent", "/absent"):
            assert anonymous.get(path).status_code == 401
        with pytest.raises(ollama.ResponseError, match="API key"):
            ollama.Client(guarded.base_url, trust_env=False).list()
        keyed_ollama = ollama.Client(
            guarded.base_url, trust_env=False, headers={"authorization": f"Bearer {KEY}"}
        )
        assert keyed_ollama.list().models == []
        for header in (b"Bearer", b"Bearer first-secre", b"Basic first-secret", b"Bearer \xe9"):
            response = anonymous.get("/v1/models", headers={"Authorization": header})
            assert error_of(response, 401)["code"] == "invalid_api_key"
    for key in (KEY, "second-secret"):
        assert openai_client(guarded, key).models.list().data == []
    with pytest.raises(openai.AuthenticationError):
        openai_client(guarded, "wrong").models.list()


def test_anthropics_client_sends_its_key_and_reads_the_errors(guarded):
    for key, status, kind in ((KEY, 503, "overloaded_error"), ("wrong", 401, "authentication_error")):
        with pytest.raises(anthropic.APIStatusError) as caught:
            anthropic_client(guarded, key).messages.create(
                model="m", max_tokens=1, messages=chat()["messages"]
            )
        assert (caught.value.status_code, caught.value.body["error"]["type"]) == (status, kind)


def test_no_worker_is_a_503_and_not_ready(keyed):
    for streamed in (False, True):
        response = keyed.post(CHAT, json=chat(stream=streamed))
        assert "no worker" in error_of(response, 503)["message"] and "retry-after" in response.headers
    assert keyed.get("/healthz").status_code == 200
    ready = keyed.get("/readyz")
    assert (ready.status_code, ready.json()["missing"]) == (503, ["encoder", "worker"])
    assert keyed.get("/health").status_code == 503


def test_health_answers_as_in_other_servers(http):
    assert [http.get(path).json()["status"] for path in ("/health", "/v1/health")] == ["ok", "ok"]


def test_wrong_paths_and_methods_get_openai_errors(keyed):
    assert "/v1" in error_of(keyed.post("/chat/completions", json=chat()), 404)["message"]
    error_of(keyed.get("/playground/missing.js"), 404)
    assert "POST" in error_of(keyed.get(CHAT), 405)["message"]
    assert error_of(keyed.post(CHAT, json=chat(functions=[{}])), 400)["param"] == "functions"


def test_a_key_lets_in_any_host_name_but_only_a_named_origin(keyed):
    def call(origin):
        return keyed.post(CHAT, json={}, headers={"Origin": origin, "Host": "llm.example"})

    assert [call(origin).status_code for origin in (ORIGIN, "https://llm.example")] == [400, 400]
    assert call(ORIGIN).headers["access-control-allow-origin"] == ORIGIN
    preflight = {"Origin": ORIGIN, "Access-Control-Request-Method": "POST"}
    assert keyed.options(CHAT, headers=preflight).status_code == 200
    error_of(call("https://other.example"), 403)


def test_a_body_past_the_limit_is_refused_whether_or_not_it_declares_its_size(keyed):
    for content in (b" " * (2**20 + 1), (b" " * 2**16 for _ in range(17))):
        assert "1048576" in error_of(keyed.post(CHAT, content=content), 413)["message"]
    error_of(keyed.post(CHAT, content=gzip.compress(b"{}"), headers={"Content-Encoding": "gzip"}), 415)


def test_large_bodies_share_a_budget_and_small_ones_always_pass(guarded, keyed):
    large = b"{}" + b" " * 600_000
    head = f"POST {CHAT} HTTP/1.1\r\nAuthorization: Bearer {KEY}\r\nContent-Length: 1000000\r\n\r\n"
    with socket.create_connection(("127.0.0.1", guarded.port)) as slow:
        slow.sendall(head.encode() + large)
        wait_until(lambda: keyed.post(CHAT, content=large).status_code == 429)
        assert keyed.post(CHAT, content=large).headers["retry-after"] == "1"
        error_of(keyed.post(CHAT, content=b"{}"), 400)
    wait_until(lambda: keyed.post(CHAT, content=large).status_code == 400)


def test_keys_ids_and_query_strings_stay_out_of_logs_and_metrics(guarded, keyed):
    keyed.get("/v1/batches/hidden-id?token=hidden-token")
    with send_raw(
        guarded, path="/v1/models?token=hidden-token", headers=["Authorization: Bearer hidden"]
    ) as raw:
        read_until(raw, b"401")
    wait_until(lambda: "GET /v1/batches/{id} 404" in guarded.log())
    for text in (guarded.log(), keyed.get("/metrics").text):
        assert "hidden" not in text and "secret" not in text and "Traceback" not in text


async def test_a_port_in_use_is_one_line(guarded):
    with pytest.raises(
        ConfigError, match=f"cannot listen on 127.0.0.1:{guarded.port}: Address already in use"
    ):
        await service.serve(guarded.settings)
