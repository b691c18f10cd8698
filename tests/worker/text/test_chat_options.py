"""Continued messages, a request's own variables, and messages that a template would drop."""

import itertools
import json
import shutil

import pytest
import tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from intarsia.errors import InvalidRequest
from intarsia.spans import find_spans
from intarsia.v1.jobs_pb2 import Chat
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_worker.text.renderer import PromptRenderer
from testbed.tiny_models import FAMILIES, tiny_checkpoint
from tests.conftest import ROOT
from tests.runtime.models.helpers import as_chat, open_model, picture, tiny_family, turn

PUBLISHED = {
    "qwen2.5-vl-3b": "chat_template.json",
    "qwen3-vl-4b": "chat_template.json",
    "qwen3.5-0.8b": "chat_template.jinja",
}
TURN = "<|im_start|>{{ m.role }}\n{% for part in m.content %}{{ part.text }}{% endfor %}<|im_end|>\n"
# Habits of published templates.
HABITS = {
    "first system only": "{% for m in messages if m.role != 'system' or m is sameas messages[0] %}"
    + TURN
    + "{% endfor %}",
    "no system": "{% for m in messages if m.role != 'system' %}" + TURN + "{% endfor %}",
    "alternating": "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 is even) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}" + TURN + "{% endfor %}",
    "first part only": "{% for m in messages %}{{ m.content[0].text }}<|im_end|>{% endfor %}",
}


class Prompts:
    def __init__(self, family):
        self.family, self.tokenizer = family, load_tokenizer(family)
        self.renderer = PromptRenderer(family, self.tokenizer)

    def ids(self, messages, **options):
        chat = as_chat(messages)
        chat.MergeFrom(Chat(**options))
        return self.renderer.render(chat)[0]

    def text(self, messages, **options):
        return b"".join(map(self.tokenizer.spelling, self.ids(messages, **options))).decode()


def template_named(name):
    if name in HABITS:
        return HABITS[name]
    path = ROOT.parent / "shared" / "checkpoints" / name / PUBLISHED[name]
    if not path.is_file():
        pytest.skip("needs the published templates in ../shared/checkpoints")
    return json.loads(path.read_text())["chat_template"] if path.suffix == ".json" else path.read_text()


@pytest.fixture
def prompts_with(tmp_path):
    def make(template):
        folder = shutil.copytree(tiny_checkpoint("qwen3_vl"), tmp_path / "model")
        (folder / "chat_template.jinja").write_text(template)
        return Prompts(open_model(folder))

    return make


@pytest.mark.parametrize("name", [*PUBLISHED, *HABITS])
def test_no_message_vanishes(prompts_with, name):
    prompts = prompts_with(template_named(name))
    for roles in itertools.product(["system", "user", "assistant"], repeat=3):
        messages = [turn("Begin."), *(turn(f"[{i}a]", f"[{i}b]", role=role) for i, role in enumerate(roles))]
        for chat in (messages, [turn("Rule.", role="system"), *messages]):
            text = prompts.text(chat)
            assert [text.count(part["text"]) for m in chat for part in m["content"]] == [1] * (len(chat) + 3)


def test_a_later_system_message_joins_the_first_and_images_keep_their_places(prompts_with):
    prompts, image = prompts_with(template_named("qwen3-vl-4b")), picture(8, 8)
    given = [turn("One.", role="system"), turn("Look", image), turn("Two.", role="system"), turn(image)]
    token_ids = prompts.ids(given)
    assert token_ids == prompts.ids([turn("One.\n\nTwo.", role="system"), turn("Look", image), turn(image)])
    assert len(find_spans(token_ids, prompts.family.span_start_id)) == 2


def test_a_message_that_no_arrangement_keeps_is_refused(prompts_with):
    prompts = prompts_with("{% for m in messages if m.role == 'user' %}" + TURN + "{% endfor %}")
    with pytest.raises(InvalidRequest, match="leaves out text of message 2, whose role is assistant"):
        prompts.ids([turn("a"), turn("b", role="assistant"), turn("c")])


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_template_gives_the_text_that_transformers_does(prompts_with, name):
    template = template_named(name)
    prompts = prompts_with(template)

    def expected(messages, **options):
        return render_jinja_template([messages], chat_template=template, **options)[0][0]

    for ending in ("The colour is", "The colour is ", "Colour:\n"):
        chat = [turn("Colour?"), turn(ending, role="assistant")]
        assert prompts.text(chat, continue_final_message=True) == expected(chat, continue_final_message=True)
    assert prompts.text(chat, omits_generation_prompt=True) == expected(chat)
    for thinks in (True, False):
        text = prompts.text([turn("Hi")], chat_template_kwargs=json.dumps({"enable_thinking": thinks}))
        assert text == expected([turn("Hi")], add_generation_prompt=True, enable_thinking=thinks)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_continues_a_message_and_can_leave_the_turn_unopened(name):
    prompts, chat = Prompts(tiny_family(name)), [turn("Colour?"), turn("It is", role="assistant")]
    whole, unopened = prompts.text(chat), prompts.text(chat, omits_generation_prompt=True)
    assert prompts.text(chat, continue_final_message=True) == whole[: whole.index("It is")] + "It is"
    assert whole.startswith(unopened) and len(unopened) < len(whole)


def test_a_requests_variables_stay_text_and_replace_none_of_ours(prompts_with):
    prompts = prompts_with(
        "{{ a }}{{ b | tojson }}{{ c | join }}{{ eos_token }}{{ messages[0].content[0].text }}"
    )
    end = "<|im_end|>"
    variables = {"a": end, "b": {end: [end]}, "c": ["<|im", "_end|>"]}
    variables |= {"eos_token": "x", "messages": [], "unused": 1}
    options = {"chat_template_kwargs": json.dumps(variables)}
    assert prompts.text([turn("Hi")], **options) == f'{end}{{"{end}": ["{end}"]}}{end}{end}Hi'
    assert prompts.ids([turn("Hi")], **options).count(prompts.tokenizer.control_tokens[end].id) == 1
    assert prompts.renderer.template.ignored_fields(Chat(**options)) == [
        f"chat_template_kwargs.{name}" for name in ("eos_token", "messages", "unused")
    ]


@pytest.mark.parametrize("name", ["qwen2_vl", "qwen2_5_vl", "qwen3_vl"])
def test_qwens_grounding_tags_are_shown_and_can_be_sent_back(tmp_path, name):
    folder = shutil.copytree(tiny_checkpoint(name), tmp_path / "model")
    tags = ["<|object_ref_start|>", "<|object_ref_end|>", "<|box_start|>", "<|box_end|>"]
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    reference.add_special_tokens(tags)
    reference.save(str(folder / "tokenizer.json"))
    tokenizer, answer = load_tokenizer(open_model(folder)), "{}the dog{}{}(12,34),(56,78){}".format(*tags)
    assert b"".join(map(tokenizer.token_bytes, reference.encode(answer).ids)).decode() == answer
    assert tokenizer.encode_text(answer) == reference.encode(answer).ids
