"""Log lines on stderr, as text or JSON. Pass `extra={"job_id": ...}` to tie a line to a job."""

import json
import logging
import sys
from datetime import UTC, datetime

from intarsia.settings import Settings

# Text from users reaches log messages, and must neither forge a line nor drive the terminal.
_CONTROL_ESCAPES = {code: repr(chr(code))[1:-1] for code in (*range(32), *range(127, 160), 0x2028, 0x2029)}


def one_line(text: str) -> str:
    return text.translate(_CONTROL_ESCAPES)


def size_text(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.1f} MiB"


class _TextFormatter(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        line = f"{self.formatTime(record, '%H:%M:%S')} {record.levelname.lower():<7} {self._role}: "
        line += one_line(record.getMessage())
        if job_id := getattr(record, "job_id", None):
            line += f" [job {one_line(str(job_id))}]"
        if record.exc_info:
            line += "\n" + self.formatException(record.exc_info)
        return line


class _JsonFormatter(logging.Formatter):
    def __init__(self, role: str) -> None:
        super().__init__()
        self._role = role

    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "role": self._role,
            "pid": record.process,
            "logger": record.name,
            "message": record.getMessage(),
        }
        if job_id := getattr(record, "job_id", None):
            entry["job_id"] = str(job_id)
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return json.dumps(entry)


def configure_logging(settings: Settings, role: str) -> None:
    """Libraries log only warnings and errors, since their other lines can hold whole URLs and headers."""
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_JsonFormatter(role) if settings.log_format == "json" else _TextFormatter(role))
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), force=True)
    logging.captureWarnings(True)
    for suffix in (
        "",
        "_cli",
        "_gateway",
        "_media",
        "_pipelines",
        "_runtime",
        "_stack",
        "_vision",
        "_worker",
    ):
        logging.getLogger(f"intarsia{suffix}").setLevel(level)
