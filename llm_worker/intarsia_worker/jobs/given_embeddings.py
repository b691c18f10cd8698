"""Embeddings that a token-id job brings with it."""

import hashlib
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

import numpy as np

from intarsia.errors import InvalidRequest
from intarsia.queue.consumer import Lease
from intarsia.store.embeddings import EmbeddingStore
from intarsia.tensors import FloatArray, array_from_tensor
from intarsia.v1.jobs_pb2 import GivenEmbedding
from intarsia_runtime.models.base import DecoderFamily
from intarsia_worker.engine.sequence import Slot
from intarsia_worker.jobs.services import Services


async def load_given_embeddings(
    given: Sequence[GivenEmbedding], num_tokens: int, lease: Lease, is_live: bool, services: Services
) -> dict[Slot, FloatArray]:
    """Checked, and in order of position."""
    width, held = services.family.decoder.embedding_width, services.embeddings
    items = sorted(given, key=lambda item: item.position)
    # A tensor in the job is its own. A stored one is not yet checked, so it is not shared with image jobs.
    keys = [
        f"given:{item.key}" if item.HasField("key") else f"{lease.token}:{lease.job_id}:{item.position}"
        for item in items
    ]
    # An embedding's rows are known only once it is loaded, but it must end before the next begins.
    rows = [
        max(0, end - begin)
        for begin, end in pairwise([*(min(i.position, num_tokens) for i in items), num_tokens])
    ]
    await held.reserve(lease, {key: count * width for key, count in zip(keys, rows, strict=True)}, is_live)
    embeddings, previous = {}, Slot(0, 0, "")
    for key, item in zip(keys, items, strict=True):
        if item.position < previous.end:  # before loading, so that the prompt's length bounds the memory
            raise _bad(item.position, f"overlaps the one at position {previous.position}")
        values = await held.get(key, partial(_values, item, services.store))
        if values is None:
            raise _bad(item.position, "names a key that is not in the store; embed the image again")
        if values.ndim != 2 or values.shape[1] != width or not len(values):
            raise _bad(
                item.position, f"has the shape {list(values.shape)}, and the model takes [rows, {width}]"
            )
        if item.position + len(values) > num_tokens:
            raise _bad(
                item.position, f"has {len(values)} rows, which overrun the prompt's {num_tokens} tokens"
            )
        if not np.isfinite(values).all():
            raise _bad(item.position, "holds NaN or an infinity")
        previous = Slot(item.position, len(values), hashlib.sha256(values.tobytes()).hexdigest())
        embeddings[previous] = values
    return embeddings


def refuse_images_with_no_grid(
    given: Sequence[GivenEmbedding], token_ids: Sequence[int], family: DecoderFamily
) -> None:
    """Where an image's rows have places in a grid, the positions of text would give a wrong answer."""
    if not given or len(family.rotary(1, []).prompt_positions) == 1:
        return
    placeholders = {family.checkpoint.config.get(f"{kind}_token_id") for kind in ("image", "video")}
    for item in given:
        if item.HasField("key") or placeholders & set(token_ids[item.position : item.position + 1]):
            raise _bad(
                item.position, "is of an image, whose grid this model must know; send the image itself"
            )


async def _values(item: GivenEmbedding, store: EmbeddingStore) -> FloatArray | None:
    if not item.HasField("key"):
        return array_from_tensor(item.tensor)
    (values,) = await store.get([item.key])
    return values


def _bad(position: int, fault: str) -> InvalidRequest:
    return InvalidRequest(f"the embedding at position {position} {fault}", "embeddings")
