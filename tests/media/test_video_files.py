"""Videos as people have them give the frames that a player shows, and bad ones a clear error."""

import io
import random
import socket
import struct

import av
import numpy as np
import psutil
import pytest
from PIL import Image

from intarsia.errors import ImageError
from intarsia.settings import load_settings
from intarsia_media.decoder import ImageDecoder
from intarsia_media.video_process.frames import FrameReader, Unreadable
from testbed.videos import number_on, numbered_frame, numbered_video, video_of
from testbed.vision import file_of, picture

TAKEN = [0, 1, 11, 12, 13, 35, 35, 47, 58, 59]
FRAGMENTS = {"movflags": "frag_keyframe+empty_moov"}


async def read(data, numbers, **settings):
    async with ImageDecoder(load_settings(encoder_nice=0, **settings)).open_video(data) as (clip, frame_at):
        return clip, [await frame_at(number % clip.num_frames) for number in numbers]


def shown(reader, number):
    """Without a process, which would take most of these tests' time."""
    plane = reader.pixels(number)
    return Image.frombytes("RGB", reader.size, bytes(plane), "raw", "RGB", plane.line_size)


def opened(data):
    return FrameReader(data, "matroska" if data.startswith(b"\x1aE") else "mov", 2**24)


def index_first(data, path):
    """As a site serves it. The muxer needs a real file for that."""
    with av.open(io.BytesIO(data)) as source, av.open(path, "w", options={"movflags": "faststart"}) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                output.mux(packet)
    return path.read_bytes()


@pytest.mark.parametrize(
    "options",
    [
        {"with_sound": True},
        {"container": "mov", "codec": "libx265", "pixel_format": "yuv420p10le"},
        {"container": "matroska", "codec": "libx265"},
        {"container": "matroska", "pixel_format": "yuv420p10le", "with_sound": True},
        {"container": "webm", "codec": "libvpx-vp9"},
        {"container": "webm", "codec": "libvpx", "muxer": {"live": "1"}},  # a browser's: no duration or index
        {"container": "webm", "codec": "libsvtav1"},
        {"codec": "libsvtav1", "pixel_format": "yuv420p10le"},
        {"muxer": FRAGMENTS},
        {"tuning": {"x264-params": "open-gop=1"}},
        {"tuning": {"x264-params": "intra-refresh=1"}},  # a live stream's: no whole key frame but the first
        {"tuning": {"x264-params": "intra-refresh=1"}, "container": "matroska"},
    ],
    ids=str,
)
def test_each_codec_and_container_gives_the_frames_asked_for(options):
    data = numbered_video(**options)
    reader = opened(data)
    assert (reader.num_frames, reader.rate, reader.size) == (60, 30, (96, 64))
    frames = [shown(reader, number) for number in TAKEN]
    assert [*map(number_on, frames)] == TAKEN
    assert frames[-1].getpixel((20, 52)) == pytest.approx((200, 30, 30), abs=8)
    for number in range(9, 27):  # around two key frames, straight after a seek
        assert number_on(shown(opened(data), number)) == number


def test_colours_follow_the_files_own_matrix():
    data = numbered_video(2, prepare=lambda stream: setattr(stream.codec_context, "colorspace", 1))
    assert shown(opened(data), 0).getpixel((20, 52)) == pytest.approx((200, 30, 30), abs=4)


