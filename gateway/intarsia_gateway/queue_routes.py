"""/v1/queue, by which the Python client and the commands use a server as they would its Redis.

They send jobs that are already built, so a new field of a job needs nothing here.
"""

import hashlib
from collections.abc import Mapping
from typing import Any

import pybase64
from google.protobuf.json_format import ParseDict, ParseError
from pydantic import Field
from starlette.requests import Request
from starlette.responses import Response

from intarsia.errors import InvalidRequest, NotFound
from intarsia.jobs.builder import UPLOAD_SCHEME, JobBuilder, Submission
from intarsia.jobs.formats import FORMAT_VERSION
from intarsia.jobs.keys import job_shard, model_shard, new_job_id
from intarsia.jobs.request_validation import Schema
from intarsia.settings import Settings
from intarsia.v1.common_pb2 import ImageSource, Priority
from intarsia.v1.jobs_pb2 import Job
from intarsia.wire.openai.errors import error_body
from intarsia_gateway.catalog import no_worker
from intarsia_gateway.context import Gateway
from intarsia_gateway.http.bodies import Body, off_loop_if_large
from intarsia_gateway.http.json_output import json_response
from intarsia_gateway.http.route_table import RouteTable
from intarsia_gateway.http.submitting import join_trace

MAX_JOBS = 1024  # in one group
MAX_FILES = 1024
_CHECKED_OPTIONS = ("max_pixels", "min_pixels", "fps", "num_frames", "is_video")


class Entry(Schema):
    job: dict[str, Any]  # in protobuf's JSON form
    idempotency_key: str | None = Field(None, max_length=1024)


class Group(Schema):
    jobs: list[Entry] = Field(min_length=1, max_length=MAX_JOBS)
    files: list[str] = Field([], max_length=MAX_FILES)  # in base64
    # By handle, an unfinished job that has the file.
    files_of_jobs: dict[str, str] = Field({}, max_length=MAX_FILES)


async def describe_queue(gateway: Gateway, request: Request) -> Response:
    await gateway.catalog.refresh()
    return json_response(gateway.catalog.offers.as_json())


async def add_group(gateway: Gateway, request: Request) -> Response:
    catalog, settings = gateway.catalog, gateway.settings
    with gateway.bodies.body(request) as body:
        group = await body.parse(Group)
        jobs, files = await off_loop_if_large(body.size, lambda: _decoded(group))
        if not any(job.id for job in jobs):  # an id belongs to one model, so only these can take another
            model = await catalog.resolve(jobs[0].model)
            for job in jobs:
                job.model, job.id = model, new_job_id(model)
        files |= await _borrowed(gateway, group.files_of_jobs, body)
        # Each job gets a copy of its files, so a small body can ask for a great deal of memory.
        copies = sum(len(files.get(source.url, b"")) for job in jobs for source in _sources(job))
        _check_size("the files of all the jobs", copies, settings.max_queue_mb, "--max-queue-mb")
        body.reserve(max(0, copies - body.size))
        submissions = await off_loop_if_large(body.size, lambda: [_rebuilt(j, files, settings) for j in jobs])
        model = jobs[0].model
        if model not in catalog.offers.models:
            await catalog.refresh()
        if model not in catalog.offers.models:
            raise no_worker(model[:200])
        for submission in submissions:
            catalog.check_images(submission.job)
            join_trace(submission, request)
        job_ids = await gateway.queue.submit_group(submissions, [each.idempotency_key for each in group.jobs])
    return json_response({"ids": job_ids}, 202)


def _decoded(group: Group) -> tuple[list[Job], dict[str, bytes]]:
    """The jobs, and the files that came with them by handle."""
    try:
        sent = [pybase64.b64decode(text, validate=True) for text in group.files]
    except ValueError:
        raise InvalidRequest("a file is not in base64", "files") from None
    try:
        jobs = [ParseDict(entry.job, Job()) for entry in group.jobs]
    except ParseError as error:
        cause = str(error).partition("\n")[0][:200]
        raise InvalidRequest(f"the server cannot read the job, and may need an upgrade: {cause}") from None
    if len({job.model for job in jobs}) > 1:
        raise InvalidRequest("the jobs of a group must name one model", "jobs")
    return jobs, {UPLOAD_SCHEME + hashlib.sha256(data).hexdigest(): data for data in sent}


async def _borrowed(gateway: Gateway, lenders: Mapping[str, str], body: Body) -> dict[str, bytes]:
    files, size = {}, 0
    for handle, job_id in lenders.items():
        if (data := await gateway.queue.read_upload(job_id, handle)) is None:
            raise NotFound(f"the job {job_id} no longer has its files; send them")
        files[handle], size = data, size + len(data)
        _check_size("the files of earlier jobs", size, gateway.settings.max_request_mb, "--max-request-mb")
        body.reserve(len(data))
    return files


def _check_size(files: str, size: int, megabytes: float, flag: str) -> None:
    if size > (limit := int(megabytes * 2**20)):
        raise InvalidRequest(f"{files} have {size} bytes, and the limit is {limit} ({flag})", "files")


def _rebuilt(job: Job, files: Mapping[str, bytes], settings: Settings) -> Submission:
    """Through the builder, so that this server's limits hold and a caller gets no more than by any route."""
    if job.format_version != FORMAT_VERSION or job.priority not in Priority.values():
        raise InvalidRequest("the server does not know the job's format or priority", "jobs")
    if not job.HasField("chat") or job.note:
        raise InvalidRequest("a job that comes by HTTP has a chat and no note", "jobs")
    try:
        is_own_id = job_shard(job.id) == model_shard(job.model)
    except NotFound:
        is_own_id = False
    if not is_own_id:
        raise InvalidRequest("the job's id is not one of its model", "jobs")
    builder = JobBuilder(settings, job.model)
    for source in _sources(job):
        # A hash alone would open a cached image that the caller may never have had.
        if source.content_hash or (source.url.startswith(UPLOAD_SCHEME) and source.url not in files):
            raise InvalidRequest("the job names a file that was not sent with it", "files")
        options = {name: getattr(source, name) for name in _CHECKED_OPTIONS}
        source.url = builder.image(files.get(source.url, source.url), **options).url
    submission = builder.chat([], job.sampling, job.priority, job.chat)
    submission.job.id = job.id
    return submission


def _sources(job: Job) -> list[ImageSource]:
    return [part.image for message in job.chat.messages for part in message.parts if part.HasField("image")]


TABLE = RouteTable([("GET", "/v1/queue", describe_queue), ("POST", "/v1/queue", add_group)], error_body)
