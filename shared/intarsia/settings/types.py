"""Field types that several groups of settings use."""

from typing import Annotated

from pydantic import BeforeValidator
from pydantic_settings import NoDecode


def _split_commas(value: object) -> object:
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list | tuple):
        return value
    return tuple(part.strip() for item in items for part in str(item).split(",") if part.strip())


# A flag that can be repeated, and a variable with commas between its values.
Repeated = Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split_commas)]
