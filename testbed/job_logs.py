"""What must hold for every job's log and keys, whatever happened to the processes."""

from intarsia.jobs.formats import parse_stored
from intarsia.jobs.keys import job_key
from intarsia.jobs.results import Result
from intarsia.v1.jobs_pb2 import Event


def read_log(redis, job_id):
    entries = redis.xrange(f"{job_key(job_id)}:events")
    assert [number for number, _ in entries] == [b"%d-0" % (n + 1) for n in range(len(entries))]
    return [parse_stored(Event, fields[b"event"]) for _, fields in entries]


def completed_result(redis, job_id):
    """The result, from a log of one `started`, tokens, and one `final` that agrees with them."""
    events = read_log(redis, job_id)
    result = Result.from_events(job_id, events)
    assert result.status == "completed", f"the job is {result.status}: {result.error}"
    kinds = [event.WhichOneof("event") for event in events]
    assert kinds == ["started", *["tokens"] * (len(events) - 2), "final"], f"the log holds {kinds}"
    ended = sorted(event.tokens.choice for event in events if event.tokens.finish_reason)
    assert ended == list(range(len(result.choices))), f"the choices that ended are {ended}"
    assert events[-1].final.usage.completion_tokens == result.usage.completion_tokens, "its usage is wrong"
    return result


def answers(result):
    return [(choice.token_ids, choice.text, choice.finish_reason) for choice in result.choices]


def lasting_keys(redis):
    """Keys with no expiry, apart from the few that a stack keeps however many jobs it has run."""
    fixed = (b":ready:live", b":ready:batch", b":metrics")
    return [key for key in redis.scan_iter(count=1000) if not key.endswith(fixed) and redis.ttl(key) == -1]
