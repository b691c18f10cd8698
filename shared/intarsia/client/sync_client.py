"""The Python client, for programs with no event loop."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, Unpack

from intarsia.background import BackgroundLoop
from intarsia.client.arguments import SubmitOptions
from intarsia.client.async_client import AsyncClient, Embedding
from intarsia.client.images import ImageInput
from intarsia.client.vectors import RerankOptions, VectorOptions, Vectors
from intarsia.jobs.results import Delta, Result
from intarsia.settings import Settings


class Client:
    """AsyncClient's methods, blocking. Several threads may share one."""

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        *,
        api_key: str | None = None,
        model: str | None = None,
        vision_target: str | None = None,
        _settings: Settings | None = None,
    ) -> None:
        self._client = AsyncClient(
            url, api_key=api_key, model=model, vision_target=vision_target, _settings=_settings
        )
        self._loop = BackgroundLoop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def submit(
        self,
        prompt: str | Sequence[Mapping[str, Any]] | None = None,
        images: Sequence[ImageInput] = (),
        **options: Unpack[SubmitOptions],
    ) -> str:
        return self._loop.call(self._client.submit(prompt, images, **options))

    def stream(self, job_id: str, after: int = 0) -> Iterator[Delta]:
        # A stream left half-read is closed by the loop's own hook for asynchronous generators.
        deltas = self._client.stream(job_id, after)

        async def next_delta() -> Delta | None:
            return await anext(deltas, None)

        while (delta := self._loop.call(next_delta())) is not None:
            yield delta

    def wait(self, job_id: str, timeout: float | None = None) -> Result:
        return self._loop.call(self._client.wait(job_id, timeout))

    def cancel(self, job_id: str) -> bool:
        return self._loop.call(self._client.cancel(job_id))

    def embed(
        self,
        images: Sequence[ImageInput],
        *,
        detail: str = "auto",
        max_pixels: int = 0,
        min_pixels: int = 0,
        fps: float = 0,
        num_frames: int = 0,
        tensors: bool = False,
    ) -> list[list[Embedding]]:
        return self._loop.call(
            self._client.embed(
                images,
                detail=detail,
                max_pixels=max_pixels,
                min_pixels=min_pixels,
                fps=fps,
                num_frames=num_frames,
                tensors=tensors,
            )
        )

    def embed_texts(self, texts: str | Sequence[str], **options: Unpack[VectorOptions]) -> Vectors:
        return self._loop.call(self._client.embed_texts(texts, **options))

    def embed_images(
        self, images: Sequence[ImageInput], *, pages: str = "", **options: Unpack[VectorOptions]
    ) -> Vectors:
        return self._loop.call(self._client.embed_images(images, pages=pages, **options))

    def rerank(self, query: str, documents: Sequence[str], **options: Unpack[RerankOptions]) -> list[float]:
        return self._loop.call(self._client.rerank(query, documents, **options))

    def close(self) -> None:
        if not self._loop.is_closed:
            self._loop.call(self._client.close())
            self._loop.close()
