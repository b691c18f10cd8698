"""Typed errors. Each has a stable code, so it keeps its type across Redis, gRPC and HTTP."""

from typing import ClassVar

_BY_CODE: dict[str, type["IntarsiaError"]] = {}


class IntarsiaError(Exception):
    """A failure whose message is one line, fit to show to a user."""

    code: ClassVar[str] = "internal_error"

    def __init__(self, message: str, param: str = "") -> None:
        super().__init__(message)
        self.message = message
        self.param = param

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            _BY_CODE[cls.code] = cls


class ConfigError(IntarsiaError):
    """A setting, model or device that cannot work."""

    code = "bad_configuration"


class InvalidRequest(IntarsiaError):
    """The request itself is at fault, so sending it again cannot help."""

    code = "invalid_request"


class ImageError(InvalidRequest):
    """An image could not be fetched or decoded, or is past a limit."""

    code = "bad_image"


class PromptTooLong(InvalidRequest):
    code = "context_length_exceeded"


class NotFound(IntarsiaError):
    code = "not_found"


class Conflict(IntarsiaError):
    """An idempotency key was already used for another request, or a log was replaced while it was read."""

    code = "conflict"


class QueueFull(IntarsiaError):
    code = "queue_full"


class Unavailable(IntarsiaError):
    """Redis or a service is unreachable or overloaded; a later try may work."""

    code = "unavailable"


class UnknownFormat(IntarsiaError):
    """Stored data is damaged, or has a format version that this release does not know."""

    code = "unknown_format"


class JobCancelled(IntarsiaError):
    code = "cancelled"


class DeadlineExceeded(IntarsiaError):
    code = "deadline_exceeded"


class JobCrashed(IntarsiaError):
    """Workers kept dying on this job."""

    code = "job_crashed"


def error_from_code(code: str, message: str, param: str = "") -> IntarsiaError:
    return _BY_CODE.get(code, IntarsiaError)(message, param)


def prompt_too_long(num_tokens: int, limit: int) -> PromptTooLong:
    """`limit` is the longest prompt that leaves room for one answer token."""
    return PromptTooLong(
        f"the prompt has {num_tokens} tokens, images included, and the limit is {limit} "
        f"(a context of {limit + 1}, less one for the answer)",
        "messages",
    )


def sees_no_images(model: str) -> InvalidRequest:
    return InvalidRequest(f"the model {model!r} reads only text, and the request has an image", "messages")


TASK_NOUNS = ("a chat model", "an embedder", "a reranker")  # by `fleet_pb2.Task`


def wrong_task(model: str, task: int, wanted: int) -> InvalidRequest:
    message = f"the model {model!r} is {TASK_NOUNS[task]}, and this needs {TASK_NOUNS[wanted]}"
    return InvalidRequest(message, "model")


def describe(error: BaseException) -> str:
    """A library's error in one line. OpenVINO opens with source locations, and gives the cause last."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [type(error).__name__]
    return lines[-1 if lines[0].startswith(("Exception from", "Check '")) else 0][:500]
