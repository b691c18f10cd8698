"""Turns the Python client's arguments into a job."""

import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict, cast

from intarsia.client.images import ImageInput, locate
from intarsia.errors import InvalidRequest
from intarsia.jobs.builder import JobBuilder, Submission
from intarsia.jobs.keys import PRIORITY_NAMES
from intarsia.jobs.surrogates import mended, mended_json
from intarsia.jobs.template_options import template_options
from intarsia.v1.common_pb2 import ImageSource, Priority
from intarsia.v1.jobs_pb2 import Chat, GivenEmbedding, Message, Part, Sampling, TokenInput

_PRIORITIES = {name: value for value, name in PRIORITY_NAMES.items()}
_SAMPLING_FIELDS = frozenset(Sampling.DESCRIPTOR.fields_by_name)
_TOOL_OPTIONS = ("tools", "tool_choice", "parallel_tool_calls", "reasoning_effort")
_TEXT_OPTIONS = ("stop", "prediction", "json_schema", "tools", "tool_choice", "chat_template_kwargs")


class SubmitOptions(TypedDict, total=False):
    token_ids: Sequence[int]
    embeddings: Mapping[int, Any]  # first position to a [rows, width] array or a store key
    detail: str
    max_pixels: int
    min_pixels: int
    pages: str
    dpi: int
    fps: float
    num_frames: int
    priority: Literal["live", "batch"]
    idempotency_key: str | None
    max_tokens: int | None
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    logit_bias: Mapping[int, float]
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    n: int
    seed: int | None
    logprobs: int | None
    json_schema: str | Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None
    no_repeat_ngram_size: int
    repetition_detection: Mapping[str, int] | None
    prediction: str | None
    ignore_eos: bool
    include_stop_str_in_output: bool
    skip_special_tokens: bool
    continue_final_message: bool | None
    add_generation_prompt: bool | None
    chat_template_kwargs: Mapping[str, Any] | None


def image_source(
    builder: JobBuilder,
    image: ImageInput,
    detail: str,
    max_pixels: int,
    pages: str = "",
    dpi: int = 0,
    min_pixels: int = 0,
    fps: float = 0,
    num_frames: int = 0,
) -> ImageSource:
    return builder.image(locate(image), detail, max_pixels, pages, dpi, min_pixels, fps, num_frames, None)


def priority_named(name: str) -> Priority.ValueType:
    if name not in _PRIORITIES:
        raise InvalidRequest("priority must be 'live' or 'batch'", "priority")
    return _PRIORITIES[name]


def build_submission(
    builder: JobBuilder,
    prompt: str | Sequence[Mapping[str, Any]] | None,
    images: Sequence[ImageInput],
    options: SubmitOptions,
) -> Submission:
    if unknown := options.keys() - SubmitOptions.__annotations__.keys():
        raise TypeError(f"submit() got an unexpected keyword argument {min(unknown)!r}")
    if (prompt is None) == ("token_ids" not in options):
        raise InvalidRequest("give either a prompt or token_ids")
    if images and not isinstance(prompt, str):
        raise InvalidRequest("`images` go with a text prompt; messages and token ids name their own")
    if prompt is not None and options.get("embeddings"):
        raise InvalidRequest("`embeddings` go with token_ids")
    priority = priority_named(options.get("priority", "live"))
    options = cast(
        SubmitOptions, {**options, **{n: mended(v) for n, v in options.items() if n in _TEXT_OPTIONS}}
    )
    sampling, chat = _sampling(options), _tool_options(options)
    chat.MergeFrom(_template_options(options))
    if prompt is None and chat.ListFields():
        raise InvalidRequest("token_ids go through no chat template, so they take none of its options")
    try:
        if prompt is None:
            return builder.tokens(_token_input(builder, options), sampling, priority)
        return builder.chat(_messages(builder, prompt, images, options), sampling, priority, chat)
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise InvalidRequest(f"the prompt is malformed ({type(error).__name__}: {error})") from None


def _sampling(options: SubmitOptions) -> Sampling:
    sampling = Sampling()
    for name, value in options.items():
        if name not in _SAMPLING_FIELDS or value is None:
            continue
        try:
            field: Any = value
            if name == "stop" and isinstance(value, str):
                field = [value]
            elif name == "json_schema" and not isinstance(value, str):
                field = json.dumps(value)
            sampling.MergeFrom(Sampling(**{name: field}))
        except (TypeError, ValueError) as error:
            raise InvalidRequest(f"{name} is not valid: {error}", name) from None
    sampling.json_schema = mended_json(sampling.json_schema)
    sampling.shows_schema = bool(sampling.json_schema)
    # A field that asks for nothing stays unset.
    if sampling.skip_special_tokens:
        sampling.ClearField("skip_special_tokens")
    if not (sampling.repetition_detection.max_pattern_size or sampling.repetition_detection.min_pattern_size):
        sampling.ClearField("repetition_detection")
    return sampling


def _template_options(options: SubmitOptions) -> Chat:
    try:
        return template_options(
            options.get("continue_final_message"),
            options.get("add_generation_prompt"),
            options.get("chat_template_kwargs"),
        )
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"chat_template_kwargs is not JSON: {error}", "chat_template_kwargs") from None


def _tool_options(options: SubmitOptions) -> Chat:
    given = {name: value for name, value in options.items() if name in _TOOL_OPTIONS}
    if not given:
        return Chat()
    from intarsia.jobs.openai_tools import ToolOptions  # here for the same reason as the message parser
    from intarsia.jobs.request_validation import validate

    try:
        return validate(ToolOptions, given).chat_options()
    except (TypeError, ValueError) as error:
        raise InvalidRequest(f"the tools are not JSON: {error}", "tools") from None


def _token_input(builder: JobBuilder, options: SubmitOptions) -> TokenInput:
    tokens = TokenInput(ids=options["token_ids"])
    if options.keys() & {"detail", "max_pixels", "min_pixels", "pages", "dpi", "fps", "num_frames"}:
        # Only the worker knows the model's span ids, so every span that there may be gets the options.
        tokens.images.extend(builder.span_options(*_image_options(options)))
    for position, value in options.get("embeddings", {}).items():
        if isinstance(value, str):
            tokens.embeddings.append(GivenEmbedding(position=position, key=value))
        else:
            import numpy as np

            from intarsia.tensors import tensor_from_array

            tokens.embeddings.append(
                GivenEmbedding(position=position, tensor=tensor_from_array(np.asarray(value)))
            )
    return tokens


def _messages(
    builder: JobBuilder,
    prompt: str | Sequence[Mapping[str, Any]],
    images: Sequence[ImageInput],
    options: SubmitOptions,
) -> list[Message]:
    if isinstance(prompt, str):
        inputs = [images] if isinstance(images, str | bytes | os.PathLike) else images
        parts = [Part(image=image_source(builder, image, *_image_options(options))) for image in inputs]
        return [Message(role="user", parts=[*parts, Part(text=mended(prompt))])]
    # Imported here, since building the parser would slow the start of every `intarsia ask`.
    from intarsia.client.messages import parse_messages
    from intarsia.jobs.openai_messages import job_messages

    return job_messages(builder, parse_messages(prompt), {}, *_image_options(options))


def _image_options(options: SubmitOptions) -> tuple[str, int, str, int, int, float, int]:
    return (
        options.get("detail", "auto"),
        options.get("max_pixels", 0),
        options.get("pages", ""),
        options.get("dpi", 0),
        options.get("min_pixels", 0),
        options.get("fps", 0),
        options.get("num_frames", 0),
    )
