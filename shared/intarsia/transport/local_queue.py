"""What a local stack and its clients agree on. The supervisor imports it before redis-py."""

from pathlib import Path


def files_link(socket: Path) -> Path:
    """A link to the queue's files, so that a client needs only the socket's URL to sync them."""
    return socket.with_suffix(".files")
