"""A process that reads one file, whose time and memory no header tells."""

import contextlib
import json
import signal
import subprocess
import sys
from abc import ABC, abstractmethod
from typing import Any

from PIL import Image

from intarsia.errors import ImageError


class FileProcess(ABC):
    """Its methods block, one at a time; `kill` may be called from another thread."""

    def __init__(self, program: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", program],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            # Ctrl-C is for the service, which may want to finish its work. A new session would also keep
            # it away, but Linux shares the CPU evenly between sessions, whatever their `nice`.
            process_group=0,
        )
        assert self._process.stdin and self._process.stdout
        self._requests, self._replies = self._process.stdin, self._process.stdout

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        self.kill()
        self._process.wait()
        self._replies.close()
        with contextlib.suppress(BrokenPipeError):
            self._requests.close()

    def _ask(self, payload: bytes = b"", **request: object) -> dict[str, Any]:
        with contextlib.suppress(BrokenPipeError):
            self._requests.write(json.dumps(request).encode() + b"\n")
            self._requests.write(payload)
            self._requests.flush()
        line = self._replies.readline()
        if not line.endswith(b"\n"):
            raise self._death()
        reply: dict[str, Any] = json.loads(line)
        if "error" in reply:
            raise ImageError(reply["error"])
        return reply

    def _read_image(self, size: tuple[int, int], stride: int) -> Image.Image:
        pixels = self._replies.read(stride * size[1])
        if len(pixels) < stride * size[1]:
            raise self._death()
        return Image.frombytes("RGB", size, pixels, "raw", "RGB", stride)

    def _death(self) -> ImageError:
        return ImageError(self._cause_of_death(self._process.wait() == -signal.SIGALRM))

    @abstractmethod
    def _cause_of_death(self, is_late: bool) -> str: ...
