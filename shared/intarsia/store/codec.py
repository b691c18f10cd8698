"""The store's keys, and the bytes of its two kinds of record: embeddings and layouts.

Each checksum covers the key too, so a value under the wrong key reads as damaged.
"""

import hashlib
import json
import zlib
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from intarsia.errors import UnknownFormat
from intarsia.tensors import FloatArray
from intarsia.transport.connections import KEY_PREFIX

FORMAT_VERSION = "1"
_DTYPES = {"F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


@dataclass(frozen=True)
class Page:
    """What is kept of a decoded picture: enough to plan it and name its pieces.

    With a new field, raise the decoder's rules version, so that records without it are not looked up.
    """

    width: int
    height: int
    pixel_hash: str
    text: str = field(default="", compare=False)  # a PDF page's text layer
    is_drawn: bool = False  # from a PDF, at some DPI
    slice_number: int = 0  # counted from 1, where it is a slice of a very long picture
    whole_size: str = ""  # of that picture, as "500x12000"
    num_frames: int = 0  # of the whole video, where it is one of its moments
    frame_rate: float = 0


def embedding_key(*depends_on: object) -> str:
    return f"{KEY_PREFIX}embedding:{_digest(depends_on)}"


def layout_key(*depends_on: object) -> str:
    return f"{KEY_PREFIX}layout:{_digest(depends_on)}"


def pack_embedding(key: str, embedding: NDArray[Any]) -> bytes:
    if not np.isfinite(embedding).all():
        raise ValueError("an embedding that is not finite cannot be stored")
    embedding = np.ascontiguousarray(embedding)
    metadata = {"format_version": FORMAT_VERSION, "crc32": _checksum(key, embedding)}
    return safetensors.numpy.save({"embedding": embedding}, metadata)


def unpack_embedding(key: str, value: bytes) -> FloatArray:
    # The safetensors library reads metadata only from files.
    try:
        data_start = 8 + int.from_bytes(value[:8], "little")
        header = json.loads(value[8:data_start])
        metadata = header["__metadata__"]
        _check_version(key, metadata["format_version"])
        dtype, shape = _DTYPES[header["embedding"]["dtype"]], header["embedding"]["shape"]
        embedding = np.frombuffer(value, dtype, offset=data_start).reshape(shape)
        if metadata["crc32"] == _checksum(key, embedding):
            return embedding.astype(np.float32, copy=False)
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
        pass
    raise UnknownFormat(f"{key} is damaged")


def pack_layout(key: str, pages: Sequence[Page], piece_keys: Sequence[str]) -> bytes:
    """Eight hexadecimal digits of checksum, then JSON."""
    record = {"format_version": FORMAT_VERSION, "pages": [*map(astuple, pages)], "pieces": piece_keys}
    body = json.dumps(record).encode()
    return _seal(key, body) + body


def unpack_layout(key: str, value: bytes) -> tuple[list[Page], list[str]] | None:
    """A file's pages and its pieces' keys, or None if damaged. Raises UnknownFormat for another version."""
    if value[:8] != _seal(key, value[8:]):
        return None
    record = json.loads(value[8:])
    _check_version(key, record["format_version"])
    return [Page(*page) for page in record["pages"]], record["pieces"]


def _digest(depends_on: object) -> str:
    return hashlib.sha256(json.dumps(depends_on, default=repr).encode()).hexdigest()


def _checksum(key: str, embedding: NDArray[Any]) -> str:
    label = f"{key} {embedding.dtype.name} {embedding.shape}".encode()
    return f"{zlib.crc32(embedding.view(np.uint8).data, zlib.crc32(label)):08x}"


def _seal(key: str, body: bytes) -> bytes:
    return b"%08x" % zlib.crc32(body, zlib.crc32(key.encode()))


def _check_version(key: str, version: object) -> None:
    if version != FORMAT_VERSION:
        raise UnknownFormat(
            f"{key} has format version {str(version)[:20]}, and this release reads version {FORMAT_VERSION}"
        )
