"""Which frames of a video the tower sees, and how large: the request's options and the server's limits."""

from importlib.metadata import version

from intarsia.clips import Clip
from intarsia.errors import ImageError
from intarsia.settings import Settings
from intarsia.v1.common_pb2 import ImageSource
from intarsia_runtime.checkpoints.hub import unfetched_from
from intarsia_runtime.models.base import Moment, TowerFamily


class VideoPlanner:
    def __init__(self, family: TowerFamily, settings: Settings, pixels_per_token: int) -> None:
        """`pixels_per_token` is 0 for a tower that takes one size."""
        self._family, self._pixels_per_token = family, pixels_per_token
        self._max_frames, self._max_tokens = settings.max_video_frames, settings.max_image_tokens
        # All that changes the frames besides the model, the video and its ImageSource.
        self.fingerprint = f"{version('av')}|{self._max_frames}|{family.video_fps}|{family.usual_most_frames}"
        # Version 0.1 did not download this file, and such a copy must go on serving images offline.
        config = family.checkpoint.folder / family.video_config
        self._incomplete_model = unfetched_from(config) if family.video_config else None

    def plan(self, clip: Clip, source: ImageSource) -> list[Moment]:
        if model := self._incomplete_model:
            raise ImageError(
                f"the cached copy of {model} lacks {self._family.video_config}, which sizes its frames; "
                f"run `intarsia models pull {model}`, and start the server again"
            )
        frames = self._choose(clip, source)

        def within(max_pixels: int) -> list[Moment]:
            min_pixels = source.min_pixels if self._pixels_per_token else 0
            return self._family.plan_video(clip, frames, source.detail, max_pixels, min_pixels)

        moments = within(source.max_pixels)
        if self._max_tokens and sum(piece.rows for piece in moments[0].plan.pieces) > self._max_tokens:
            return within(self._max_tokens * self._pixels_per_token)
        return moments

    def _choose(self, clip: Clip, source: ImageSource) -> list[int]:
        family, fps = self._family, source.fps or self._family.video_fps
        most = source.num_frames or family.usual_most_frames
        count = most if source.num_frames and not source.fps else family.count_frames(clip, fps)
        if source.num_frames:
            count = min(count, most)
        elif not source.fps:  # a rate that the request names is kept, or refused
            count = min(count, most, self._max_frames)
        if (count := min(count, clip.num_frames)) > self._max_frames:
            raise ImageError(
                f"{count:,} frames of its {clip.seconds:,.1f} s are asked for, and the limit is "
                f"{self._max_frames} (--max-video-frames); lower `fps` or `num_frames`"
            )
        return family.choose_frames(clip, count, fps, max(most, count))
