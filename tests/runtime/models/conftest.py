import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.runtime.models.helpers import picture, png


class _Pictures(BaseHTTPRequestHandler):
    def do_GET(self):
        seed = self.path.split("?")[0].strip("/")
        body = png(picture(120, 90, int(seed))) if seed.isdigit() else b""
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def pictures_url():
    """`{url}/N` is `picture(120, 90, N)`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Pictures) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()
