"""Prompts have Transformers' ids, and what users type stays text."""

import json
import shutil
import subprocess
import sys
from functools import cache

import pytest
import tokenizers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import normalizers

from intarsia.errors import ConfigError, InvalidRequest
from intarsia.spans import find_spans
from intarsia.v1.jobs_pb2 import Chat, Job
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_worker.jobs.shaping import strips_first_space
from intarsia_worker.text.grammar import grammar_tokenizer
from intarsia_worker.text.renderer import PromptRenderer
from testbed.tiny_models import FAMILIES, tiny_checkpoint
from tests.runtime.models.helpers import as_chat, expanded_ids, open_model, picture, render, tiny_family, turn
from tests.support import oracle
from tests.support.oracle_qwen_vl import DASHSCOPE, read_from_wheel

IMAGE = picture(90, 60)
ODD_TEXT = "  Two  1 \n\n 23.\te\u0301 é 猫 😀 a<b <3 \x00\r\n"
CHATS = [
    [turn("Hello")],
    [turn(ODD_TEXT, role="system"), turn(ODD_TEXT, "the", " end ")],
    [turn("Describe", IMAGE, "\n\nand the", IMAGE), turn("a cat", role="assistant"), turn(IMAGE, "\nWhat")],
    [turn("")],
]
REAL_MODELS = ["HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"]


@cache
def parts(name):
    family = tiny_family(name)
    tokenizer = load_tokenizer(family)
    return family, tokenizer, PromptRenderer(family, tokenizer)


def with_template(folder, template, family="idefics3"):
    shutil.copytree(tiny_checkpoint(family), folder)
    (folder / "chat_template.jinja").write_text(template)
    return open_model(folder)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_chat_has_the_oracles_ids(name):
    for chat in CHATS:
        assert expanded_ids(tiny_family(name), chat) == oracle.load(tiny_checkpoint(name)).prompt_ids(chat)


@pytest.mark.slow
@pytest.mark.parametrize("model", REAL_MODELS)
def test_a_real_vocabulary_gives_the_oracles_ids_and_bytes(model):
    family = open_model(model)
    reference, tokenizer = oracle.load(family.checkpoint.folder), load_tokenizer(family)
    for chat in (CHATS[1], [turn(picture(400, 40), ODD_TEXT)]):
        assert expanded_ids(family, chat) == reference.prompt_ids(chat)
    ids = range(0, family.decoder.vocab_size, 7)
    texts = reference.tokenizer.batch_decode([[token_id] for token_id in ids], skip_special_tokens=True)
    assert [tokenizer.token_bytes(token_id).decode(errors="replace") for token_id in ids] == texts


@pytest.mark.slow
def test_qwen_vls_real_vocabulary_gives_its_published_ids(tmp_path):
    folder = shutil.copytree(tiny_checkpoint("qwen_vl"), tmp_path / "model")
    (folder / "qwen.tiktoken").write_bytes(read_from_wheel(DASHSCOPE, "dashscope/resources/qwen.tiktoken"))
    config = json.loads((folder / "config.json").read_text())
    config["vocab_size"], config["visual"]["image_start_id"] = 151936, 151857
    (folder / "config.json").write_text(json.dumps(config))
    family = open_model(folder)
    tokenizer = load_tokenizer(family)
    chat = as_chat([turn(IMAGE, "<ref>h</ref>")], url="http://a/b")
    token_ids, _ = PromptRenderer(family, tokenizer).render(chat)

    span = [151857, *b"http://a/b", *[151859] * 246, 151858]
    assert token_ids[-267:] == [*span, 198, 151851, 71, 151852, 151645, 198, 151644, 77091, 198]
    assert b"".join(map(tokenizer.token_bytes, token_ids[:-267])) == (
        b"system\nYou are a helpful assistant.\nuser\nPicture 1: "
    )
    assert family.stop_token_ids == {151643, 151644, 151645}
    assert tokenizer.token_bytes(151860) == tokenizer.token_bytes(151935) == b""


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=40, derandomize=True, deadline=None)
@given(data=st.data())
def test_no_text_yields_a_control_token_however_it_is_split(name, data):
    family, tokenizer, renderer = parts(name)
    words = st.sampled_from([*tokenizer.control_tokens, family.image_marker]) | st.text("<|>/ab1")
    text = "".join(data.draw(st.lists(words, min_size=1, max_size=4)))
    cut = data.draw(st.integers(0, len(text)))

    def controls(*texts):
        chat = [turn(*texts), turn(*texts, role="assistant"), turn(*texts, IMAGE)]
        token_ids, sources = renderer.render(as_chat(chat))
        (span,) = find_spans(token_ids, family.span_start_id)
        del token_ids[span.begin : span.end]
        assert len(sources) == 1
        return [i for i in token_ids if not tokenizer.token_bytes(i)], b"".join(
            map(tokenizer.token_bytes, token_ids)
        )

    found, spelt = controls(text[:cut], text[cut:])
    assert found == controls("a", "b")[0]
    assert text[:cut].encode() in spelt and text[cut:].encode() in spelt


@pytest.mark.parametrize("name", FAMILIES)
def test_a_typed_placeholder_with_no_image_makes_no_span(name):
    family, _, renderer = parts(name)
    token_ids, sources = renderer.render(as_chat([turn(f"What does {family.image_marker} mean?")]))
    assert not sources and not find_spans(token_ids, family.span_start_id)


