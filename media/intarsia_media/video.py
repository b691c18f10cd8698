"""Videos. Each is decoded by FFmpeg in a process of its own, which gets the file's bytes and no name."""

from PIL import Image

from intarsia.clips import Clip
from intarsia.errors import ImageError
from intarsia.jobs.videos import container_of
from intarsia.settings import Settings
from intarsia_media.file_process import FileProcess
from intarsia_media.pdf import is_pdf
from intarsia_media.raster import image_format

MAX_FRAME_PIXELS = 8192 * 4352  # 8K, and the most that the codecs' levels allow
_MEMORY_MB = 4096


class VideoProcess(FileProcess):
    def __init__(self, settings: Settings) -> None:
        super().__init__("intarsia_media.video_process")
        self._settings = settings

    def open(self, data: bytes) -> Clip:
        settings = self._settings
        reply = self._ask(
            data,
            length=len(data),
            container=_container(data),
            max_pixels=min(MAX_FRAME_PIXELS, settings.max_image_pixels),
            memory=_MEMORY_MB * 2**20,
            seconds=settings.video_timeout,
            nice=settings.encoder_nice,
        )
        width, height = reply["size"]
        self._size, self._turns = (width, height), reply["turns"]
        upright = (height, width) if "TRANSPOSE" in self._turns else (width, height)
        return Clip(*upright, reply["num_frames"], reply["rate"])

    def frame(self, number: int) -> Image.Image:
        """Upright. No number may be below the one before it."""
        image = self._read_image(self._size, self._ask(frame=number)["stride"])
        for turn in self._turns:
            image = image.transpose(Image.Transpose[turn])
        return image

    def _cause_of_death(self, is_late: bool) -> str:
        if is_late:
            return (
                f"the video took longer than {self._settings.video_timeout:g} s to decode (--video-timeout)"
            )
        return f"the video is damaged, or needs more than {_MEMORY_MB} MiB to decode"


def _container(data: bytes) -> str:
    if container := container_of(data):
        return container
    if image_format(data) or is_pdf(data):
        raise ImageError("the file is an image or a PDF, not a video; send it as `image_url`")
    raise ImageError(
        "the file is not a video in a supported container; those are MP4, MOV, MKV, WebM and GIF, "
        "and a playlist is never followed"
    )
