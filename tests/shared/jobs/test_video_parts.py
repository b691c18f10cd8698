"""Every way to send a video gives a job that says so, and no other way does."""

import pytest

from intarsia.client.arguments import build_submission as client_submission
from intarsia.errors import ImageError, InvalidRequest
from intarsia.jobs.builder import JobBuilder
from intarsia.jobs.request_validation import ignored_fields, validate
from intarsia.jobs.videos import is_video
from intarsia.settings import load_settings
from intarsia.wire.openai.chat_request import ChatRequest
from intarsia.wire.openai.submissions import build_submission
from testbed.videos import numbered_video, video_url
from testbed.vision import file_of, picture

URL, CLIP, GIF = "https://example.com/clip", numbered_video(2), file_of(picture(0), "GIF")


def sources_of(submission):
    sources = (part.image for part in submission.job.chat.messages[0].parts if part.HasField("image"))
    return [(source.is_video, source.fps, source.num_frames) for source in sources]


def parsed(*parts, settings=None, **fields):
    request = validate(ChatRequest, {"messages": [{"role": "user", "content": list(parts)}], **fields})
    return build_submission(request, load_settings(**settings or {}), "m"), ignored_fields(request)


def part(inside=None, url=URL, **beside):
    return {"type": "video_url", "video_url": {"url": url, **inside} if inside else url, **beside}


def test_frames_are_chosen_inside_the_url_beside_it_or_for_the_request():
    image = {"type": "image_url", "image_url": URL}
    file = {"type": "file", "file": {"file_data": video_url(CLIP)}}
    parts = [part({"fps": 0.5}, fps=9, num_frames=4), part(fps=3), part(), image, file]
    submission, ignored = parsed(*parts, media_io_kwargs={"video": {"num_frames": 6, "fps": -1, "x": 1}})
    assert sources_of(submission) == [(True, 0.5, 4), (True, 3, 0), (True, 0, 6), (False, 0, 0), (True, 0, 6)]
    assert ignored == ["media_io_kwargs.video.x"]
    submission, ignored = parsed(image, media_io_kwargs={"video": {"fps": 1}})
    assert (sources_of(submission), ignored) == ([(False, 0, 0)], ["media_io_kwargs.video"])


@pytest.mark.parametrize("options", [{"fps": 0}, {"fps": "fast"}, {"fps": 1e9}, {"num_frames": 1.5}])
def test_a_bad_number_names_its_field(options):
    with pytest.raises(InvalidRequest, match=f"video_url.{next(iter(options))}"):
        parsed(part(options))


def test_a_video_has_a_size_limit_of_its_own_and_names_no_local_file():
    parsed(part(url=video_url(CLIP)), settings={"max_image_mb": 1e-4})
    with pytest.raises(ImageError, match=r"video 1: .*--max-video-mb"):
        parsed(part(url=video_url(CLIP)), settings={"max_video_mb": 1e-4})
    with pytest.raises(ImageError, match="must start with http"):
        parsed(part(url="file:///clip.mp4"))


def test_a_file_is_known_by_its_bytes_and_a_link_by_its_suffix(tmp_path):
    (path := tmp_path / "photo.jpg").write_bytes(CLIP)
    videos = [path, CLIP, video_url(CLIP), numbered_video(2, container="matroska"), f"{URL}.MOV?key=a.jpg"]
    assert all(map(is_video, videos))
    assert [(is_video(file), is_video(file, True)) for file in (GIF, URL, f"{URL}.gif")] == [
        (False, True)
    ] * 3
    images = [file_of(picture(0), kind) for kind in ("AVIF", "JPEG", "PNG")]
    assert not any(is_video(file, True) for file in (*images, f"{URL}.png", tmp_path / "none.mp4", "data:"))


def test_the_client_tells_videos_from_images():
    files = [CLIP, GIF, file_of(picture(0))]
    direct = client_submission(JobBuilder(load_settings(), "m"), "Why?", files, {"fps": 2.5, "num_frames": 3})
    assert sources_of(direct) == [(True, 2.5, 3), (True, 2.5, 3), (False, 2.5, 3)]
