"""Job ids and key names. One model's keys share a hash tag, and a job's id names that tag."""

import hashlib
import re
import secrets

from intarsia.errors import NotFound
from intarsia.transport.connections import KEY_PREFIX
from intarsia.v1.common_pb2 import PRIORITY_BATCH, PRIORITY_LIVE

PRIORITY_NAMES = {PRIORITY_LIVE: "live", PRIORITY_BATCH: "batch"}

_JOB_ID = re.compile(r"job_([0-9a-f]{12})[0-9a-f]{32}")


def new_job_id(model: str) -> str:
    return f"job_{_tag(model)}{secrets.token_hex(16)}"


def model_shard(model: str) -> str:
    """The prefix of all the model's keys."""
    return _shard(_tag(model))


def ready_key(model: str, priority: str) -> str:
    """The stream of unclaimed jobs."""
    return f"{model_shard(model)}ready:{priority}"


def job_shard(job_id: str) -> str:
    match = _JOB_ID.fullmatch(job_id)
    if match is None:
        raise no_such_job(job_id)
    return _shard(match[1])


def job_key(job_id: str) -> str:
    return f"{job_shard(job_id)}job:{job_id}"


def no_such_job(job_id: str) -> NotFound:
    return NotFound(f"there is no job {job_id[:64]!r}, or its result has expired")


def _tag(model: str) -> str:
    return hashlib.sha256(model.encode()).hexdigest()[:12]


def _shard(tag: str) -> str:
    return f"{KEY_PREFIX}{{{tag}}}:"
