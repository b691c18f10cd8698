"""Checking a request against a Pydantic model, with errors that name the field."""

from collections.abc import Iterable
from typing import Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    ValidationError,
    model_validator,
)
from pydantic_core import ErrorDetails

from intarsia.errors import InvalidRequest

MAX_NAME_LENGTH = 64  # of a field, where a reply repeats it
MAX_MESSAGES = 16384

M = TypeVar("M", bound=BaseModel)


class Schema(BaseModel):
    """An object in a request. Unknown fields are kept for `ignored_fields`, and null means left out."""

    # Built at its first use, so that a start does not wait for every dialect.
    model_config = ConfigDict(extra="allow", allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        if isinstance(value, dict):
            return {str(name): item for name, item in value.items() if item is not None}
        return value

    def unused_fields(self) -> Iterable[str]:
        """This object's own fields that have no effect. A subclass adds any that it knows and passes over."""
        return self.model_extra or ()


def unsupported(*neutral: object, advice: str = "") -> AfterValidator:
    """Refuses a field, unless it has a value that asks for nothing; frameworks send those unasked."""

    def check(value: object) -> object:
        if value not in neutral:
            raise ValueError("this server does not support it" + (advice and f"; {advice}"))
        return value

    return AfterValidator(check)


def by_type(*known: str) -> tuple[Discriminator, BeforeValidator]:
    """Chooses a union's member by `type`, and says which types there are."""

    def kind(value: Any) -> Any:
        return value.get("type") if isinstance(value, dict) else getattr(value, "type", None)

    def check(value: Any) -> Any:
        if (given := kind(value)) not in known:
            found = f"the type `{given[:64]}`" if given and isinstance(given, str) else "no `type`"
            raise ValueError(f"it has {found}; use one of {', '.join(known)}")
        return value

    return Discriminator(lambda value: f"<{kind(value)}>"), BeforeValidator(check)


def ignored_fields(request: BaseModel) -> list[str]:
    """The path of each unused field at any depth, as `messages[0].content[1].id`. Outer ones come first."""
    paths: list[str] = []
    objects: list[tuple[str, BaseModel]] = [("", request)]
    for prefix, parent in objects:  # grows as it is read
        if isinstance(parent, Schema):
            paths += (prefix + (name[:MAX_NAME_LENGTH] or '""') for name in parent.unused_fields())
        for name, value in vars(parent).items():
            if isinstance(value, Schema):
                objects.append((f"{prefix}{name}.", value))
            elif type(value) is list:
                items = enumerate(value)
                objects += (
                    (f"{prefix}{name}[{at}].", item) for at, item in items if isinstance(item, Schema)
                )
    return paths


def validate(model: type[M], value: Any) -> M:
    # First, since checking this many messages one by one takes seconds.
    for name in ("messages", "input") if isinstance(value, dict) else ():
        if isinstance(items := value.get(name), list) and len(items) > MAX_MESSAGES:
            raise InvalidRequest(f"the chat has {len(items)} messages, and the limit is {MAX_MESSAGES}", name)
    try:
        return model.model_validate(value)
    except ValidationError as error:
        raise _invalid(error.errors(include_url=False, include_input=False)[0]) from None


def _invalid(problem: ErrorDetails) -> InvalidRequest:
    # A step in angle brackets is a union's tag, which is no part of the request.
    steps = [step for step in problem["loc"] if not str(step).startswith("<") and step != "[key]"]
    names = (f"[{step}]" if isinstance(step, int) else f".{step[:MAX_NAME_LENGTH]}" for step in steps)
    path = "".join(names).lstrip(".")
    match problem["type"]:
        case "missing":
            message = f"`{path}` is required"
        case "model_type":
            message = f"`{path}` must be an object"
        case _:
            reason = problem["msg"].removeprefix("Value error, ")
            message = f"`{path}`: {reason[0].lower()}{reason[1:]}" if path else reason
    return InvalidRequest(message, path)
