"""The limit on a call for vectors or scores."""

from intarsia.errors import InvalidRequest

MAX_INPUTS = 2048  # as in OpenAI's API


def check_count(count: int, param: str) -> None:
    if count > MAX_INPUTS:
        raise InvalidRequest(f"{param} has {count:,} items, and the limit is {MAX_INPUTS:,}", param)
