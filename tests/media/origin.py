"""An HTTP server on loopback that answers as a test tells it to, and counts what reaches it."""

import contextlib
import threading
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@dataclass
class Seen:
    path: str
    headers: Message
    status: int | None = None


class Exchange(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        self.server.connections += 1
        with contextlib.suppress(OSError):  # clients hang up on purpose
            super().handle()

    def do_GET(self):
        self.seen = Seen(self.path, self.headers)
        self.server.seen.append(self.seen)
        self.server.routes.get(self.path.partition("?")[0], lambda exchange: exchange.answer(status=404))(
            self
        )

    def start(self, status=200, **headers):
        self.seen.status = status
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()

    def answer(self, body=b"", status=200, **headers):
        self.start(status, content_length=len(body), **headers)
        self.wfile.write(body)

    def send_chunk(self, chunk):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    def log_message(self, *_):
        pass


class Origin(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, tls=None):
        super().__init__(("127.0.0.1", 0), Exchange)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.port = self.server_address[1]
        self.host = f"127.0.0.1:{self.port}"
        self.base = f"{'https' if tls else 'http'}://{self.host}"
        self.routes, self.seen, self.connections = {}, [], 0
        self.released = threading.Event()  # stalling routes wait for this
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    def __exit__(self, *_):
        self.released.set()
        self.shutdown()
        self.server_close()

    def route(self, path, handler):
        self.routes[path] = handler
        return self.base + path

    def serve(self, path, body=b"", status=200, **headers):
        return self.route(path, lambda exchange: exchange.answer(body, status, **headers))

    def stall(self, path, body):
        return self.route(path, lambda exchange: (self.released.wait(), exchange.answer(body)))

    @property
    def statuses(self):
        return [seen.status for seen in self.seen]
