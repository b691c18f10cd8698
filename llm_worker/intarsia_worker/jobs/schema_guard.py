"""Keeps a schema from holding the worker's threads or memory. Nothing can stop llguidance in mid-call."""

import asyncio
import hashlib
import sys
from subprocess import DEVNULL, PIPE

from intarsia.errors import InvalidRequest
from intarsia.schemas.effort import are_plain
from intarsia.v1.jobs_pb2 import Job
from intarsia_worker.text import rehearsal
from intarsia_worker.text.calls.formats import Notation, ToolSupport
from intarsia_worker.text.calls.prompting import callable_tools

MAX_VERDICTS = 1024


class SchemaGuard:
    """Intricate schemas are first compiled in a process with limits, one at a time. Plain ones never wait."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._verdicts: dict[bytes, bool] = {}

    async def check(self, job: Job, support: ToolSupport) -> None:
        """Raises InvalidRequest. Cancelling it ends the process."""
        tools = callable_tools(job.chat, support).values()
        if are_plain([*filter(None, [job.sampling.json_schema, *(tool.parameters for tool in tools)])]):
            return
        asked = Job()
        asked.sampling.json_schema = job.sampling.json_schema
        asked.chat.tools.extend(tools)
        key = hashlib.sha256(data := asked.SerializeToString()).digest()
        if key not in self._verdicts:
            async with self._turn:
                if key not in self._verdicts:
                    self._verdicts[key] = await _ends_within_limits(data, support.format.notation)
                    if len(self._verdicts) > MAX_VERDICTS:
                        del self._verdicts[next(iter(self._verdicts))]
        if not self._verdicts[key]:
            raise InvalidRequest(
                f"the JSON schema cannot be enforced: compiling it takes over {rehearsal.MAX_CPU_SECONDS} s "
                f"or {rehearsal.MAX_MEBIBYTES} MiB; simplify its patterns and alternatives",
                "tools" if tools else "response_format",
            )


async def _ends_within_limits(job: bytes, notation: Notation) -> bool:
    # In a session of its own, so that the signal which stops a stack is not taken for a verdict.
    command = sys.executable, "-P", "-m", rehearsal.__name__, notation.name
    process = await asyncio.create_subprocess_exec(
        *command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, start_new_session=True
    )
    try:
        await process.communicate(job)
    finally:
        if process.returncode is None:
            process.kill()
            await process.wait()
    return process.returncode == 0
