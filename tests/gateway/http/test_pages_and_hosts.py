"""What a web page can do with a gateway that has no key."""

import socket

import pytest

from testbed.image_origin import image_origin
from testbed.stack import Stack
from tests.gateway.calls import error_of, http_client
from tests.support.browser import chromium

LOCAL_ORIGINS = """http://localhost:3000 https://127.0.0.1 http://[::1]:5173 http://tauri.localhost file://
    app://obsidian.md tauri://localhost vscode-webview://1a2b vscode-file://vscode-app moz-extension://1a2b"""
FOREIGN_ORIGINS = """http://site.example null http://localhost.site.example http://127.0.0.1.site.example
    http://192.168.1.9:8000 chrome-extension://abc"""


@pytest.fixture(scope="module")
def gateway():
    with Stack("absent", 0, 0, 1, cors_origin="moz-extension://*", server_name="llm.example") as stack:
        yield stack.gateways[0]


@pytest.fixture
def http(gateway):
    with http_client(gateway) as client:
        yield client


def test_local_pages_and_desktop_apps_may_call_and_read(http):
    for origin in LOCAL_ORIGINS.split():
        reply = http.get("/v1/files", headers={"origin": origin})
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (200, origin)


@pytest.mark.parametrize("request_line", ["POST /v1/files", "DELETE /v1/files/a", "GET /metrics", "GET /x"])
def test_other_pages_are_refused_whatever_they_ask(http, request_line):
    for origin in FOREIGN_ORIGINS.split():
        message = error_of(http.request(*request_line.split(), headers={"origin": origin}), 403)["message"]
        assert origin in message and "--cors-origin" in message


def test_only_names_that_no_site_can_have_are_answered_to(http):
    own = ["localhost:1", "LOCALHOST.", "[::1]:1", "10.1.2.3", "host.docker.internal:1", "llm.example:443"]
    for host in (*own, socket.gethostname()):
        assert http.get("/v1/files", headers={"host": host, "origin": f"http://{host}"}).status_code == 200
    for host in ("site.example:8000", "localhost.site.example", "127.0.0.1.site.example"):
        headers = {"host": host, "origin": f"http://{host}", "sec-fetch-site": "same-origin"}
        assert "--server-name" in error_of(http.get("/v1/files", headers=headers), 403)["message"]
        assert "--server-name" in http.get("/api/tags", headers={"host": host}).json()["error"]


CALL = """async ([url, headers]) => {
    const body = new FormData();
    body.append("purpose", "vision");
    body.append("file", new Blob(["x"]), "a.png");
    const reply = await fetch(url, {method: "POST", body, headers});
    return [reply.status, (await reply.json()).error?.code];
}"""


@pytest.mark.slow
def test_in_a_browser_a_local_page_uploads_and_another_reads_its_refusal(gateway, http):
    url, with_preflight = f"{gateway.base_url}/v1/files", {"authorization": "Bearer any"}
    with (
        image_origin(lambda _: b"a page") as site,
        chromium("--host-resolver-rules=MAP * 127.0.0.1") as browser,
    ):
        page, port = browser.new_page(), site.rpartition(":")[2]
        page.goto(f"http://site.example:{port}/page")
        for headers in ({}, with_preflight):
            assert page.evaluate(CALL, [url, headers]) == [403, "origin_not_allowed"]
        page.goto(f"http://site.example:{gateway.port}/")
        assert "--server-name" in page.content()
        assert page.evaluate(CALL, ["/v1/files", {}]) == [403, "host_not_allowed"]
        assert http.get("/v1/files").json()["data"] == []
        page.goto(f"http://localhost:{port}/page")
        assert page.evaluate(CALL, [url, with_preflight]) == [200, None]
