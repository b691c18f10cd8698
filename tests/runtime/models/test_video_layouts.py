"""A video's tokens, pixels and positions are those of Transformers' processors."""

import copy
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from num2words import num2words
from PIL import Image

from intarsia.clips import Clip
from intarsia.settings import load_settings
from intarsia.spans import find_spans
from intarsia.v1.common_pb2 import DETAIL_AUTO, DETAIL_HIGH, DETAIL_LOW, ImageSource
from intarsia.v1.jobs_pb2 import Chat, Message, Part
from intarsia.v1.vision_pb2 import ImageLayout, Piece
from intarsia_runtime.models.idefics3.facts import _in_words
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_vision.resolving.planning import Planner
from intarsia_vision.resolving.preprocess import cut_from_frames
from intarsia_vision.resolving.video_planning import VideoPlanner
from intarsia_worker.text.renderer import PromptRenderer
from testbed.tiny_models import tiny_checkpoint
from testbed.videos import numbered_video
from tests.runtime.models.helpers import open_model, picture, tiny_family
from tests.support.oracle_video import VideoOracle, decoded

QWEN = ["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"]
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
PUBLISHED = Path(__file__).parents[4] / "shared" / "checkpoints"
SHORT = numbered_video(110, (96, 64), rate=24)
LONG = numbered_video(150, (48, 20), rate=2)
PHOTO = picture(100, 70)


@cache
def planner_of(family, **limits):
    settings = load_settings(**limits)
    return VideoPlanner(family, settings, Planner(family, settings).pixels_per_token)


def moments_of(family, clip, limits=None, **options):
    return planner_of(family, **limits or {}).plan(clip, ImageSource(is_video=True, **options))


def lay_out(family, items, **sampling):
    """Token ids, the layouts that give positions, and the pixels of the videos' pieces."""
    parts = [
        Part(text=item)
        if isinstance(item, str)
        else Part(image=ImageSource(is_video=isinstance(item, bytes)))
        for item in items
    ]
    chat = Chat(messages=[Message(role="user", parts=parts)])
    rendered, _ = PromptRenderer(family, load_tokenizer(family)).render(chat)
    token_ids, layouts, pixels, copied = [], [], [], 0
    files = [item for item in items if not isinstance(item, str)]
    for span, file in zip(find_spans(rendered, family.span_start_id), files, strict=True):
        token_ids += rendered[copied : span.begin]
        copied, plans = span.end, []
        if isinstance(file, bytes):
            frames, facts = decoded(file)
            clip = Clip(frames.shape[2], frames.shape[1], len(frames), facts.fps)
            for moment in moments_of(family, clip, detail=DETAIL_HIGH, **sampling):
                plans.append(moment.plan)
                images = [Image.fromarray(frames[number]) for number in moment.frames]
                pixels += cut_from_frames(images, moment.plan.pieces)
        for plan in plans or [family.plan_image(*file.size, DETAIL_HIGH, 0)]:
            piece, (rows, columns) = Piece(position=len(token_ids) + plan.pieces[0].offset), plan.grid
            layouts.append(
                ImageLayout(
                    grid_rows=rows, grid_columns=columns, pieces=[piece], time_offset=plan.time_offset
                )
            )
            token_ids += plan.token_ids
    return token_ids + rendered[copied:], layouts, pixels


def conversation(items):
    kinds = {str: "text", bytes: "video", Image.Image: "image"}
    return [{"role": "user", "content": [{"type": kinds[type(x)], kinds[type(x)]: x} for x in items]}]


def normalised(family, pixels):
    return (pixels / 255 - np.array(family.pixel_mean)) / np.array(family.pixel_std)


@pytest.mark.parametrize("name", QWEN)
@pytest.mark.parametrize("sampling", [{}, {"fps": 0.7}, {"num_frames": 7}], ids=str)
def test_the_qwen_line(name, sampling):
    family, reference = tiny_family(name), VideoOracle(tiny_checkpoint(name), **sampling)
    items = ["See: ", SHORT, PHOTO, "and", LONG, "\nWhat happens?"]
    expected = reference.inputs(conversation(items))
    token_ids, layouts, pixels = lay_out(family, items, **sampling)
    assert token_ids == expected["input_ids"][0].tolist()

    patches = np.concatenate([family.tower_inputs(piece)["patches"] for piece in pixels])
    patches = normalised(family, patches).transpose(0, 2, 1).reshape(len(patches), -1)
    np.testing.assert_allclose(patches, expected["pixel_values_videos"], atol=1e-5)

    given = {name: value for name, value in expected.items() if not name.startswith("pixel")}
    positions, _ = reference.network.model.get_rope_index(**given)
    assert family.rotary(len(token_ids), layouts).prompt_positions.tolist() == positions[:, 0].tolist()


