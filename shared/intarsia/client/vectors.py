"""The Python client's arguments as calls on an embedder or a reranker, and what it gives back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self, TypedDict

from intarsia.client.arguments import image_source, priority_named
from intarsia.client.images import ImageInput
from intarsia.errors import InvalidRequest
from intarsia.jobs.builder import JobBuilder
from intarsia.v1.common_pb2 import PURPOSE_DOCUMENT, PURPOSE_QUERY, PURPOSE_UNSTATED
from intarsia.v1.vision_pb2 import EmbedInput, RerankRequest, VectorInput, VectorsReply, VectorsRequest

if TYPE_CHECKING:
    from intarsia.tensors import FloatArray

PURPOSES = {None: PURPOSE_UNSTATED, "query": PURPOSE_QUERY, "document": PURPOSE_DOCUMENT}


class RerankOptions(TypedDict, total=False):
    truncate: bool
    priority: Literal["live", "batch"]


class VectorOptions(RerankOptions, total=False):
    purpose: Literal["query", "document"] | None
    dimensions: int | None


@dataclass(frozen=True)
class Vectors:
    """A row for each text or image, and for each page of a PDF or frame of a video."""

    array: "FloatArray"  # [rows, width], each of length 1
    inputs: list[int]  # which input each row came from
    tokens: list[int]
    truncated: list[bool]

    @classmethod
    def of(cls, reply: VectorsReply) -> Self:
        from intarsia.tensors import array_from_tensor  # programs that only generate load no NumPy

        rows = reply.rows
        return cls(
            array_from_tensor(reply.vectors).copy(),
            [row.input for row in rows],
            [row.tokens for row in rows],
            [row.truncated for row in rows],
        )


def embed_input(builder: JobBuilder, image: ImageInput, pages: str = "") -> EmbedInput:
    source = image_source(builder, image, "auto", 0, pages)
    if (data := builder.uploads.get(source.url)) is not None:
        source.url = ""
    return EmbedInput(source=source, data=data or b"")


def texts_request(model: str, texts: str | Sequence[str], options: VectorOptions) -> VectorsRequest:
    return _request(model, [VectorInput(text=text) for text in _checked(texts, "texts")], options)


def images_request(
    model: str, builder: JobBuilder, images: Sequence[ImageInput], pages: str, options: VectorOptions
) -> VectorsRequest:
    listed = [images] if isinstance(images, str | bytes) or not isinstance(images, Sequence) else images
    return _request(model, [VectorInput(image=embed_input(builder, each, pages)) for each in listed], options)


def rerank_request(model: str, query: str, documents: Sequence[str], options: RerankOptions) -> RerankRequest:
    _refuse_unknown(options, RerankOptions)
    return RerankRequest(
        model=model,
        query=_checked([query], "query")[0],
        documents=_checked(documents, "documents"),
        truncate=bool(options.get("truncate")),
        priority=priority_named(options.get("priority", "live")),
    )


def _request(model: str, inputs: Sequence[VectorInput], options: VectorOptions) -> VectorsRequest:
    _refuse_unknown(options, VectorOptions)
    if options.get("purpose") not in PURPOSES:
        raise InvalidRequest("purpose must be 'query' or 'document'", "purpose")
    dimensions = options.get("dimensions")
    if dimensions is not None and not (isinstance(dimensions, int) and 0 < dimensions < 2**32):
        raise InvalidRequest("dimensions must be a whole number from 1 to the model's width", "dimensions")
    return VectorsRequest(
        model=model,
        inputs=inputs,
        purpose=PURPOSES[options.get("purpose")],
        truncate=bool(options.get("truncate")),
        dimensions=dimensions or 0,
        priority=priority_named(options.get("priority", "live")),
    )


def _refuse_unknown(options: RerankOptions, kind: type) -> None:
    if unknown := options.keys() - kind.__annotations__.keys():
        raise TypeError(f"got an unexpected keyword argument {min(unknown)!r}")


def _checked(texts: str | Sequence[str], name: str) -> list[str]:
    listed = [texts] if isinstance(texts, str) else list(texts)
    for number, text in enumerate(listed, 1):
        try:
            str.encode(text)
        except (TypeError, UnicodeEncodeError):
            raise InvalidRequest(f"item {number} of {name} is not Unicode text", name) from None
    return listed
