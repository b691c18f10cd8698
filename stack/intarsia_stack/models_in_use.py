"""Which models a running command needs. Each holds a shared lock, which the kernel drops when it dies."""

import fcntl
import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_FOLDER = "in-use"


@contextmanager
def using_models(cache_dir: Path, models: Iterable[str]) -> Iterator[None]:
    with ExitStack() as held:
        for model in models:
            with suppress(OSError):  # a read-only cache must not stop a start
                folder = Path(model).expanduser()
                name = os.fsencode(folder.resolve() if folder.is_dir() else model)
                (cache_dir / _FOLDER).mkdir(parents=True, exist_ok=True)
                mark = cache_dir / _FOLDER / hashlib.sha256(name).hexdigest()[:20]
                descriptor = os.open(mark, os.O_RDWR | os.O_CREAT, 0o666)
                held.callback(os.close, descriptor)
                os.write(descriptor, name)
                fcntl.flock(descriptor, fcntl.LOCK_SH)
        yield


def models_in_use(cache_dir: Path) -> Iterator[str]:
    """Hugging Face ids, and the absolute paths of folders."""
    for mark in (cache_dir / _FOLDER).glob("*"):
        with mark.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                yield os.fsdecode(file.read())
