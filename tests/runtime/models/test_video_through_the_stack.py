"""A video through the API and real processes gives the oracle's answer, whichever of them dies."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from openai import BadRequestError, OpenAI
from PIL import Image

from intarsia.v1.jobs_pb2 import Event
from testbed.redis_server import wait_until
from testbed.stack import TORCH_FP32, Stack
from testbed.tiny_models import tiny_checkpoint
from testbed.videos import numbered_frame, numbered_video, video_of, video_url
from tests.cli.commands import is_alive
from tests.support import oracle
from tests.support.oracle_video import VideoOracle

pytestmark = pytest.mark.slow

CLIP = numbered_video(90)


def ask(stack, data, question, sampling, **options):
    part = {"type": "video_url", "video_url": {"url": video_url(data), "detail": "high", **sampling}}
    api = OpenAI(base_url=f"{stack.base_url}/v1", api_key="none", max_retries=0, timeout=300)
    messages = [{"role": "user", "content": [part, {"type": "text", "text": question}]}]
    return api.chat.completions.create(
        model=stack.model,
        messages=messages,
        **{"temperature": 0, "logprobs": True, "max_tokens": 8} | options,
    )


def expected(model, data, question, sampling, count):
    content = [{"type": "video", "video": data}, {"type": "text", "text": question}]
    return oracle.generate(VideoOracle(model, **sampling), [{"role": "user", "content": content}], count)[1]


def logprobs_of(choice):
    return [entry.logprob for entry in choice.logprobs.content] if choice.logprobs else []


@pytest.fixture(scope="module", params=["qwen2_5_vl", "qwen3_vl"])
def stack(request):
    """Qwen2.5-VL's frames form one grid, as Qwen2-VL's do. Qwen3-VL's stand apart."""
    with Stack(tiny_checkpoint(request.param), gateways=1, precision="fp32", lease_seconds=2) as stack:
        yield stack


def test_a_second_question_encodes_nothing_and_the_same_frames_at_other_times_are_told_apart(stack):
    still, sampling, answers = {"codec": "libx264rgb", "pixel_format": "rgb24"}, {"num_frames": 8}, []
    quick, slow = (video_of(map(numbered_frame, range(8)), rate, **still) for rate in (4, 1))
    before = stack.metric("intarsia_tiles_encoded_total")
    for data, question in ((quick, "What is this?"), (quick, "Why?"), (slow, "Why?")):
        reply = ask(stack, data, question, sampling)
        answers.append(logprobs_of(reply.choices[0]))
        assert answers[-1] == pytest.approx(expected(stack.model, data, question, sampling, 8), abs=1e-3)
        assert stack.metric("intarsia_tiles_encoded_total") == before + 4
    assert answers[1] != pytest.approx(answers[2], abs=1e-3)


def test_a_video_sent_as_an_image_is_refused(stack):
    api = OpenAI(base_url=f"{stack.base_url}/v1", api_key="none", max_retries=0)
    content = [{"type": "image_url", "image_url": {"url": video_url(CLIP)}}]
    with pytest.raises(BadRequestError, match="send it as `video_url`"):
        api.chat.completions.create(model=stack.model, messages=[{"role": "user", "content": content}])


def test_a_rate_in_the_processors_arguments_chooses_the_frames(stack):
    def answer(sampling, **fields):
        reply = ask(stack, numbered_video(60), "What?", sampling, max_tokens=2, extra_body=fields)
        return reply.usage.prompt_tokens, logprobs_of(reply.choices[0])

    assert answer({}, mm_processor_kwargs={"fps": 3}) == answer({"num_frames": 6}) != answer({})


def test_the_answer_survives_a_kill_of_the_vision_service_and_then_of_the_worker(stack):
    data, sampling, encoder = numbered_video(200, (160, 120)), {"num_frames": 100}, stack.encoders[0]
    with ThreadPoolExecutor(1) as thread:
        asked = thread.submit(ask, stack, data, "What is this?", sampling, max_tokens=1500, stream=True)
        service, decoders = psutil.Process(encoder.pid), []
        wait_until(lambda: decoders.extend(service.children()) or decoders, 60, interval=0.002)
        assert not asked.done()
        encoder.restart()
        stream, logprobs = asked.result(), []
    assert not any(map(is_alive, decoders))
    while not logprobs:
        logprobs += logprobs_of(next(stream).choices[0])
    stack.workers[0].kill()
    (log,) = (key for key in stack.queue.client().scan_iter("*:events") if not is_finished(stack, key))
    logged = stack.queue.client().xlen(log)
    stack.workers[0].restart()
    wait_until(lambda: stack.queue.client().xlen(log) > logged + 1, 120)
    for chunk, _ in zip(stream, range(logged + 1), strict=False):
        logprobs += logprobs_of(chunk.choices[0])
    stream.close()
    assert logprobs == pytest.approx(
        expected(stack.model, data, "What is this?", sampling, len(logprobs)), abs=1e-3
    )


def is_finished(stack, log):
    [(_, fields)] = stack.queue.client().xrevrange(log, count=1)
    return Event.FromString(next(iter(fields.values()))).HasField("final")


def test_smolvlm2_with_real_weights_gives_the_oracles_answer():
    model, sampling = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", {"fps": 1, "num_frames": 2}
    data = video_of([np.asarray(Image.new("RGB", (320, 240), "green"))] * 60)
    question = "What colour is the video? Answer in one word."
    with Stack(model, gateways=1, **TORCH_FP32) as stack:
        (choice,) = ask(stack, data, question, sampling, max_tokens=4).choices
    assert "green" in choice.message.content.lower()
    ours = logprobs_of(choice)
    assert ours == pytest.approx(expected(model, data, question, sampling, 4)[: len(ours)], abs=1e-3)
