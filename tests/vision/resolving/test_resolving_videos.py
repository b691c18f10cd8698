"""Videos in a real vision service: what is encoded, when, and what is refused."""

import threading

import numpy as np
import pytest
from redis import Redis

from intarsia.errors import ImageError, PromptTooLong
from intarsia.v1.common_pb2 import DETAIL_LOW, ImageSource
from intarsia_media.video import VideoProcess
from testbed.videos import numbered_frame, numbered_video, video_of, video_url
from testbed.vision import eventually, one_tile

CLIP = numbered_video(60)


def video(data=CLIP, **options):
    return ImageSource(url=video_url(data), is_video=True, **options)


def keys_of(layout):
    return [piece.key for image in layout.images for piece in image.pieces]


@pytest.fixture
def decoded(monkeypatch):
    """The number of each frame that is decoded. While `gate` is clear, none after the third is."""

    class Numbers(list):
        gate = threading.Event()

    numbers, frame = Numbers(), VideoProcess.frame
    numbers.gate.set()

    def watched(process, number):
        assert len(numbers) < 3 or numbers.gate.wait(60)
        numbers.append(number)
        return frame(process, number)

    monkeypatch.setattr(VideoProcess, "frame", watched)
    yield numbers
    numbers.gate.set()


@pytest.mark.parametrize(("family", "pieces"), [("idefics3", 8), ("qwen2_5_vl", 4)])
async def test_a_second_call_decodes_and_encodes_nothing(start_service, decoded, family, pieces):
    first, second = [await start_service(family=family, encoder="torch") for _ in range(2)]
    layout, ready = await first.resolve(video(num_frames=8))
    assert [piece.cached for piece in ready] == [False] * pieces
    again, ready = await second.resolve(video(num_frames=8))
    assert again == layout and all(piece.cached for piece in ready)
    assert (len(first.passes), len(second.passes), len(decoded)) == (pieces, 0, 8)
    assert first.backlog_bytes == 0


async def test_identical_frames_are_encoded_once_even_across_files(vision):
    still = {"codec": "libx264rgb", "pixel_format": "rgb24", "key_every": 1}
    first = video_of([numbered_frame(number // 10) for number in range(30)], **still)
    second = video_of([numbered_frame(number // 10) for number in range(40)], container="matroska", **still)
    layout, ready = await vision.resolve(video(first, num_frames=9), video(second, num_frames=8))
    assert (len(ready), len(set(keys_of(layout))), vision.tiles_encoded) == (17, 4, 4)
    assert not any(piece.cached for piece in ready) and vision.backlog_bytes == 0


async def test_frames_reach_the_tower_while_later_ones_wait_and_other_calls_go_on(vision, decoded):
    decoded.gate.clear()
    call = vision.start(video(num_frames=8))
    await eventually(lambda: vision.tiles_encoded == 3)
    await vision.resolve(one_tile(0))
    decoded.gate.set()
    assert len((await vision.finish(call))[1]) == 8


async def test_a_cancelled_call_gives_back_its_memory(vision, decoded):
    decoded.gate.clear(), vision.gate.clear()
    call = vision.start(video(num_frames=8))
    await eventually(lambda: vision.tiles_queued == 2)
    call.cancel(), decoded.gate.set(), vision.gate.set()
    await eventually(lambda: vision.backlog_bytes == 0)


async def test_a_small_backlog_and_an_evicted_frame_give_the_same_embeddings(
    start_service, redis_url, decoded
):
    cramped = await start_service(encoder_backlog_mb=0.1)  # room for two frames
    cramped.gate.clear()
    call = cramped.start(video(num_frames=6), include_tensors=True)
    await eventually(lambda: len(decoded) == 6)
    cramped.gate.set()
    layout, ready = await cramped.finish(call)
    assert cramped.tiles_encoded == 6 and len(decoded) > 6
    with Redis.from_url(redis_url) as redis:
        assert redis.delete(*keys_of(layout)[3::2]) == 2
    decoded.clear()
    _, again = await cramped.resolve(video(num_frames=6), include_tensors=True)
    assert decoded == [35, 55]
    assert [piece.tensor for piece in again] == [piece.tensor for piece in ready]
    assert len({np.frombuffer(piece.tensor.data).tobytes() for piece in ready}) == 6


async def test_a_video_past_a_limit_is_refused_before_a_frame_is_decoded(start_service, decoded):
    vision = await start_service(max_video_frames=20, max_tiles=12, max_images=1)
    with pytest.raises(ImageError, match=r"video 1: 30 frames of its 2\.0 s .* 20 \(--max-video-frames"):
        await vision.resolve(video(fps=15))
    with pytest.raises(ImageError, match=r"make 13 tiles.*--max-tiles"):
        await vision.resolve(video(fps=15, num_frames=13))
    with pytest.raises(PromptTooLong, match="num_frames"):
        await vision.resolve(video(num_frames=12), max_prompt_tokens=100)
    assert not decoded
    assert len((await vision.resolve(video(num_frames=12)))[1]) == 12  # as one image


async def test_the_wrong_kind_of_file_is_refused_and_an_option_that_cannot_apply_is_named(vision):
    with pytest.raises(ImageError, match="is a video, not an image; send it as `video_url`"):
        await vision.resolve(ImageSource(url=video_url(CLIP)))
    with pytest.raises(ImageError, match="not a video; send it as `image_url`"):
        await vision.resolve(ImageSource(url=one_tile(0).url, is_video=True))
    layout, _ = await vision.resolve(video(pages="2", dpi=72, detail=DETAIL_LOW, fps=1))
    assert layout.ignored_fields == ["dpi", "pages"]
    layout, _ = await vision.resolve(ImageSource(url=one_tile(0).url, fps=1, num_frames=2))
    assert layout.ignored_fields == ["fps", "num_frames"]
