"""Options for all of a request's images and videos, in our own fields and in those that vLLM takes."""

from collections.abc import Iterable
from typing import Any

from pydantic import Field

from intarsia.jobs.openai_messages import Count, DetailName, FrameChoice, PixelLimits
from intarsia.jobs.request_validation import Schema

# Qwen's processors count `longest_edge` in pixels, and SmolVLM's along a side. No side is longer than this.
_LONGEST_SIDE = 8192


class _Size(PixelLimits):
    longest_edge: Count | None = None
    shortest_edge: Count | None = None


class _Processing(PixelLimits, FrameChoice):
    """Arguments of Transformers' processors."""

    size: _Size = Field(default_factory=_Size)
    max_frames: Count | None = None
    do_image_splitting: bool = True

    def unused_fields(self) -> Iterable[str]:
        yield from super().unused_fields()
        if self.max_frames and not (self.fps or self.num_frames):  # only the model knows its usual rate
            yield "max_frames"

    def options(self) -> dict[str, Any]:
        size = self.size
        most = (edge := size.longest_edge or 0) ** (2 if edge <= _LONGEST_SIDE else 1)
        counts = filter(None, [self.num_frames, self.max_frames if self.fps or self.num_frames else None])
        return _given(
            max_pixels=self.max_pixels or size.max_pixels or most,
            min_pixels=self.min_pixels or size.min_pixels or size.shortest_edge,
            fps=self.fps,
            num_frames=min(counts, default=0),
            detail="" if self.do_image_splitting else "low",
        )


class ProcessorOptions(_Processing):
    images_kwargs: _Processing = Field(default_factory=_Processing)
    videos_kwargs: _Processing = Field(default_factory=_Processing)

    def for_kind(self, own: _Processing) -> dict[str, Any]:
        return self.options() | own.options()


class ReaderOptions(Schema):
    video: FrameChoice = Field(default_factory=FrameChoice)


class MediaOptions(PixelLimits, FrameChoice):
    """Each applies to every image or video that does not set its own."""

    detail: DetailName = "auto"
    mm_processor_kwargs: ProcessorOptions = Field(default_factory=ProcessorOptions)
    media_io_kwargs: ReaderOptions = Field(default_factory=ReaderOptions)

    def media_arguments(self) -> dict[str, Any]:
        """For `job_messages`."""
        processor, reader = self.mm_processor_kwargs, self.media_io_kwargs.video
        read = _given(fps=reader.fps, num_frames=reader.num_frames)
        own = _given(**{name: getattr(self, name) for name in self.model_fields_set & _OWN})
        for_images = processor.for_kind(processor.images_kwargs) | own
        for_videos = read | processor.for_kind(processor.videos_kwargs) | own
        return for_images | {"for_videos": for_videos}


_OWN = {"detail", "max_pixels", "min_pixels", "fps", "num_frames"}


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value}
