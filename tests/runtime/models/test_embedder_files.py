"""What an embedder's files say, and how its texts are read."""

import json
import shutil

import numpy as np
import pytest

from intarsia.errors import ConfigError
from intarsia.settings.model import ModelSettings
from intarsia_runtime.checkpoints import hub
from intarsia_runtime.checkpoints.peek import is_text_only
from intarsia_runtime.models import load_family
from intarsia_runtime.models.embedders import TextRules
from intarsia_runtime.tokenizers.for_embedders import TextReader
from testbed import embedder_oracle
from testbed.tiny_models import EMBEDDERS, RERANKERS, tiny_checkpoint


def family_in(folder):
    return load_family(ModelSettings(model=str(folder)))


def edited(tmp_path, name, file, **changes):
    folder = shutil.copytree(tiny_checkpoint(name), tmp_path / "model")
    (folder / file).write_text(json.dumps(json.loads((folder / file).read_text()) | changes))
    return folder


@pytest.mark.parametrize("name", [*EMBEDDERS, *RERANKERS])
def test_a_supervisor_knows_that_it_needs_a_vision_service(name):
    assert not is_text_only(ModelSettings(model=str(tiny_checkpoint(name))))


@pytest.mark.parametrize(
    ("changes", "shares"),
    [
        ({"pooling_mode_mean_tokens": False, "pooling_mode_cls_token": True}, [1, 0, 0, 0]),
        ({"pooling_mode": "lasttoken"}, [0, 0, 0, 1]),
        ({"pooling_mode": "weightedmean"}, [0.1, 0.2, 0.3, 0.4]),
        ({"pooling_mode": "mean_sqrt_len_tokens"}, [0.5] * 4),
        ({"include_prompt": False}, [0, 0, 0.5, 0.5]),
    ],
)
def test_pooling_follows_the_files_and_changes_the_fingerprint(tmp_path, changes, shares):
    family = family_in(edited(tmp_path, "bert", "1_Pooling/config.json", **changes))
    np.testing.assert_allclose(family.rules.shares(4, prompt_length=2), shares, atol=1e-6)
    assert family.fingerprint != family_in(tiny_checkpoint("bert")).fingerprint


def test_a_plain_bert_is_mean_pooled_up_to_its_tokenizers_length(tmp_path):
    left_out = shutil.ignore_patterns("modules.json", "sentence_*", "1_*")
    rules = family_in(shutil.copytree(tiny_checkpoint("bert"), tmp_path / "model", ignore=left_out)).rules
    assert rules == TextRules(180, "mean", dict.fromkeys(range(3), ""))


@pytest.mark.parametrize(
    ("name", "file", "changes", "message"),
    [
        ("bert", "1_Pooling/config.json", {"pooling_mode_cls_token": True}, "cls and mean pooling"),
        ("bert", "1_Pooling/config.json", {"pooling_mode": "max"}, "max pooling"),
        ("bert", "config.json", {"position_embedding_type": "alibi"}, "alibi positions"),
        ("bert", "config.json", {"architectures": ["BertForTokenClassification"]}, "is a BertForToken"),
        ("xlm_roberta", "2_Dense/config.json", {"activation_function": "torch.nn.ReLU"}, "with ReLU"),
    ],
)
def test_a_model_that_would_give_wrong_vectors_is_refused(tmp_path, name, file, changes, message):
    with pytest.raises(ConfigError, match=message):
        family_in(edited(tmp_path, name, file, **changes)).facts()


def test_a_download_takes_the_listed_modules_and_one_form_of_the_weights(tmp_path):
    published = shutil.copytree(tiny_checkpoint("xlm_roberta"), tmp_path / "published")
    wanted = {path.relative_to(published) for path in published.rglob("*.*")}
    for unwanted in ("pytorch_model.bin", "2_Dense/pytorch_model.bin", "model.onnx"):
        (published / unwanted).touch()
    copy = tmp_path / "copy"

    def fetch(*names):
        for name in filter(lambda name: (published / name).is_file(), names):
            (copy / name).parent.mkdir(exist_ok=True)
            shutil.copy(published / name, copy / name)
        return copy

    assert hub._is_complete(hub._fetch_weights(fetch(*hub._SMALL_FILES), fetch))
    assert {path.relative_to(copy) for path in copy.rglob("*.*")} == wanted
    for needed in ("modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors"):
        (copy / needed).unlink()
        assert not hub._is_complete(copy)
        fetch(needed)


@pytest.mark.parametrize(
    ("name", "tags"), [("bert", "[SEP] [CLS]"), ("xlm_roberta", "a</s><pad>"), ("clip", "<eos>")]
)
def test_a_users_text_never_becomes_a_control_token(name, tags):
    (text,) = TextReader(family_in(tiny_checkpoint(name))).texts([(1, tags)], 0, False)
    controls = embedder_oracle.load(tiny_checkpoint(name)).tokenizer.added_tokens_decoder
    assert len(text.ids) > 6 and controls.keys().isdisjoint(text.ids[1:-1].tolist())


@pytest.mark.parametrize("name", RERANKERS)
def test_a_pair_is_cut_as_transformers_cuts_it(name):
    reader = TextReader(family_in(tiny_checkpoint(name)))
    tokenizer = embedder_oracle.load(tiny_checkpoint(name)).tokenizer
    sizes = (0, 1, 87, 88, 89, 90, 150, 176, 177, 300)
    documents = [" ".join(["dog"] * size) for size in sizes]
    for query in (" ".join(["cat"] * size) for size in sizes):
        expected = tokenizer([query] * len(sizes), documents, truncation=True, return_token_type_ids=True)
        pairs = reader.pairs(query, documents, truncate=True)
        assert [pair.ids.tolist() for pair in pairs] == expected["input_ids"]
        assert [len(pair.ids) - pair.second_type_from for pair in pairs] == [
            *map(sum, expected["token_type_ids"])
        ]
