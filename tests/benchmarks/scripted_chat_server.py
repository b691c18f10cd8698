"""A small OpenAI server for the benchmark to measure. It packs five tokens into each chunk.

Usage: scripted_chat_server.py PORT LOG [serial|no-usage|error|thinks]. Each request is appended to LOG.
"""

import hashlib
import json
import os
import sys
import threading
import time
from contextlib import nullcontext, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from pathlib import Path

TOKENS_PER_CHUNK = 5
ENDLESS = 200  # the stall workload's stream, which so outlasts its images on any machine
port, log_path, mode = int(sys.argv[1]), Path(sys.argv[2]), "".join(sys.argv[3:])
one_at_a_time = threading.Lock() if mode == "serial" else nullcontext()


class Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        *images, text = body.pop("messages")[0]["content"]
        image = hashlib.sha256(images[0]["image_url"]["url"].encode()).hexdigest() if images else None
        with log_path.open("a") as log:
            log.write(
                json.dumps({**body, "image": image, "question": text["text"], "pid": os.getpid()}) + "\n"
            )
        self.do_GET()
        with one_at_a_time, suppress(ConnectionError):
            self.stream(body["max_tokens"], prompt_tokens=80 if image else 16)

    def stream(self, tokens, prompt_tokens):
        self.event({"choices": [{"delta": {"role": "assistant", "content": ""}}]})
        for _ in count() if tokens == ENDLESS else range(0, tokens, TOKENS_PER_CHUNK):
            part = "reasoning_content" if mode == "thinks" else "content"
            self.event({"choices": [{"delta": {part: " Coloured blue."}}]})
            time.sleep(0.001)
        if mode == "error":
            self.event({"error": {"message": "out of blocks"}})
        elif mode != "no-usage":
            self.event(
                {"choices": [], "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": tokens}}
            )
        self.wfile.write(b"data: [DONE]\n\n")

    def event(self, event):
        self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())


ThreadingHTTPServer.request_queue_size = 64
ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()
