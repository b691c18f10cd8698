"""What the processes that read one untrusted file share: their limits, and their replies."""

import contextlib
import json
import resource
import signal
import sys


def confine(memory: int) -> None:
    """From here on, an alarm kills this process even inside a library, and even if the service has died."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])


def end_in(seconds: float) -> None:
    """Sets the alarm; 0 clears it."""
    signal.setitimer(signal.ITIMER_REAL, seconds)


def reply(**fields: object) -> None:
    sys.stdout.buffer.write(json.dumps(fields).encode() + b"\n")
    sys.stdout.buffer.flush()
