from pydantic import BaseModel, Field, field_validator

from intarsia.settings.types import Repeated


class GatewaySettings(BaseModel):
    """Gateway"""

    port: int = Field(default=8000, ge=0, le=65535, description="The HTTP port; 0 takes a free one.")
    api_key: Repeated = Field(default=(), repr=False, description="A key that HTTP clients must send.")
    cors_origin: Repeated = Field(
        default=(),
        description="A web origin whose pages may call the API, beside local ones; `*` is a wildcard.",
    )
    server_name: Repeated = Field(
        default=(),
        description="A further host name that a gateway with no key answers to; `*` is a wildcard.",
    )
    alias: Repeated = Field(default=(), description="NAME=MODEL: another name that a model answers to.")
    default_model: str | None = Field(
        default=None, description="The model that answers when a request names none of several."
    )
    max_body_mb: float = Field(
        default=384, gt=0, description="MiB in one JSON request. Base64 makes a file a third larger."
    )
    max_buffered_mb: float = Field(
        default=512, gt=0, description="MiB of request bodies that a gateway holds at once; more get a 429."
    )
    max_json_depth: int = Field(default=64, ge=8, le=128, description="Levels of nesting in a JSON request.")
    header_wait_seconds: float = Field(
        default=30, ge=0, description="How long a stream's headers wait for its images to be read."
    )
    keep_alive_seconds: float = Field(
        default=10, gt=0, description="A silent stream is sent a comment about this often."
    )
    worker_grace_seconds: float = Field(
        default=5,
        ge=0,
        description="After a model loses its last worker, how long new requests wait for one.",
    )
    stranded_seconds: float = Field(
        default=20, ge=0, description="How long a request that is queued waits with no worker alive."
    )
    max_file_mb: float = Field(default=200, gt=0, description="MiB in one file of the Files API.")
    max_stored_mb: float = Field(default=1024, gt=0, description="MiB in all the files of the Files API.")
    max_files: int = Field(default=10_000, gt=0, description="Files that the Files API holds.")
    file_ttl_seconds: int = Field(
        default=7 * 86400, gt=0, description="How long files and finished batches are kept."
    )
    max_batches: int = Field(default=100, gt=0, description="Unfinished batches of the Batch API.")
    max_batch_lines: int = Field(default=50_000, gt=0, description="Requests in one batch of the Batch API.")
    batch_window: int = Field(default=64, gt=0, description="Requests of one batch that are queued at once.")

    @field_validator("alias")
    @classmethod
    def _check_aliases(cls, aliases: tuple[str, ...]) -> tuple[str, ...]:
        models: dict[str, str] = {}
        for name, _, model in (alias.partition("=") for alias in aliases):
            if not (name and model):
                raise ValueError("takes NAME=MODEL, such as gpt-4o=HuggingFaceTB/SmolVLM-256M-Instruct")
            if models.setdefault(name, model) != model:
                raise ValueError(f"{name} is given to both {models[name]} and {model}")
        return aliases

    @property
    def aliases(self) -> dict[str, str]:
        return {name: model for name, _, model in (alias.partition("=") for alias in self.alias)}
