"""A program that compiles a job's schemas within limits, and only says by its exit whether that ended.

Its input is a `Job` with tools and a JSON schema, and its argument names the notation of calls.
"""

import json
import resource
import sys
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer

from intarsia.errors import InvalidRequest
from intarsia.schemas.lark import json_rules
from intarsia.schemas.repair import enforceable_schema
from intarsia.v1.jobs_pb2 import Job
from intarsia_worker.text.calls.arguments import arguments_of, shared_rules
from intarsia_worker.text.calls.formats import Notation

MAX_CPU_SECONDS = 4
MAX_MEBIBYTES = 512


def rehearse(job: Job, notation: Notation) -> None:
    """A schema's faults are left for the worker, which meets them as soon."""
    parts = []
    with suppress(InvalidRequest, ValueError):
        if job.sampling.json_schema:
            schema, _ = enforceable_schema(job.sampling.json_schema)
            parts.append(json_rules(json.loads(schema), "json", keeps_order=True))
    for index, tool in enumerate(job.chat.tools):
        with suppress(InvalidRequest):
            arguments = arguments_of(tool, notation, index)
            parts.append((arguments.expression, arguments.rules))
    if parts:
        expressions, rules = zip(*parts, strict=True)
        source = "\n".join([f"start: {' | '.join(expressions)}", *rules, shared_rules()])
        LLMatcher(LLTokenizer("byte"), source, log_level=0).compute_bitmask()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (MAX_CPU_SECONDS, MAX_CPU_SECONDS))
    if sys.platform == "linux":  # no other system keeps to it
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEBIBYTES * 2**20,) * 2)
    rehearse(Job.FromString(sys.stdin.buffer.read()), Notation[sys.argv[1]])
