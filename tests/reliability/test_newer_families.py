"""Families with layers beyond Llama's, through the HTTP API on the default path, with a kill."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed.tiny_models import tiny_checkpoint
from tests.gateway.calls import chat, file_of, image_part, openai_client, picture, unfinished_job, user
from tests.reliability.rig import Rig
from tests.runtime.models.helpers import open_model

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", ["qwen3_5_moe", "gemma4_moe"])
def test_an_answer_goes_on_after_a_kill_with_the_same_tokens(name):
    assert_goes_on_after_a_kill(tiny_checkpoint(name))


def assert_goes_on_after_a_kill(model):
    family = open_model(model)
    photos = [image_part(file_of(picture(3, (320, 256))))] if family.sees_images else []
    question = user(*photos, "Describe the colour of the cat, and then the text on the picture, at length.")
    request = chat(messages=[question], n=2, max_tokens=60, temperature=1, seed=7, logprobs=True)
    request["logit_bias"] = dict.fromkeys(family.stop_token_ids, -100)
    rig = Rig(model, gateways=1, encoders=len(photos))
    with rig, openai_client(rig.gateways[0]) as client:
        (victim,) = rig.workers
        victim.set_fault(action="freeze", tokens=25)
        with ThreadPoolExecutor(1) as thread:
            reply = thread.submit(client.chat.completions.create, **request)
            job = unfinished_job(rig, rig.model)
            rig.wait_for_tokens(job, 2 * 25)
            spare = rig.add("worker")
            victim.kill()
            resumed = reply.result()
        assert rig.finisher(job) == spare.pid and rig.logged(job).timeline.backend == "native"
        again = client.chat.completions.create(**request)
    assert resumed.choices == again.choices and resumed.usage.completion_tokens == 2 * 60
    assert again.usage.prompt_tokens_details.cached_tokens
