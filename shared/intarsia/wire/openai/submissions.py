"""From an OpenAI chat request to a job."""

from collections.abc import Mapping
from typing import Any

from intarsia.errors import InvalidRequest
from intarsia.jobs.builder import JobBuilder, Submission
from intarsia.jobs.openai_messages import job_messages
from intarsia.jobs.template_options import template_options
from intarsia.settings import Settings
from intarsia.v1.common_pb2 import PRIORITY_LIVE, Priority
from intarsia.v1.jobs_pb2 import Sampling
from intarsia.wire.openai.chat_request import ChatRequest


def build_submission(
    request: ChatRequest,
    settings: Settings,
    model: str,
    files: Mapping[str, bytes] | None = None,
    priority: Priority.ValueType = PRIORITY_LIVE,
) -> Submission:
    """`files` holds the contents of `request.file_ids`. Slow for large inline images."""
    builder = JobBuilder(settings, model)
    messages = job_messages(builder, request.messages, files or {}, **request.media_arguments())
    options = template_options(
        request.continue_final_message, request.add_generation_prompt, request.chat_template_kwargs
    )
    options.MergeFrom(request.chat_options())
    return builder.chat(messages, _sampling(request), priority, options)


def _sampling(request: ChatRequest) -> Sampling:
    sampling = request.sampling(_json_schema(request))
    sampling.MergeFrom(Sampling(n=request.n, logprobs=request.num_logprobs))
    sampling.prediction = request.prediction.text if request.prediction else ""
    return sampling


def _json_schema(request: ChatRequest) -> dict[str, Any] | None:
    """From any of the places where servers take one."""
    outputs, any_object = request.structured_outputs, {"type": "object"}
    given = [
        request.response_format.wanted_schema() if request.response_format else None,
        request.guided_json,
        outputs.json_ if outputs else None,
        any_object if outputs and outputs.json_object else None,
    ]
    schemas = [schema for schema in given if schema is not None]
    if not schemas:
        return None
    first, *others = [schema for schema in schemas if schema != any_object] or schemas
    if any(other != first for other in others):
        raise InvalidRequest("the request gives two different JSON schemas; give one", "response_format")
    return first
