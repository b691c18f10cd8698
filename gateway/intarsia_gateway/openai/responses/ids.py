"""A response's id is its job's under another prefix, and an item's adds its place in the output."""

import re

_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]+)_([0-9]{1,6})")


def response_id_of(job_id: str) -> str:
    return f"resp_{job_id.removeprefix('job_')}"


def job_id_of(response_id: str) -> str:
    return f"job_{response_id.removeprefix('resp_')}"


def item_id_of(job_id: str, prefix: str, index: int) -> str:
    return f"{prefix}_{job_id.removeprefix('job_')}_{index}"


def input_id_of(job_id: str, index: int) -> str:
    return f"item_{job_id.removeprefix('job_')}_in{index}"


def place_of(item_id: str) -> tuple[str, int] | None:
    """The id of the item's response, and the item's index."""
    match = _ITEM_ID.fullmatch(item_id)
    return (f"resp_{match[1]}", int(match[2])) if match else None
