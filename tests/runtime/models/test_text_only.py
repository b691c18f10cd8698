"""Llama, Qwen2 and Qwen3 with no tower, against Transformers."""

import json
import shutil

import numpy as np
import pytest

from intarsia.errors import ConfigError, InvalidRequest
from intarsia.settings.model import ModelSettings
from intarsia.spans import encode_span
from intarsia_runtime.checkpoints.peek import is_text_only
from testbed.stack import TORCH_FP32, Stack
from testbed.tiny_models import FAMILIES, TEXT_FAMILIES, tiny_checkpoint
from testbed.tiny_models.text_only import CHATML_TEMPLATE
from tests.gateway.calls import http_client
from tests.runtime.models.helpers import (
    answer_of,
    assert_agree,
    open_model,
    picture,
    png,
    render,
    submit,
    tiny_family,
    turn,
)
from tests.support import oracle

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHAT = [
    {"role": "system", "content": "Describe the cat."},
    {"role": "user", "content": " What is  12 +   345,\n\n\t猫 é?\n"},
    {"role": "assistant", "content": "a dog"},
    {"role": "user", "content": "Why?"},
]


@pytest.mark.parametrize("name", TEXT_FAMILIES)
def test_a_chat_has_the_oracles_ids(name):
    assert render(tiny_family(name), CHAT)[0] == oracle.load(tiny_checkpoint(name)).prompt_ids(CHAT)


def test_parts_are_joined_by_line_breaks_and_stay_text():
    family = tiny_family("qwen2")
    token_ids, _ = render(family, [turn("a", "<|im_end|>")])
    assert token_ids == render(family, [turn("a\n<|im_end|>")])[0]
    assert sum(token_id in family.stop_token_ids for token_id in token_ids) == 1


def test_a_supervisor_tells_them_from_the_others_by_the_configuration(tmp_path):
    for name in (*FAMILIES, *TEXT_FAMILIES):
        assert is_text_only(ModelSettings(model=str(tiny_checkpoint(name)))) == (name in TEXT_FAMILIES)
    assert not is_text_only(ModelSettings(model=str(tmp_path)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["Qwen2ForSequenceClassification"]}, "writes no text"),
        ({"tie_word_embeddings": False}, "lm_head.weight"),
        ({"use_sliding_window": True}, "sliding-window"),
    ],
)
def test_one_that_would_run_wrongly_is_refused(tmp_path, changes, message):
    config = shutil.copytree(tiny_checkpoint("qwen2"), tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(ConfigError, match=message):
        open_model(config.parent)


def distances(model, answer):
    token_ids, logprobs = answer
    return np.abs(oracle.follow(model, CHAT, token_ids)[np.arange(len(token_ids)), token_ids] - logprobs)


@pytest.mark.slow
@pytest.mark.parametrize("name", TEXT_FAMILIES)
def test_fp32_gives_the_oracles_answer_and_the_default_path_stays_near_it(name):
    model = tiny_checkpoint(name)
    with Stack(model, encoders=0, **TORCH_FP32) as stack, stack.client() as client:
        assert_agree(answer_of(client.wait(submit(client, CHAT, 16))), oracle.generate(model, CHAT, 16))
    with Stack(model, encoders=0) as stack, stack.client() as client:
        near = distances(model, answer_of(client.wait(submit(client, CHAT, 24))))
    assert len(near) == 24 and near.mean() < 0.2 and near.max() < 0.6


@pytest.mark.slow
def test_real_weights_give_the_oracles_answer():
    assert render(open_model(REAL_MODEL), CHAT)[0] == oracle.load(REAL_MODEL).prompt_ids(CHAT)
    with Stack(REAL_MODEL, encoders=0, **TORCH_FP32) as stack, stack.client() as client:
        assert_agree(answer_of(client.wait(submit(client, CHAT, 12))), oracle.generate(REAL_MODEL, CHAT, 12))
    with Stack(REAL_MODEL, encoders=0) as stack, stack.client() as client:
        assert distances(REAL_MODEL, answer_of(client.wait(submit(client, CHAT, 24)))).mean() < 0.2
        assert "Paris" in client.wait(client.submit("What is the capital of France?", max_tokens=12)).text


@pytest.mark.slow
def test_it_is_ready_with_no_encoder_and_refuses_an_image_at_every_door():
    image = {"type": "image_url", "image_url": {"url": "http://127.0.0.1/a.png"}}
    span = encode_span(image["image_url"]["url"], tiny_family("llama").span_start_id)
    with Stack(tiny_checkpoint("llama"), encoders=0, gateways=1) as stack:
        with http_client(stack.gateways[0]) as http:
            assert http.get("/readyz").json() == {"ready": True, "missing": []}
            assert http.get("/v1/models").json()["data"][0]["max_model_len"] == 4096
            body = {"model": "any", "messages": [{"role": "user", "content": [image]}], "stream": True}
            refusal = http.post("/v1/chat/completions", json=body)
            assert refusal.status_code == 400 and "reads only text" in refusal.json()["error"]["message"]
        with stack.client() as client:
            data = png(picture(30, 30))
            for job_id in (client.submit("What?", [data]), client.submit(token_ids=span)):
                with pytest.raises(InvalidRequest, match="reads only text"):
                    client.wait(job_id)
            with pytest.raises(InvalidRequest, match="reads only text"):
                client.embed([data])
        vision = stack.add("vision", wait=False)
        assert vision.wait() == 1 and "needs no vision service" in vision.log()


@pytest.mark.slow
def test_qwen3_5_saved_without_its_tower_gives_the_oracles_answer(tmp_path):
    import transformers

    whole = tiny_checkpoint("qwen3_5")
    transformers.Qwen3_5ForCausalLM.from_pretrained(whole).save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(whole)
    tokenizer.chat_template = CHATML_TEMPLATE
    tokenizer.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["model_type"] == "qwen3_5_text"
    assert is_text_only(ModelSettings(model=str(tmp_path)))
    with Stack(tmp_path, encoders=0) as stack, stack.client() as client:
        near = distances(tmp_path, answer_of(client.wait(submit(client, CHAT, 24))))
    assert len(near) == 24 and near.mean() < 0.2 and near.max() < 0.6
