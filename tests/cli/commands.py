"""Runs the `intarsia` command as a user would."""

import os
import subprocess
import sys
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from testbed.redis_server import wait_until
from testbed.stack import DEFAULTS, START_TIMEOUT

INTARSIA = Path(sys.executable).parent / "intarsia"
STEPS = ("Building ", "Downloading ", "Waiting for ")
SAMPLE = Path(__file__).resolve().parents[2] / "docs" / "images" / "sample.png"


def run(*arguments, **variables):
    command = [INTARSIA, *map(str, arguments)]
    environment = {**os.environ, **variables}
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=START_TIMEOUT)


def tiny_flags(data_dir):
    """The shared stack's settings, so that its artifacts are reused, but with no allowed host."""
    from testbed.tiny_models import tiny_checkpoint

    values = {**DEFAULTS, "model": tiny_checkpoint("idefics3"), "data_dir": data_dir}
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if name != "allow_host"]


def the_one_line(result):
    """The message of a command that must have failed with nothing but that."""
    lines = [line for line in result.stderr.splitlines() if not line.startswith(STEPS)]
    assert (result.returncode > 0, result.stdout, len(lines)) == (True, "", 1), result.stderr
    assert lines[0].startswith("intarsia: ")
    return lines[0]


class Running:
    def __init__(self, process, folder):
        self.process = process
        self._folder = folder
        self._seen = set()

    @property
    def stdout(self):
        return (self._folder / "stdout").read_text()

    @property
    def stderr(self):
        return (self._folder / "stderr").read_text()

    def wait_for(self, condition, what):
        def met():
            assert self.process.poll() is None, self.stderr
            return condition()

        return wait_until(met, START_TIMEOUT, what, interval=0.05)

    def children(self, word=""):
        """Live descendants with `word` in their arguments. All are remembered for `assert_all_gone`."""
        found = []
        for child in psutil.Process(self.process.pid).children(recursive=True):
            self._seen.add(child)
            with suppress(psutil.Error):
                arguments = child.cmdline()
                if arguments and (not word or word in arguments or arguments[0].endswith(word)):
                    found.append(child)
        return found

    def assert_all_gone(self):
        assert self._seen
        wait_until(lambda: not any(map(is_alive, self._seen)), 30, "every child to end")


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def running(tmp_path, *arguments):
    """In a process group of its own, as a shell would start it."""
    folder = tmp_path / uuid.uuid4().hex
    folder.mkdir()
    with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
        process = subprocess.Popen(
            [INTARSIA, *map(str, arguments)], stdout=stdout, stderr=stderr, process_group=0
        )
    try:
        yield Running(process, folder)
    finally:
        process.kill()
        process.wait()
