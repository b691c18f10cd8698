"""A call for vectors as jobs, one for each row. That is how an embedder with a decoder is asked."""

import asyncio
import re
from collections.abc import Iterator
from contextlib import aclosing, suppress
from itertools import islice

from intarsia.errors import IntarsiaError, InvalidRequest, Unavailable
from intarsia.jobs.builder import JobBuilder, Submission
from intarsia.jobs.results import error_of
from intarsia.jobs.vectors import MAX_INPUTS, check_count, check_dimensions
from intarsia.queue import JobQueue
from intarsia.settings import Settings
from intarsia.v1.common_pb2 import Tensor
from intarsia.v1.fleet_pb2 import ModelFacts
from intarsia.v1.jobs_pb2 import EmbeddedInput
from intarsia.v1.vision_pb2 import VectorRow, VectorsReply, VectorsRequest

JOBS_AT_ONCE = 64  # of one call, so that it leaves room in the queue for others
_CLOSED_RANGE = re.compile(r"([1-9][0-9]{0,8})(?:-([0-9]{1,9}))?")


async def vectors_by_jobs(
    request: VectorsRequest, facts: ModelFacts, queue: JobQueue, settings: Settings
) -> VectorsReply:
    check_count(len(request.inputs), "input")
    check_dimensions(request.dimensions, facts.vector_width)
    wanted = list(islice(_rows(request), MAX_INPUTS + 1))
    if len(wanted) > MAX_INPUTS:
        raise InvalidRequest(f"input has over {MAX_INPUTS:,} texts, images and pages", "input")
    rows = [VectorRow(input=index) for index, _ in wanted]
    vectors, waiting, ignored = [b""] * len(rows), enumerate(wanted), set[str]()

    async def work() -> None:
        for place, (index, pages) in waiting:
            try:
                submission = await asyncio.to_thread(_submission, request, index, pages, settings)
                vectors[place] = await _run(queue, submission, rows[place], ignored)
            except InvalidRequest as error:
                raise type(error)(_renumbered(error.message, index + 1), error.param) from None

    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in rows[:JOBS_AT_ONCE]:
                tasks.create_task(work())
    except* IntarsiaError as errors:
        raise errors.exceptions[0] from None
    shape = (len(rows), request.dimensions or facts.vector_width)
    return VectorsReply(
        vectors=Tensor(dtype="float32", shape=shape, data=b"".join(vectors)),
        rows=rows,
        fingerprint=facts.fingerprint,
        ignored_fields=sorted(ignored),
    )


def _rows(request: VectorsRequest) -> Iterator[tuple[int, str]]:
    """Each one's input, and its page if the input names any."""
    for index, given in enumerate(request.inputs):
        if not (pages := given.image.source.pages):
            yield index, ""
        for part in filter(None, pages.replace(" ", "").split(",")):
            if not (ends := _CLOSED_RANGE.fullmatch(part)) or int(ends[2] or ends[1]) < int(ends[1]):
                raise InvalidRequest("this model takes pages with a first and a last, such as 1-3,7", "pages")
            yield from ((index, str(page)) for page in range(int(ends[1]), int(ends[2] or ends[1]) + 1))


def _submission(request: VectorsRequest, index: int, pages: str, settings: Settings) -> Submission:
    builder, given = JobBuilder(settings, request.model), request.inputs[index]
    embedded = EmbeddedInput(
        text=given.text, purpose=request.purpose, truncate=request.truncate, dimensions=request.dimensions
    )
    if given.HasField("image"):
        source = given.image.source
        embedded.image.CopyFrom(source)
        embedded.image.url = builder.image(given.image.data or source.url, is_video=source.is_video).url
        embedded.image.pages = pages
    return builder.embedding(embedded, request.priority)


async def _run(queue: JobQueue, submission: Submission, row: VectorRow, ignored: set[str]) -> bytes:
    """Fills in the row. Nobody else learns the job's id, so it is deleted however the call ends."""
    try:
        async with aclosing(queue.follow(await queue.submit(submission, durable=False))) as events:
            async for _, event in events:
                if event.HasField("started"):
                    row.content_hash = "".join(event.started.content_hashes)
                    ignored.update(event.started.ignored_fields)
        final = event.final
        if error := error_of(final):
            raise error
        row.tokens, row.truncated = final.usage.prompt_tokens, final.is_truncated
        row.cached = 0 < final.timeline.pieces == final.timeline.cached_pieces
        return final.vector.data
    finally:
        with suppress(Unavailable):
            await queue.delete(submission.job.id, durable=False)


def _renumbered(message: str, number: int) -> str:
    """To its job, any image is the first."""
    noun, found, cause = message.partition(" 1: ")
    return (
        f"{noun} {number}: {cause}" if found and noun in ("image", "video") else f"input {number}: {message}"
    )
