from pathlib import Path

from pydantic import BaseModel, Field

from intarsia.settings.types import Repeated


class VisionSettings(BaseModel):
    """Vision service"""

    grpc_port: int = Field(default=50051, ge=0, le=65535, description="Its port; 0 takes a free one.")
    vision_target: Repeated = Field(
        default=(), description="HOST:PORT of a vision service. Default: those that announce themselves."
    )
    advertise_host: str | None = Field(
        default=None,
        description="The host that an encoder announces. Default: --host, or the machine's own address.",
    )
    grpc_token: str | None = Field(default=None, repr=False, description="A token that gRPC calls must send.")
    grpc_tls_cert: Path | None = Field(default=None, description="A PEM certificate chain; turns on TLS.")
    grpc_tls_key: Path | None = Field(default=None, description="The PEM private key of that certificate.")
    grpc_tls_ca: Path | None = Field(
        default=None, description="PEM certificates that callers trust; makes them use TLS."
    )
    cache_url: str | None = Field(
        default=None, repr=False, description="The Redis that holds embeddings. Default: the queue's."
    )
    cache_mb: float = Field(
        default=1024, gt=0, description="MiB of embeddings in a local stack's cache, or in the queue's Redis."
    )
    cache_ttl_seconds: int = Field(
        default=7 * 86400, gt=0, description="How long an embedding is kept after its last use."
    )
    encoder_batch_size: int | None = Field(
        default=None, gt=0, description="Tiles in one tower pass. Default: 1 on a CPU, 16 on an accelerator."
    )
    encoder_nice: int = Field(
        default=5, ge=0, le=19, description="The nice value of a CPU encoder's compute threads, on Linux."
    )
    encoder_backlog_mb: float = Field(
        default=1024, gt=0, description="MiB of pixels that may wait for the tower: half live, half batch."
    )
    encoder_max_calls: int = Field(
        default=512, gt=0, description="Calls that an encoder serves at once; batch calls get half."
    )
    encoder_timeout_seconds: float = Field(
        default=600, gt=0, description="A tower pass that takes longer counts as hung, and the encoder exits."
    )
