"""Adapters that the real PEFT saves, against the model that it merges."""

import copy
import json
import shutil
from itertools import chain, islice

import numpy as np
import peft
import pytest
import torch
from openai import OpenAI
from safetensors.torch import load_file, save_file

from intarsia import Client
from intarsia.errors import ConfigError
from intarsia.settings.model import ModelSettings
from intarsia_runtime.checkpoints.peek import is_text_only
from intarsia_runtime.checkpoints.vocabulary import read_tokenizer, special_token_texts
from testbed.stack import TORCH_FP32, Stack
from testbed.tiny_models import tiny_checkpoint
from testbed.vision import data_url
from tests.runtime.models.helpers import (
    answer_of,
    embed,
    open_model,
    picture,
    png,
    submit,
    tiny_family,
    torch_tower,
    turn,
)
from tests.support import oracle

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

DECODER = ["gate_proj", "down_proj"]


def train(folder, name, **options):
    """Saves an adapter with random weights, and returns an oracle of PEFT's merged model."""
    base = oracle.load(tiny_checkpoint(name))
    network, reference = copy.deepcopy(base.network), copy.copy(base)
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": "all-linear", **options})
    model = peft.get_peft_model(network, config)
    with torch.no_grad():
        for parameter in (each for each in model.parameters() if each.requires_grad):
            parameter += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    reference.network = model.merge_and_unload()
    return reference


def assert_same_decoder(family, network):
    ours = dict(family.decoder_weights())
    theirs = network.get_decoder().state_dict() | {"lm_head.weight": network.lm_head.weight.detach()}
    ours.setdefault("lm_head.weight", ours["embed_tokens.weight"])
    for name, expected in theirs.items():
        np.testing.assert_allclose(ours[name].astype(np.float32), expected, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", ["idefics3", "llava", "qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_the_decoder_and_the_tower_are_pefts(tmp_path, name):
    merged, image = train(tmp_path, name), picture(100, 70)
    family, base = open_model(tmp_path), tiny_family(name)
    assert_same_decoder(family, merged.network)
    ours = embed(family, torch_tower(family), image)
    np.testing.assert_allclose(ours, merged.embed(image), atol=1e-3)
    assert np.abs(ours - embed(base, torch_tower(base), image)).max() > 0.1
    assert family.checkpoint.tower_fingerprint != base.checkpoint.tower_fingerprint


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"use_rslora": True}),
        ("llama", {"use_dora": True}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
        ("qwen3", {"rank_pattern": {"q_proj": 2}, "alpha_pattern": {r"layers\.1\..*_proj": 3}}),
        ("qwen3", {"modules_to_save": ["input_layernorm"]}),
        ("qwen2", {"bias": "all"}),
        ("qwen2", {"modules_to_save": ["embed_tokens", "lm_head"]}),
    ],
)
def test_each_option_is_merged_as_peft_does(tmp_path, name, options):
    merged = train(tmp_path, name, **options)
    assert_same_decoder(open_model(tmp_path), merged.network)
    assert is_text_only(ModelSettings(model=str(tmp_path)))


def test_delta_nets_and_gated_attention_are_merged_before_their_rows_are_reordered(tmp_path):
    merged, whole = train(tmp_path / "adapter", "qwen3_5"), tmp_path / "whole"
    shutil.copytree(tiny_checkpoint("qwen3_5"), whole, ignore=shutil.ignore_patterns("model*"))
    merged.network.save_pretrained(whole)
    ours, theirs = (dict(open_model(folder).decoder_weights()) for folder in (tmp_path / "adapter", whole))
    base = dict(tiny_family("qwen3_5").decoder_weights())
    for name in base:
        np.testing.assert_allclose(ours[name].astype(np.float32), theirs[name], atol=1e-5, err_msg=name)
        assert np.array_equal(ours[name], base[name]) != ("_proj" in name), name


def test_a_convolution_and_a_connector_count_as_the_tower(tmp_path):
    merged, image = train(tmp_path, "idefics3", target_modules=["patch_embedding", "proj"]), picture(64, 64)
    family = open_model(tmp_path)
    np.testing.assert_allclose(embed(family, torch_tower(family), image), merged.embed(image), atol=1e-3)
    assert family.checkpoint.tower_fingerprint != tiny_family("idefics3").checkpoint.tower_fingerprint


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_its_identity_template_and_relative_base(tmp_path):
    train(folder := tmp_path / "adapter", "idefics3", target_modules=DECODER)
    base, first = tiny_family("idefics3").checkpoint, open_model(folder).checkpoint
    shutil.copytree(base.folder, tmp_path / "base")
    edit_config(folder, base_model_name_or_path="../base", lora_alpha=1)
    (folder / "chat_template.jinja").write_text("mine")
    second = open_model(folder)
    assert len({base.fingerprint, first.fingerprint, second.checkpoint.fingerprint}) == 3
    assert first.tower_fingerprint == second.checkpoint.tower_fingerprint == base.tower_fingerprint
    assert second.chat_template() == "mine"


