"""Finds the frame that shows at a given time, and decodes little else. Headers' lengths are never trusted."""

import io
import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from fractions import Fraction
from typing import Any

import av
from av.container import InputContainer
from av.video.frame import VideoFrame
from av.video.plane import VideoPlane
from av.video.reformatter import VideoReformatter

from intarsia_media.video_process.colours import MATRICES, as_srgb, is_only_dolby_vision
from intarsia_media.video_process.wholeness import is_cut_short

# FFmpeg's decoders, by what people call them. No other ever sees a file.
_CODECS = {
    "h264": "H.264",
    "hevc": "HEVC",
    "vp8": "VP8",
    "vp9": "VP9",
    "libdav1d": "AV1",
    "mpeg4": "MPEG-4",
    "prores": "ProRes",
    "mjpeg": "Motion JPEG",
    "gif": "GIF",
}
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_THREADS = min(4, os.cpu_count() or 1)
_USUAL_RATE, _HIGHEST_RATE = Fraction(30), 240  # a higher rate is only the clock of a variable one
_MAX_SECONDS = 7 * 86400
_MAX_PIXEL_ASPECT = 4


class Unreadable(Exception):
    pass


class FrameReader:
    """Times are in the stream's own ticks."""

    def __init__(self, data: bytes, container: str, max_pixels: int) -> None:
        self._data, self._container_name, self._max_pixels = data, container, max_pixels
        self._container, self._scout = self._open(), self._open()
        self._stream = stream = _main_stream(self._container)
        codec = stream.codec_context
        if codec is None or codec.name not in _CODECS:
            name = f", {codec.name}," if codec else ""
            raise Unreadable(f"the video's codec{name} is not one of {', '.join(_CODECS.values())}")
        self._check_size(codec.width, codec.height)
        index = stream.index_entries
        if is_cut_short(data, container) or (len(index) and index[-1].pos + index[-1].size > len(data)):
            raise Unreadable(
                "the video is cut short: its end is missing. Get the whole file, "
                "or keep the part that is there with `ffmpeg -i CUT -c copy NEW`"
            )
        self._codec = codec = _with_alpha(stream) or codec
        codec.options = {"max_pixels": str(2 * max_pixels)}  # it counts padding, and stops a later change
        codec.thread_type, codec.thread_count = "AUTO", _THREADS
        rates = (stream.average_rate, stream.guessed_rate)
        self.rate = max((rate for rate in rates if rate and rate <= _HIGHEST_RATE), default=_USUAL_RATE)
        self._period = 1 / (self.rate * stream.time_base)

        self._frames = self._decode()
        if (first := next(self._frames, None)) is None:
            raise Unreadable("the video is damaged or cut short: it has no frame that can be decoded")
        if is_only_dolby_vision(first, stream.codec_context.codec_tag):
            raise Unreadable(
                "the video is Dolby Vision with no standard colours (profile 5); export it as HDR10 or SDR"
            )
        self._is_damaged = False  # a recording may well begin with frames that lack their key frame
        self._shown, self._next = first, next(self._frames, None)
        self._start = _time_of(first)
        self._end = self._find_end()
        if (self._end - self._start) * stream.time_base > _MAX_SECONDS:
            raise Unreadable("the video's times are damaged: they make it longer than a week")
        self.num_frames = max(1, round((self._end - self._start) / self._period))
        aspect = stream.sample_aspect_ratio or 1
        aspect = aspect if 1 / _MAX_PIXEL_ASPECT <= aspect <= _MAX_PIXEL_ASPECT else 1
        self.size = max(1, round(first.width * aspect)), first.height
        self._check_size(*self.size)
        self.turns = _turns(first)
        self._profile = bytes(first.side_data.get("ICC_PROFILE") or b"")
        self._reformatter = VideoReformatter()

    def pixels(self, number: int) -> VideoPlane:
        """RGB of the first frame's size, since a recorded call changes size. Numbers may only rise."""
        # The middle of the frame's time, since containers round.
        time = int(self._start + (number + Fraction(1, 2)) * self._period)
        if self._next and _time_of(self._next) <= time:
            self._skip_towards(time)
        while self._next and _time_of(self._next) <= time:
            self._shown, self._next = self._next, next(self._frames, None)
        if self._is_damaged or self._shown.is_corrupt:
            raise Unreadable(f"the video is damaged near {float(number / self.rate):.1f} s")
        if (matrix := self._shown.colorspace) not in MATRICES:
            raise Unreadable(f"the video's colour matrix, number {matrix} in H.273, is not supported")
        return as_srgb(self._shown, self.size, self._profile, self._reformatter).planes[0]

    def _open(self) -> InputContainer:
        # The reader is named, so it is none for playlists; and a reference has no protocol to go by.
        options = {
            "protocol_whitelist": "none",
            "codec_whitelist": ",".join(_CODECS),
            "max_pixels": str(2 * self._max_pixels),
        }
        file = io.BytesIO(self._data)
        try:
            return av.open(file, "r", self._container_name, options, metadata_errors="ignore")
        except av.FFmpegError:
            raise Unreadable(
                "the video is damaged, or was cut short before its index, which cameras write last"
            ) from None

    def _check_size(self, width: int, height: int) -> None:
        if width * height > self._max_pixels:
            raise Unreadable(
                f"the video's frames have {width}x{height} pixels, and the limit is {self._max_pixels:,}"
            )

    def _packets(self, container: InputContainer) -> Iterator[Any]:
        """Up to the first that the file's end cuts."""
        with suppress(av.InvalidDataError, av.EOFError):
            for packet in container.demux(container.streams[self._stream.index]):
                if packet.size and packet.pts is not None and not packet.is_corrupt:
                    yield packet

    def _decode(self) -> Iterator[VideoFrame]:
        for packet in self._packets(self._container):
            try:
                yield from self._codec.decode(packet)
            except av.InvalidDataError:
                self._is_damaged = True
        with suppress(av.InvalidDataError, av.EOFError):
            yield from self._codec.decode(None)

    def _find_end(self) -> int:
        """From the packets after the last key frame; from all, if the index leads to none."""

        def end_of(packets: Iterator[Any]) -> int | None:
            shown = (packet for packet in packets if not packet.is_discard)  # by an edit list
            last = max(shown, key=lambda packet: packet.pts, default=None)
            return last and last.pts + (last.duration or round(self._period))

        end = None
        with suppress(av.FFmpegError):
            self._seek(self._scout, self._start + int(_MAX_SECONDS / self._stream.time_base))
            end = end_of(self._packets(self._scout))
        return end or end_of(self._packets(self._open())) or self._start

    def _skip_towards(self, time: int) -> None:
        """Seeks if a key frame lies between here and `time`. The scout looks, so nothing decoded is lost."""
        assert self._next
        aim = time
        while aim > _time_of(self._next):
            try:
                self._seek(self._scout, aim)
            except av.FFmpegError:
                return
            key = next(self._packets(self._scout), None)
            if key is None or not key.is_keyframe or key.pts <= _time_of(self._next):
                return
            if key.pts <= time:
                # With intra refresh, a picture is whole only some frames after its "key frame".
                if not self._restart(aim, time):
                    earlier = max(self._start, (key.pts if key.dts is None else key.dts) - 1)
                    self._is_damaged = not self._restart(earlier, time) or self._is_damaged
                return
            aim -= max(time - aim, round(self._period), 1)  # an index may go by when a frame is decoded

    def _restart(self, aim: int, time: int) -> bool:
        """Decodes from the key frame before `aim`. False if the first picture comes after `time`."""
        self._seek(self._container, aim)
        self._codec.flush_buffers()
        self._is_damaged, self._frames = False, self._decode()
        self._next = next(self._frames, None)
        return self._next is not None and _time_of(self._next) <= time

    def _seek(self, container: InputContainer, time: int) -> None:
        container.seek(time, stream=container.streams[self._stream.index])


