"""Shows the slow steps of a first run on stderr."""

import fcntl
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path

log = logging.getLogger(__name__)

REDRAW_SECONDS = 0.2
LINE_EVERY_SECONDS = 10.0
_CLEAR = "\r\x1b[K"


@contextmanager
def step(name: str, detail: Callable[[], str] = str, after: float = 0) -> Iterator[None]:
    """One line that is redrawn in a terminal, and elsewhere a line now and then.

    A step that ends within `after` seconds is not shown.
    """
    began, ended, is_shown = time.monotonic(), threading.Event(), threading.Event()
    in_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"

    def show(*notes: str) -> None:
        seconds = int(time.monotonic() - began)
        remark = ", ".join(filter(None, (*notes, f"{seconds} s" if seconds else "")))
        text = f"{name} ({remark})" if remark else name
        is_shown.set()
        if in_terminal:  # a line that wrapped could not be redrawn
            width = os.get_terminal_size(sys.stderr.fileno()).columns or 80
            print(f"{_CLEAR}{text[: width - 1]}", end="\r", file=sys.stderr, flush=True)
        elif log.isEnabledFor(logging.INFO):  # a service, whose log may be JSON
            log.info("%s", text)
        else:
            print(text, file=sys.stderr, flush=True)

    def keep_showing() -> None:
        period = REDRAW_SECONDS if in_terminal else LINE_EVERY_SECONDS
        with ExitStack() as held:
            has_line, pause = not in_terminal, after
            while not (pause and ended.wait(pause)):
                if has_line := has_line or _take_line(held):
                    show(detail())
                pause = period

    (thread := threading.Thread(target=keep_showing, daemon=True)).start()
    try:
        yield
    finally:
        ended.set()
        thread.join()
        if in_terminal and is_shown.is_set():
            show()
            print(file=sys.stderr)


def _take_line(held: ExitStack) -> bool:
    """One step at a time draws on a terminal, whichever process it is in."""
    with suppress(OSError), ExitStack() as opened:  # after `su`, the terminal cannot be opened
        terminal = os.open(os.ttyname(sys.stderr.fileno()), os.O_WRONLY | os.O_NOCTTY)
        opened.callback(os.close, terminal)
        try:
            fcntl.flock(terminal, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        held.enter_context(opened.pop_all())
    return True


@contextmanager
def taking_turns(lock: Path, waiting: str) -> Iterator[None]:
    """Holds the lock. A wait is shown, unless the holder shares the terminal."""
    session = str(os.getsid(0)).encode()
    with lock.open("a+b", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(REDRAW_SECONDS)  # for the holder to write its session
            with nullcontext() if lock.read_bytes() == session else step(waiting):
                fcntl.flock(file, fcntl.LOCK_EX)
        file.truncate(0)
        file.write(session)
        yield