def test_its_own_end_of_turn_tokens_stop_an_answer_too(tmp_path):
    base, name = tiny_family("llama"), "base_model.model.model.norm.weight"
    config = {"peft_type": "LORA", "base_model_name_or_path": str(base.checkpoint.folder)}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    save_file({name: torch.ones(base.decoder.hidden_size)}, tmp_path / "adapter_model.safetensors")
    assert open_model(tmp_path).stop_token_ids == base.stop_token_ids
    eos = read_tokenizer(base.checkpoint.folder).id_to_token(70)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"eos_token": eos}))
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 71}')
    family = open_model(tmp_path)
    assert family.stop_token_ids == base.stop_token_ids | {70, 71} > base.stop_token_ids
    assert special_token_texts(family.checkpoint)["eos_token"] == eos
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<new>"}')
    with pytest.raises(ConfigError, match="<new>, which its base lacks"):
        open_model(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type IA3"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights pissa"),
        ({"use_bdlora": {"nblocks": 2}}, "use_bdlora"),
        ({"kasa_config": {"beta": 1e-4}}, "kasa_config"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"base_model_name_or_path": "/no/such/base"}, "the base of .* /no/such/base is neither"),
        ({"text": {"num_hidden_layers": 1}}, r"no place for .*layers\.1\."),
        ({"text": {"intermediate_size": 128}}, r"down_proj.weight the shape \[256, 256\]"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(tmp_path, changes, message):
    train(tmp_path, "llama", target_modules=DECODER)
    if text := changes.get("text"):
        changes = {"base_model_name_or_path": str(tiny_checkpoint("llama", text=text))}
    edit_config(tmp_path, **changes)
    with pytest.raises(ConfigError, match=message):
        list(open_model(tmp_path).decoder_weights())


def test_an_adapter_beside_whole_weights_is_refused_but_may_name_that_folder_as_its_base(tmp_path):
    train(adapter := tmp_path / "adapter", "llama")
    both = shutil.copytree(tiny_checkpoint("llama"), tmp_path / "both")
    for file in adapter.glob("adapter_*"):
        shutil.copy(file, both)
    with pytest.raises(ConfigError, match="both whole weights and an adapter"):
        open_model(both)
    edit_config(adapter, base_model_name_or_path=str(both))
    assert open_model(adapter).checkpoint.adapter_folder == adapter


def test_a_tied_table_new_tokens_and_half_a_pair_are_refused(tmp_path):
    train(tmp_path, "qwen2", target_modules=["embed_tokens"])
    with pytest.raises(ConfigError, match="which are tied"):
        open_model(tmp_path)
    train(tmp_path, "qwen2", target_modules=DECODER)
    (tmp_path / "tokenizer.json").write_text('{"added_tokens": [{"id": 500, "content": "<new>"}]}')
    with pytest.raises(ConfigError, match="adds the token <new>"):
        open_model(tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(file).items() if "_B" not in name}, file)
    with pytest.raises(ConfigError, match=r"it has .*lora_A"):
        open_model(tmp_path)


@pytest.mark.slow
def test_on_the_default_path_only_an_adapter_that_spares_the_tower_shares_embeddings(tmp_path):
    chat = [turn(picture(64, 64), "Why?")]
    with Stack() as stack, stack.client() as client:
        client.wait(submit(client, chat, 1))
        for name, targets, shares in (("decoder", DECODER, True), ("both", "all-linear", False)):
            merged = train(tmp_path / name, "idefics3", target_modules=targets)
            roles = [stack.add(role, wait=False, model=str(tmp_path / name)) for role in ("worker", "vision")]
            stack.wait_ready(*roles)
            with Client(stack.queue.url, model=str(tmp_path / name)) as adapted:
                result = adapted.wait(submit(adapted, chat, 16), timeout=300)
            assert result.timeline.cached_pieces == (result.timeline.pieces if shares else 0)
            token_ids, logprobs = answer_of(result)
            near, far = (
                np.abs(oracle.follow(each, chat, token_ids)[np.arange(16), token_ids] - logprobs).mean()
                for each in (merged, stack.model)
            )
            assert near < min(0.2, far / 3)


@pytest.mark.slow
def test_through_the_api_an_answer_is_the_merged_models_across_a_kill(tmp_path):
    merged, image = train(tmp_path, "idefics3"), picture(64, 64)
    content = [
        {"type": "image_url", "image_url": {"url": data_url(png(image)), "detail": "high"}},
        {"type": "text", "text": "Why?"},
    ]
    with Stack(tmp_path, gateways=1, lease_seconds=2, **TORCH_FP32) as stack:
        stream = OpenAI(
            base_url=f"{stack.base_url}/v1", api_key="none", max_retries=0
        ).chat.completions.create(
            model=stack.model,
            messages=[{"role": "user", "content": content}],
            max_tokens=3000,
            temperature=0,
            logprobs=True,
            stream=True,
        )
        pieces = (chunk.choices[0].logprobs.content for chunk in stream if chunk.choices[0].logprobs)
        entries = next(pieces)
        stack.workers[0].kill()
        (log,) = stack.queue.client().scan_iter("*:events")
        num_logged = stack.queue.client().xlen(log)
        stack.add("worker")
        later = [*islice(pieces, num_logged + 1)]  # more events than the first worker wrote
        stream.close()
    assert len(later) == num_logged + 1
    logprobs = [entry.logprob for entry in chain(entries, *later)]
    ours, base = (
        oracle.generate(model, [turn(image, "Why?")], len(logprobs))[1]
        for model in (merged, tiny_checkpoint())
    )
    assert logprobs == pytest.approx(ours, abs=1e-3)
    assert logprobs != pytest.approx(base, abs=0.1)
