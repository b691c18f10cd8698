"""The folder where a local stack keeps its Redis data."""

import fcntl
import logging
import os
import signal
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from intarsia.errors import ConfigError
from intarsia_stack.processes import Nursery
from intarsia_stack.redis_server import answers, socket_url

log = logging.getLogger(__name__)

ORPHAN_EXIT_SECONDS = 10
_QUEUE_LINK = "queue.sock"
_MAX_SOCKET_PATH = 100


def try_lock(folder: Path, nursery: Nursery, held_until: ExitStack) -> bool:
    """Claim `folder` for this process and its children. The kernel drops a claim when its holders die."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _locks(held_until.enter_context((folder / "lock").open("ab"))):
        return False
    # Children inherit this second lock. If it is taken while the first is free, they outlived their parent.
    (path := folder / "children").touch()
    roll = held_until.enter_context(path.open("r+b", buffering=0))
    if not _locks(roll):
        _end_orphans(path, roll)
    nursery.roll = roll
    return True


def publish_queue(data_dir: Path, socket: Path, until: ExitStack) -> str:
    """Link the queue's socket into `data_dir`. Returns a URL, which outlasts restarts if the path fits."""
    link = data_dir.absolute() / _QUEUE_LINK
    link.unlink(missing_ok=True)
    try:
        link.symlink_to(socket)
    except OSError:  # a file system without links
        return socket_url(socket)
    until.callback(link.unlink, missing_ok=True)
    return socket_url(link if len(bytes(link)) <= _MAX_SOCKET_PATH else socket)


def find_queue(data_dir: Path) -> str | None:
    """The URL of the queue of the `intarsia serve` that runs on `data_dir`."""
    socket = (data_dir / _QUEUE_LINK).resolve()
    return socket_url(socket) if answers(socket) else None


def _locks(file: BinaryIO) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _end_orphans(path: Path, roll: BinaryIO) -> None:
    import psutil

    log.warning("ending the processes that a killed stack left running in %s", path.parent)
    for pid in map(int, path.read_bytes().partition(b"\n")[0].split()):
        with suppress(psutil.Error, OSError):
            # The id of a child that has died may be another program's by now.
            if str(path.resolve()) in (file.path for file in psutil.Process(pid).open_files()):
                os.killpg(pid, signal.SIGKILL)
    give_up_at = time.monotonic() + ORPHAN_EXIT_SECONDS
    while not _locks(roll):
        if time.monotonic() > give_up_at:
            raise ConfigError(
                f"processes of an earlier stack still use {path.parent}; end those that `lsof {path}` lists"
            )
        time.sleep(0.01)