@pytest.mark.parametrize("model", ["tiny", SMOLVLM2])
@pytest.mark.parametrize("items", [[SHORT, "Describe it."], ["See", LONG, " and "]], ids=["short", "long"])
def test_smolvlm2(model, items):
    model = tiny_checkpoint("smolvlm") if model == "tiny" else model
    family = open_model(model)
    for sampling in [{"fps": 2, "num_frames": 5}] + [{}, {"fps": 0.5}] * (model != SMOLVLM2):
        expected = VideoOracle(model, **sampling).inputs(conversation(items))
        token_ids, _, pixels = lay_out(family, items, **sampling)
        assert token_ids == expected["input_ids"][0].tolist()
        ours = normalised(family, np.stack(pixels)).transpose(0, 3, 1, 2)
        np.testing.assert_allclose(ours, expected["pixel_values"][0], atol=1e-5)


def test_every_count_of_frames_is_spelt_as_the_reference_spells_it():
    assert [*map(_in_words, range(1000))] == [*map(num2words, range(1000))]


@pytest.mark.parametrize(
    ("name", "published"), [("qwen2_5_vl", "qwen2.5-vl-3b"), ("qwen3_vl", "qwen3-vl-4b")]
)
def test_a_published_template_numbers_videos_apart_from_pictures(name, published):
    if not (PUBLISHED / published).is_dir():
        pytest.skip("needs the published files in ../shared/checkpoints")
    family = copy.copy(tiny_family(name))
    family.chat_template = type(family.checkpoint)(PUBLISHED / published).chat_template
    parts = [
        Part(image=ImageSource()),
        Part(image=ImageSource(is_video=True)),
        Part(text=family.video_marker),
    ]
    chat = Chat(messages=[Message(role="user", parts=parts)], chat_template_kwargs='{"add_vision_id": true}')
    renderer = PromptRenderer(family, load_tokenizer(family))
    assert (
        f"Picture 1: {family.image_marker}Video 1: {family.video_marker}" in renderer.template.render(chat)[1]
    )
    assert len(find_spans(renderer.render(chat)[0], family.span_start_id)) == 2  # typed text is no video


@pytest.mark.parametrize("name", ["idefics3", "llava", "qwen_vl"])
def test_other_families_get_frames_as_images_that_fit_their_context(name):
    family, hour = tiny_family(name), Clip(1920, 1080, 108_000, 30)
    moments = moments_of(family, hour, num_frames=4)
    assert [moment.frames for moment in moments] == [(13_500,), (40_500,), (67_500,), (94_500,)]
    assert {moment.plan for moment in moments} == {family.plan_image(1920, 1080, DETAIL_LOW, 0)}
    tokens = sum(len(moment.plan.token_ids) for moment in moments_of(family, hour))
    assert 0 < tokens <= family.decoder.max_positions // 2


@pytest.mark.parametrize("name", [*QWEN, "smolvlm", "llava"])
def test_any_clip_gets_frames_in_order_and_within_the_limits(name):
    family, chance = tiny_family(name), np.random.default_rng(0)
    for _ in range(100):
        width, height, num_frames = (int(2**power) for power in chance.uniform(0, (12, 12, 17)))
        clip = Clip(width, height, num_frames, chance.choice([0.1, 1, 29.97, 240]))
        asked, detail = int(chance.choice([0, 1, 2, 16, 40])), chance.choice([DETAIL_AUTO, DETAIL_HIGH])
        limits = {"max_video_frames": 40, "max_image_tokens": 200}
        moments = moments_of(family, clip, limits, num_frames=asked, detail=detail)
        frames = [frame for moment in moments for frame in moment.frames]
        assert frames == sorted(frames) and 0 <= frames[0] <= frames[-1] < num_frames
        assert len(set(frames)) <= 40
        assert not asked or abs(len(set(frames)) - min(asked, num_frames)) <= 1  # Qwen2 takes whole pairs
        assert all(piece.rows <= 200 for moment in moments for piece in moment.plan.pieces)