def _main_stream(container: InputContainer) -> Any:
    """Cover art is a stream too."""
    streams = [
        each for each in container.streams.video if not each.disposition & each.disposition.attached_pic
    ]
    if not streams:
        raise Unreadable("the file holds no video, only sound or other data")
    return next((each for each in streams if each.disposition & each.disposition.default), streams[0])


def _with_alpha(stream: Any) -> Any:
    """The decoder for a transparent WebM, since FFmpeg's own show what is hidden. None for other files."""
    stated, tags = stream.codec_context, {name.lower(): value for name, value in stream.metadata.items()}
    if tags.get("alpha_mode") != "1" or stated.name not in _ALPHA_DECODERS:
        return None
    codec: Any = av.CodecContext.create(_ALPHA_DECODERS[stated.name], "r")
    for tag in ("color_primaries", "color_trc", "colorspace", "color_range"):
        setattr(codec, tag, getattr(stated, tag))
    return codec


def _time_of(frame: VideoFrame) -> int:
    return frame.pts or 0


def _turns(frame: VideoFrame) -> list[str]:
    """The names of Pillow's transpositions that make it upright."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
        return []
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))  # x, y becomes ax + cy, bx + dy
    is_sideways = abs(b) > abs(a)
    across, down = (c, b) if is_sideways else (a, d)
    turns = {"TRANSPOSE": is_sideways, "FLIP_LEFT_RIGHT": across < 0, "FLIP_TOP_BOTTOM": down < 0}
    return [name for name, is_needed in turns.items() if is_needed]
