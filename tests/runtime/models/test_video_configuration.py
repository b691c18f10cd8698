"""A checkpoint's own settings for video are used, or the video is refused."""

import json
import shutil

import pytest
from huggingface_hub import constants

from intarsia.clips import Clip
from intarsia.errors import ImageError
from intarsia.settings import load_settings
from intarsia.v1.common_pb2 import DETAIL_HIGH, ImageSource
from intarsia_vision.resolving.video_planning import VideoPlanner
from testbed.tiny_models import tiny_checkpoint
from tests.runtime.models.helpers import open_model

NAME, COMMIT = "video_preprocessor_config.json", "a" * 40


def plan(family, seconds=10):
    planner = VideoPlanner(family, load_settings(), family.pixels_per_token)
    return planner.plan(Clip(640, 480, 30 * seconds, 30), ImageSource(is_video=True, detail=DETAIL_HIGH))


def cache_as_released(cache, published):
    """Version 0.1 left the hub's list of files beside a snapshot, and no video configuration in it."""
    repository = cache / "models--some--qwen"
    snapshot = repository / "snapshots" / COMMIT
    shutil.copytree(tiny_checkpoint("qwen3_vl"), snapshot, ignore=shutil.ignore_patterns(NAME))
    (repository / "refs").mkdir(), (repository / "trees").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    files = {name: {"size": 1, "blob_id": COMMIT} for name in ("config.json", *published)}
    (repository / "trees" / f"{COMMIT}.json").write_text(json.dumps({"format_version": 1, "files": files}))
    return snapshot


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return tmp_path


def test_a_copy_without_the_published_file_starts_offline_and_refuses_only_video(cache):
    snapshot = cache_as_released(cache, [NAME])
    before = open_model("some/qwen")
    with pytest.raises(ImageError, match="`intarsia models pull some/qwen`"):
        plan(before)
    size = {"shortest_edge": 4096, "longest_edge": 10 * 128 * 96}
    (snapshot / NAME).write_text(json.dumps({"fps": 1, "max_frames": 12, "size": size}))
    after = open_model("some/qwen")
    assert (after.tower_key, after.checkpoint.fingerprint) == (
        before.tower_key,
        before.checkpoint.fingerprint,
    )
    moments = plan(after)
    assert (len(moments), len(plan(after, 60))) == (5, 6)
    assert moments[0].plan.pieces[0].rows * after.pixels_per_token == 128 * 96


def test_a_model_that_publishes_none_needs_none(cache):
    cache_as_released(cache, [])
    assert len(plan(open_model("some/qwen"))) == 10
