"""A decoded frame as sRGB."""

from av.video.frame import VideoFrame
from av.video.reformatter import VideoReformatter

_UNSTATED, _RESERVED, _YCGCO, _BT2020 = 2, 3, 8, 9
_FULL_RANGE = 2
_DOLBY_TAGS = ("dvh1", "dvhe", "dva1", "dvav", "dav1")
# The matrices of H.273 that are converted; the others need more than a matrix.
MATRICES = range(_BT2020 + 1)
# Tags that mean sRGB, or nearly. They spare the process NumPy and Pillow.
_PLAIN_PRIMARIES, _PLAIN_CURVES = (0, 1, 2, 5, 6), (0, 1, 2, 6, 13)


def as_srgb(
    frame: VideoFrame, size: tuple[int, int], profile: bytes, reformatter: VideoReformatter
) -> VideoFrame:
    """`profile` is the video's ICC profile, if it has one."""
    has_alpha = any(component.is_alpha for component in frame.format.components)
    is_ycgco, tags = frame.colorspace == _YCGCO, (frame.color_primaries, frame.color_trc)
    if frame.colorspace == _RESERVED:
        frame.colorspace = _UNSTATED
    if is_ycgco:
        shown = _from_ycgco(frame, size)
    else:
        layout = "rgba" if has_alpha else "rgb24"
        shown = reformatter.reformat(frame, *size, layout, src_color_range=frame.color_range, threads=1)
    if tags[0] in _PLAIN_PRIMARIES and tags[1] in _PLAIN_CURVES and not (has_alpha or profile):
        return shown
    import numpy as np
    from PIL import Image

    from intarsia_media.colour import to_srgb
    from intarsia_media.light import Encoding

    image, encoding = Image.fromarray(shown.to_ndarray()).copy(), Encoding.of(*tags)
    image.info["icc_profile"] = profile
    image = to_srgb(image, None if profile and not encoding.is_hdr else encoding)
    return VideoFrame.from_ndarray(np.asarray(image), "rgb24")


def is_only_dolby_vision(frame: VideoFrame, codec_tag: str) -> bool:
    """Without Dolby's own processing such a picture is green and purple. Other profiles state their curve."""
    is_dolby = codec_tag in _DOLBY_TAGS or frame.side_data.get("DOVI_RPU_BUFFER") is not None
    return is_dolby and frame.color_trc == _UNSTATED


def _from_ycgco(frame: VideoFrame, size: tuple[int, int]) -> VideoFrame:
    """FFmpeg's scaler refuses this matrix, so it only resizes the planes."""
    import numpy as np

    frame.colorspace, span = _UNSTATED, frame.color_range
    planes = frame.reformat(*size, "yuv444p", src_color_range=span, dst_color_range=span, threads=1)
    frame.colorspace = _YCGCO  # the same frame may be asked for again
    luma, green, orange = planes.to_ndarray().astype(np.float32)
    green, orange = green - 128, orange - 128
    rgb = np.stack([luma - green + orange, luma + green, luma - green - orange], axis=-1)
    if span != _FULL_RANGE:
        rgb = (rgb - 16) * (255 / 219)
    return VideoFrame.from_ndarray(np.rint(rgb).clip(0, 255).astype(np.uint8), "rgb24")
