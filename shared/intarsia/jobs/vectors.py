"""The limits on a call for vectors or scores."""

from intarsia.errors import InvalidRequest

MAX_INPUTS = 2048  # as in OpenAI's API


def check_count(count: int, param: str) -> None:
    if count > MAX_INPUTS:
        raise InvalidRequest(f"{param} has {count:,} items, and the limit is {MAX_INPUTS:,}", param)


def check_dimensions(dimensions: int, width: int) -> None:
    if dimensions > width:
        raise InvalidRequest(
            f"dimensions is {dimensions}, and the model's vectors have {width}", "dimensions"
        )