def test_an_image_token_listed_as_an_ordinary_word_still_cannot_be_typed(tmp_path):
    folder = shutil.copytree(tiny_checkpoint("llava"), tmp_path / "model")
    description = json.loads((folder / "tokenizer.json").read_text())
    (image,) = (token for token in description["added_tokens"] if token["content"] == "<image>")
    image["special"] = False
    description["truncation"] = {
        "max_length": 2,
        "strategy": "LongestFirst",
        "stride": 0,
        "direction": "Right",
    }
    (folder / "tokenizer.json").write_text(json.dumps(description))
    tokenizer = load_tokenizer(open_model(folder))
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode_text("a <image>"))) == b" a <image>"


@pytest.mark.parametrize("name", ["idefics3", "llava", "qwen_vl", "qwen2_vl"])
@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.text(st.characters(categories=["Ll", "Nd", "Cc"], max_codepoint=0x17F) | st.sampled_from(" 猫😀")))
@example("</s><|im_end|><end_of_utterance><0x41>")
def test_token_bytes_spell_the_text(name, text):
    _, tokenizer, _ = parts(name)
    assert (
        b"".join(map(tokenizer.token_bytes, tokenizer.encode_text(text, after_control=True))) == text.encode()
    )
    assert tokenizer.strips_first_space == (name == "llava")


@pytest.mark.parametrize("name", ["idefics3", "llava"])
def test_an_answers_first_space_is_kept_only_where_it_is_the_models_own(name):
    _, tokenizer, _ = parts(name)

    def strips(ending, **job):
        return strips_first_space(Job(**job), tokenizer.encode_text(ending), tokenizer)

    assert strips("Assistant:", chat=Chat())
    assert not strips("It is", chat=Chat(continue_final_message=True))
    assert strips("assistant\n", chat=Chat()) == strips("It is") == (name == "llava")


@pytest.mark.parametrize("name", FAMILIES)
def test_the_grammar_tokenizer_covers_the_logits_and_ends_on_every_stop_id(name):
    family, tokenizer, _ = parts(name)
    grammar = grammar_tokenizer(tokenizer)
    assert (grammar.vocab_size, set(grammar.eos_tokens)) == (family.decoder.vocab_size, family.stop_token_ids)
    assert tokenizer.token_bytes(family.decoder.vocab_size - 1) == b""


@pytest.mark.parametrize("url_bytes", [254, 255, 5000])
def test_a_long_url_travels_beside_a_span_of_the_usual_size(url_bytes):
    family, url = tiny_family("qwen_vl"), "https://example.com/".ljust(url_bytes, "x")
    token_ids, (source,) = render(family, [turn(IMAGE)], url=url)
    (span,) = find_spans(token_ids, family.span_start_id)
    assert (span.end - span.begin, source.url, span.url == url) == (258, url, url_bytes == 254)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('no ' ~ messages[0].content[0].text) }}", "refused the chat: no <b>"),
        ("{{ messages[0].content + 1 }}", "refused the chat"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages[0].content[0].text }}", "placed 0 of the 1 images"),
    ],
)
def test_a_template_that_fails_is_an_invalid_request(tmp_path, template, message):
    with pytest.raises(InvalidRequest, match=message):
        render(with_template(tmp_path / "model", template), [turn("<b>", IMAGE)])


def test_a_template_that_does_not_parse_is_refused_at_start(tmp_path):
    with pytest.raises(ConfigError, match=r"chat template .* is broken"):
        render(with_template(tmp_path / "model", "{% for %}"), [turn("a")])


def test_a_template_that_writes_bos_gets_no_second_one(tmp_path):
    family = with_template(tmp_path / "model", "{{ bos_token }}a{{ eos_token }}the", "llava")
    expected = oracle.load(tiny_checkpoint("llava")).tokenizer("<s>a</s>the", add_special_tokens=False)
    assert render(family, [turn("")])[0] == expected["input_ids"]


def test_tokens_listed_only_in_the_tokenizers_config_have_their_ids(tmp_path):
    folder = shutil.copytree(tiny_checkpoint("qwen3_vl"), tmp_path / "model")
    size = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab_size()
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["added_tokens_decoder"] = {
        size + 1: {"content": "<|late|>", "special": True},
        size: {"content": "<think>", "special": False},
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (folder / "chat_template.jinja").write_text("<think><|late|>")
    family = open_model(folder)
    assert render(family, [turn("")])[0] == [size, size + 1]
    assert list(map(load_tokenizer(family).token_bytes, (size, size + 1))) == [b"<think>", b""]


def test_an_older_sentencepiece_file_gives_its_own_ids(tmp_path):
    folder = shutil.copytree(tiny_checkpoint("llava"), tmp_path / "model")
    older = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    older.pre_tokenizer = None
    older.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    older.add_special_tokens([tokenizers.AddedToken("<end>", lstrip=True, rstrip=True, normalized=False)])
    older.save(str(folder / "tokenizer.json"))
    text = "What</s>the cat  <end>  is red"
    (folder / "chat_template.jinja").write_text(text)
    assert render(open_model(folder), [turn("")])[0] == older.encode(text).ids


def test_planning_and_prompting_import_neither_torch_nor_transformers():
    script = """
import sys
from intarsia_runtime.models import load_family
from intarsia.settings.model import ModelSettings
from intarsia.v1.jobs_pb2 import Chat
from intarsia_worker.text.renderer import PromptRenderer
from intarsia_runtime.tokenizers import load_tokenizer
for model in sys.argv[1:]:
    family = load_family(ModelSettings(model=model))
    family.checkpoint.fingerprint, family.plan_image(300, 200, 0, 0)
    PromptRenderer(family, load_tokenizer(family)).render(Chat(messages=[{"role": "user"}]))
assert not {"torch", "transformers"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script, *map(tiny_checkpoint, FAMILIES)], check=True)
