import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Status

from intarsia.errors import ConfigError
from intarsia.settings import load_settings
from intarsia.telemetry import tracing
from intarsia_stack.processes import free_port
from testbed.stack import Stack
from tests.gateway.calls import CHAT, chat, complete, http_client, image_part

RESOLVE = "intarsia.v1.Vision/Resolve"


@pytest.fixture
def collector(monkeypatch):
    """An OTLP/HTTP receiver, with the `bodies` that it got."""

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            is_expected = (self.path, self.headers["x-key"]) == ("/v1/traces", "collector-secret")
            server.bodies += [body] * is_expected
            self.send_response(200 if is_expected else 404)
            self.send_header("content-length", "0")
            self.end_headers()

        def log_message(self, *_):
            pass

    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-key=collector-secret")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.bodies, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        yield server
        server.shutdown()


def operations_of(collector, trace_id):
    """By name, each with its service."""
    return {
        each.name: (attributes(group.resource)["service.name"], each)
        for body in collector.bodies
        for group in ExportTraceServiceRequest.FromString(body).resource_spans
        for scope in group.scope_spans
        for each in scope.spans
        if each.trace_id.hex() == trace_id
    }


def attributes(owner):
    return {pair.key: pair.value.string_value or pair.value.int_value for pair in owner.attributes}


@pytest.mark.slow
def test_one_trace_follows_a_request_through_all_three_services(collector):
    good, bad, unsampled, caller = "a" * 32, "b" * 32, "c" * 32, "1" * 16
    with Stack(gateways=1, trace_endpoint=collector.url) as stack, http_client(stack.gateways[0]) as http:
        body = chat(image_part(7), "A private question")
        job_id = complete(http, body, headers={"traceparent": f"00-{good}-{caller}-01"}).id
        complete(http, body, headers={"traceparent": f"00-{unsampled}-{caller}-00"})
        complete(http, body, headers={"traceparent": "nonsense", "tracestate": "=,="})
        missing = chat(image_part(f"http://127.0.0.1:{free_port()}/private.png"))
        assert (
            http.post(CHAT, json=missing, headers={"traceparent": f"00-{bad}-{caller}-01"}).status_code == 400
        )
        for process in stack.processes:  # each sends its last operations as it stops
            process.terminate()
        assert [process.wait() for process in stack.processes] == [0, 0, 0]

    operations = operations_of(collector, good)
    names = {each.span_id.hex(): name for name, (_, each) in operations.items()} | {caller: "caller"}
    assert {
        name: (service, names[each.parent_span_id.hex()]) for name, (service, each) in operations.items()
    } == {
        f"POST {CHAT}": ("intarsia-gateway", "caller"),
        "job": ("intarsia-worker", f"POST {CHAT}"),
        RESOLVE: ("intarsia-vision", "job"),
        **dict.fromkeys(["queue", "fetch", "encode", "prefill", "decode"], ("intarsia-worker", "job")),
    }
    request, job = (attributes(operations[name][1]) for name in (f"POST {CHAT}", "job"))
    assert (request["intarsia.job_id"], request["http.response.status_code"]) == (job_id, 200)
    assert (job["intarsia.job_id"], job["gen_ai.usage.output_tokens"]) == (job_id, 8)
    starts = [operations[name][1].start_time_unix_nano for name in ("queue", "fetch", "encode", "decode")]
    assert starts == sorted(starts)

    failed = {
        name
        for name, (_, s) in operations_of(collector, bad).items()
        if s.status.code == Status.STATUS_CODE_ERROR
    }
    assert failed == {"job", RESOLVE}
    assert not operations_of(collector, unsampled)
    assert b"private" not in b"".join(collector.bodies)


def test_with_no_endpoint_no_tracer_is_loaded():
    program = """
import sys, intarsia_gateway.service, intarsia_vision.service, intarsia_worker.service
from intarsia.telemetry import tracing
from intarsia.settings import Settings
with tracing.exporting(Settings(), "worker"), tracing.operation("job", "CONSUMER", {}):
    print(tracing.headers(), [name for name in sys.modules if name.startswith("opentelemetry.sdk.trace")])
"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "{} []\n"


def test_a_collector_that_is_down_fails_nothing(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    settings = load_settings(trace_endpoint=f"http://127.0.0.1:{free_port()}/v1/traces/")
    with tracing.exporting(settings, "worker"), tracing.operation("job", "CONSUMER", {}):
        assert "traceparent" in tracing.headers()
    assert not tracing.is_on()


@pytest.mark.parametrize("endpoint", ["127.0.0.1:1", "http://127.0.0.1:x", "http://me:hunter2@127.0.0.1:1"])
def test_a_bad_endpoint_is_refused_without_repeating_it(endpoint):
    with pytest.raises(ConfigError, match="looks like") as raised:
        tracing.exporting(load_settings(trace_endpoint=endpoint), "worker").__enter__()
    assert "hunter2" not in str(raised.value)


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with pytest.raises(ConfigError, match="`tracing` extra"):
        tracing.exporting(load_settings(trace_endpoint="http://127.0.0.1:1"), "worker").__enter__()
