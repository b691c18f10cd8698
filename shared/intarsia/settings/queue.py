from pathlib import Path

from pydantic import BaseModel, Field


class QueueSettings(BaseModel):
    """Queue"""

    redis_url: str | None = Field(
        default=None, repr=False, description="The Redis that holds jobs. Default: the command starts one."
    )
    queue_files: Path | None = Field(
        default=None,
        description="The `appendonlydir` of your own Redis, synced before a job or file is acknowledged.",
    )
    server: str | None = Field(
        default=None,
        repr=False,
        description="The HTTP address of a running server, for `ask`, `batch`, `convert` and `search`.",
    )
    max_queued_jobs: int = Field(default=2048, gt=0, description="Unfinished live jobs of one model.")
    max_queued_batch_jobs: int = Field(default=2048, gt=0, description="Unfinished batch jobs of one model.")
    max_queue_mb: float = Field(
        default=1024, gt=0, description="MiB of one model's unfinished jobs and uploads; batch jobs get half."
    )
    job_deadline_seconds: float = Field(
        default=3600, gt=0, description="A live job that is not finished by then fails."
    )
    batch_deadline_seconds: float = Field(default=86400, gt=0, description="The same for a batch job.")
    result_ttl_seconds: float = Field(
        default=3600, gt=0, description="How long a finished job's log and idempotency key are kept."
    )
    lease_seconds: float = Field(
        default=3, ge=0.2, description="How long a silent worker keeps its jobs before another takes them."
    )
    max_tries: int = Field(
        default=3, ge=2, description="Tries on its own that a job gets once it is suspected of crashes."
    )
    replicas_to_acknowledge: int = Field(
        default=0, ge=0, description="Redis replicas that must hold a job before it counts as accepted."
    )
