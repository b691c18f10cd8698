from pathlib import Path
from typing import Literal

from platformdirs import user_data_path
from pydantic import BaseModel, Field


class StackSettings(BaseModel):
    """Processes"""

    host: str = Field(default="127.0.0.1", description="The address that HTTP and gRPC listen on.")
    allow_unauthenticated: bool = Field(
        default=False, description="Serve beyond loopback even with no --api-key or --grpc-token."
    )
    secrets_dir: Path | None = Field(
        default=None, description="A folder of settings, each in a file that is named like its variable."
    )
    workers: int = Field(default=1, ge=0, description="LLM workers in a local stack.")
    encoders: int = Field(default=1, ge=0, description="Vision services in a local stack.")
    unload_seconds: float | None = Field(
        default=None,
        ge=0,
        description="`serve` unloads a model idle this long; 0 is never. Default: 300, or 0 with one model.",
    )
    load_timeout_seconds: float = Field(
        default=900,
        gt=0,
        description="A model fails to load after this long with nothing downloaded or built.",
    )
    data_dir: Path = Field(
        default_factory=lambda: user_data_path("intarsia"),
        description="Where prefixes and a local Redis's data are kept. Default: the user's data folder.",
    )
    queue_fsync: Literal["always", "everysec", "no"] = Field(
        default="no",
        description="When a local queue Redis forces its log to disk, which matters in a power cut.",
    )
    drain_seconds: float = Field(
        default=10, ge=0, description="After SIGTERM, how long a process may work on what it has."
    )
    log_level: Literal["debug", "info", "warning", "error"] = Field(
        default="info", description="The least level that is logged."
    )
    log_format: Literal["text", "json"] = Field(default="text", description="The form of log lines.")
    trace_endpoint: str | None = Field(
        default=None, description="An OTLP/HTTP collector for traces, such as http://localhost:4318."
    )
    health_file: Path | None = Field(
        default=None, description="A file that a single role touches every second once it is ready."
    )
