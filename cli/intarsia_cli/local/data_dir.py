"""The folder where a local stack keeps its Redis data."""

import fcntl
from contextlib import ExitStack
from pathlib import Path

from intarsia_cli.local.redis_server import answers, socket_url

_QUEUE_LINK = "queue.sock"
_MAX_SOCKET_PATH = 100


def try_lock(folder: Path, held_until: ExitStack) -> bool:
    """Claim `folder` for this process. The kernel drops the claim if the process dies."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    file = held_until.enter_context((folder / "lock").open("a"))
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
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
