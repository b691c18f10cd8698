"""The durable job queue. README.md here describes its keys and scripts."""

from intarsia.queue.producer import GivenUp, JobQueue, JobStatus

__all__ = ["GivenUp", "JobQueue", "JobStatus"]
