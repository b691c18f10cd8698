"""`intarsia batch` on videos."""

import pytest

from intarsia.errors import ConfigError
from intarsia_cli.summaries import run_batch
from testbed.videos import numbered_video
from tests.pipelines.catalogues.batch_inputs import draw, options_for, records


def test_videos_among_images_get_the_answers_that_single_requests_get(tiny_stack, tmp_path):
    folder, out = draw(tmp_path / "in", "a.png"), tmp_path / "out.jsonl"
    (folder / "b.MOV").write_bytes(numbered_video(container="mov"))
    (folder / "c.gif").write_bytes(numbered_video(6, codec="gif", container="gif", pixel_format="rgb8"))
    (folder / "cut.mp4").write_bytes(numbered_video()[:2000])

    def batch(**options):
        options = options_for(folder, out=out, prompts=("What?",), max_tokens=8, **options)
        return run_batch(options, tiny_stack.settings)

    assert batch(num_frames=3) == 3
    *good, cut = records(out)
    assert cut["error"].startswith("the video is damaged")
    with tiny_stack.client() as client:
        for row, num_pieces in zip(good, (1, 3, 3), strict=True):
            result = client.wait(client.submit("What?", [folder / row["image"]], num_frames=3, max_tokens=8))
            assert row["answer"] == result.text.strip()
            assert result.timeline.cached_pieces == result.timeline.pieces == num_pieces
    with pytest.raises(ConfigError, match="--fps was not given; --num-frames was 3"):
        batch(fps=1)
