"""From an OpenAI chat request to a job."""

from collections.abc import Mapping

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
    sampling = request.sampling(request.wanted_schema())
    sampling.MergeFrom(Sampling(n=request.n, logprobs=request.num_logprobs))
    sampling.prediction = request.prediction.text if request.prediction else ""
    return sampling
