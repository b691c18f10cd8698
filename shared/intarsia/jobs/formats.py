"""Reading stored jobs and events, whose format version is checked first."""

from typing import TypeVar

from google.protobuf.message import DecodeError

from intarsia.errors import UnknownFormat
from intarsia.v1.jobs_pb2 import Event, Job

FORMAT_VERSION = 1

Stored = TypeVar("Stored", Job, Event)


def parse_stored(kind: type[Stored], data: bytes) -> Stored:
    name = kind.__name__.lower()
    try:
        message = kind.FromString(data)
    except DecodeError:
        raise UnknownFormat(f"the stored {name} is not a valid intarsia.v1.{kind.__name__}") from None
    if message.format_version != FORMAT_VERSION:
        raise UnknownFormat(
            f"the stored {name} has format version {message.format_version}, "
            f"and this release reads version {FORMAT_VERSION}"
        )
    if kind is Job:  # to skip a field would be to answer another question
        size = message.ByteSize()
        message.DiscardUnknownFields()
        if message.ByteSize() != size:
            raise UnknownFormat("the stored job has a field that this release does not know")
    return message