@pytest.mark.parametrize(("degrees", "is_mirrored"), [(-90, False), (90, False), (180, False), (0, True)])
async def test_a_phones_video_is_upright(degrees, is_mirrored):
    upright = numbered_frame(5, (64, 96))
    stored = np.ascontiguousarray(np.rot90(upright[:, ::-1] if is_mirrored else upright, -degrees // 90))
    data = video_of([stored] * 2, prepare=lambda stream: stream.set_display_rotation(degrees, is_mirrored))
    clip, [frame] = await read(data, [1])
    assert (clip.width, clip.height) == frame.size == (64, 96)
    assert np.abs(np.asarray(frame, int) - upright).mean() < 8


def test_oblong_pixels_become_square():
    data = numbered_video(2, prepare=lambda stream: setattr(stream.codec_context, "sample_aspect_ratio", 2))
    assert opened(data).size == (192, 64)


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_a_variable_rate_gives_what_shows_at_each_time(container):
    times = [*range(0, 1000, 40), 3000, *range(6000, 7000, 40)]  # a screen that stands still twice
    reader = opened(numbered_video(len(times), rate=25, milliseconds=times, container=container))
    assert reader.num_frames / reader.rate == pytest.approx(7, abs=0.1)
    taken = [number_on(shown(reader, int(seconds * reader.rate))) for seconds in (0, 2, 4, 5.5, 6.4)]
    assert taken == pytest.approx([0, 24, 25, 25, 36], abs=0.5)


@pytest.mark.parametrize("kind", ["index first", "fragments", "open-ended", "matroska", "webm", "live"])
def test_a_file_with_its_end_cut_off_is_refused(kind, tmp_path):
    noise = np.random.default_rng(0).integers(0, 40, (120, 64, 96, 3), np.uint8)
    frames = (np.maximum(numbered_frame(number), noise[number]) for number in range(120))
    options = {
        "fragments": {"muxer": FRAGMENTS},
        "matroska": {"container": "matroska"},
        "webm": {"container": "webm", "codec": "libvpx-vp9"},
        "live": {"container": "matroska", "muxer": {"live": "1"}},
    }
    data = video_of(frames, **options.get(kind, {}))
    data = index_first(data, tmp_path / "a.mp4") if kind in ("index first", "open-ended") else data
    if kind == "open-ended":  # its last box runs to the file's end, wherever that is
        data = data[: (at := data.index(b"mdat")) - 4] + bytes(4) + data[at:]
    assert opened(data).num_frames == opened(data + b"a phone's own trailer").num_frames == 120
    for share in (0.3, 0.6, 0.98):
        with pytest.raises(Unreadable, match="its end is missing"):
            opened(data[: int(len(data) * share)])
    with pytest.raises(Unreadable, match=r"its end is missing|damaged near"):  # as a download leaves it
        shown(opened(data[: len(data) // 2].ljust(len(data), b"\0")), 119)


def test_a_gif_with_its_end_cut_off_is_refused():
    first, *others = (Image.fromarray(numbered_frame(number)) for number in range(4))
    data = file_of(first, "GIF", save_all=True, append_images=others, duration=100)
    assert FrameReader(data[:-1], "gif", 2**24).num_frames == 4
    with pytest.raises(Unreadable, match="its end is missing"):
        FrameReader(data[:-9], "gif", 2**24)


async def test_an_animated_gif_keeps_its_timing():
    first, *others = (Image.fromarray(numbered_frame(number)) for number in range(4))
    data = file_of(first, "GIF", save_all=True, append_images=others, duration=[100, 100, 700, 100])
    clip, _ = await read(data, [])
    assert clip.seconds == pytest.approx(1, abs=0.05)
    _, frames = await read(data, [int(seconds * clip.frame_rate) for seconds in (0, 0.15, 0.3, 0.8, 0.95)])
    assert [*map(number_on, frames)] == [0, 1, 2, 2, 3]


@pytest.mark.parametrize("container", ["mp4", "matroska"])
def test_far_frames_are_reached_by_seeking(container):
    reader, decoded = opened(numbered_video(1200, size=(48, 16), container=container)), []
    decode = reader._decode
    reader._decode = lambda: (decoded.append(frame.pts) or frame for frame in decode())
    assert [number_on(shown(reader, number)) for number in (400, 800, 1199)] == [400, 800, 1199]
    assert 3 <= len(decoded) <= 3 * 14


def test_a_lost_frame_is_an_error_and_never_stood_in_for():
    data, chance = numbered_video(120), random.Random(0)
    with av.open(io.BytesIO(data)) as file:
        packets = [(packet.pos, packet.size) for packet in file.demux() if packet.size]
    for at, size in chance.sample(packets[12:72], 20):
        reader = opened(data[:at] + bytes(size) + data[at + size :])
        with pytest.raises(Unreadable, match="damaged near"):
            for number in range(120):
                assert number_on(shown(reader, number)) == number


def with_reference(data, location):
    """A QuickTime file whose one track says that its samples are in another file."""
    at = data.index(b"url ", data.index(b"dref")) - 4
    target = location.encode()
    alias = bytes(10 + 28 + 12 + 64 + 16) + struct.pack(">hh", 1, 1) + bytes(16)
    alias += struct.pack(">hH", 2, len(target)) + target + bytes(len(target) % 2) + struct.pack(">hH", -1, 0)
    entry = struct.pack(">I4sI", 12 + len(alias), b"alis", 0) + alias
    file = bytearray(data[:at] + entry + data[at + 12 :])
    for name in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        size_at = data.rindex(name, 0, at) - 4
        struct.pack_into(">I", file, size_at, struct.unpack_from(">I", data, size_at)[0] + len(entry) - 12)
    return bytes(file)


async def test_nothing_that_a_file_names_is_opened(tmp_path):
    (real := tmp_path / "real.mov").write_bytes(video := numbered_video(container="mov"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        for place in (str(real), f"http://127.0.0.1:{server.getsockname()[1]}/real.mov"):
            playlists = [
                f"#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:2,\n{place}\n#EXT-X-ENDLIST\n",
                f"ffconcat version 1.0\nfile '{place}'\n",
                f'<MPD profiles="urn:mpeg:dash:profile:isoff-main:2011"><BaseURL>{place}</BaseURL></MPD>',
            ]
            files = [*(text.encode() for text in playlists), with_reference(video, place)]
            for data in (*files, video[:20] + files[0], b"\x1aE\xdf\xa3" + files[1]):
                with pytest.raises(ImageError, match=r"playlist is never followed|damaged"):
                    await read(data, [0], video_timeout=20)
        with pytest.raises(BlockingIOError):
            server.accept()


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (lambda: numbered_video()[:2000], {}, "cut short before its index"),
        (lambda: file_of(picture(0)), {}, "is an image or a PDF, not a video"),
        (lambda: numbered_video(2, container="matroska", codec="ffv1"), {}, "codec, ffv1, is not one of"),
        (numbered_video, {"max_image_pixels": 6000}, "96x64 pixels, and the limit is 6,000"),
        (numbered_video, {"max_video_mb": 0.001}, "--max-video-mb"),
        (numbered_video, {"video_timeout": 1e-4}, "--video-timeout"),
    ],
)
async def test_a_refusal_names_its_cause_and_leaves_no_process(make, settings, message):
    with pytest.raises(ImageError, match=message):
        await read(make(), [0, 30], **settings)
    assert not [
        child for child in psutil.Process().children() if "video_process" in " ".join(child.cmdline())
    ]
