"""Tools, earlier calls and thoughts in a prompt."""

import copy
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from intarsia.errors import ConfigError
from intarsia.settings.model import ModelSettings
from intarsia.spans import find_spans
from intarsia_runtime.models import load_family
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_worker.facts import model_facts
from intarsia_worker.text.calls.formats import PLAIN
from intarsia_worker.text.grammar import Grammar, grammar_tokenizer
from intarsia_worker.text.renderer import PromptRenderer
from testbed.tiny_models import FAMILIES, tiny_checkpoint
from tests.gateway.calls import image_part
from tests.support.tool_models import TAGS, call, published_template, tagged_model, template, tool
from tests.worker.text.answers import allowed_ids, job_of, text_side

QWEN_2_5 = "qwen2.5-vl-3b/tokenizer_config.json"  # its text-only template
QWEN_2_5_VL = "qwen2.5-vl-3b/chat_template.json"
QWEN_3_VL = "qwen3-vl-4b/chat_template.json"
QWEN_3_5 = "qwen3.5-0.8b/chat_template.jinja"

TOOLS = [
    tool("weather", description="Is it < 5 °C?", city={"type": "string"}),
    {"type": "function", "function": {"name": "now"}},
]
CALLS = [call("weather", city="Zürich\n<1>", days=[1, {"a": None}], metric=True), call("now")]
QUESTION = {"role": "user", "content": "Cold?"}
RESULTS = [{"role": "tool", "tool_call_id": made["id"], "content": "3 < 5"} for made in CALLS]
HISTORIES = [
    [QUESTION],
    [
        {"role": "system", "content": "Be brief."},
        QUESTION,
        {"role": "assistant", "tool_calls": CALLS},
        *RESULTS,
    ],
    [
        QUESTION,
        {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": CALLS[:1]},
        RESULTS[0],
    ],
    [QUESTION, {"role": "assistant", "content": "Yes.", "reasoning_content": "Hm."}, QUESTION],
]


def transformers_ids(side, messages, **options):
    from transformers import AutoTokenizer

    messages = copy.deepcopy(messages)
    for message in messages:
        message.setdefault("content", "")
        for made in message.get("tool_calls", ()):
            made["function"]["arguments"] = json.loads(made["function"]["arguments"])
    tokenizer = AutoTokenizer.from_pretrained(side.family.checkpoint.folder)
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False, **options)


@pytest.mark.slow
@pytest.mark.parametrize("name", [QWEN_2_5, QWEN_3_VL, QWEN_3_5])
def test_a_published_template_gives_transformers_ids(name):
    side = text_side(published_template(name))
    for messages in HISTORIES:
        assert side.prompt_ids(messages, tools=TOOLS) == transformers_ids(side, messages, tools=TOOLS)
        assert side.prompt_ids(messages) == transformers_ids(side, messages)


@pytest.mark.slow
@pytest.mark.parametrize("thinks", [True, False])
def test_earlier_thoughts_and_the_switch_give_transformers_ids(thinks):
    side = text_side(published_template(QWEN_3_5))
    thought = {"role": "assistant", "content": "<think>\nHm.\n</think>\n\nYes."}
    for messages in ([QUESTION, thought, QUESTION], [QUESTION, thought | {"tool_calls": CALLS}, *RESULTS]):
        expected = transformers_ids(side, messages, enable_thinking=thinks)
        assert side.prompt_ids(messages, chat_template_kwargs={"enable_thinking": thinks}) == expected
        assert side.prompt_ids(messages, reasoning_effort="low" if thinks else "none") == expected


@pytest.mark.parametrize(
    ("name", "written"),
    [
        (QWEN_2_5, '<tool_call>\n{"name": "NAME", "arguments": ...}\n</tool_call>'),
        (QWEN_3_VL, '<tool_call>\n{"name": "NAME", "arguments": ...}\n</tool_call>'),
        (QWEN_3_5, "<tool_call>\n<function=NAME>\n...</function>\n</tool_call>"),
        (QWEN_2_5_VL, None),
    ],
)
def test_the_format_is_read_from_a_published_template(name, written):
    side = text_side(published_template(name))
    support, facts = side.renderer.template.tool_support, model_facts(side.family)
    found = support.format
    assert (facts.calls_tools, facts.thinks) == (bool(written), name == QWEN_3_5)
    assert f"{found.head}NAME{found.middle}...{found.tail}" == written if written else found == PLAIN
    assert found.notation.name == ("ELEMENTS" if name == QWEN_3_5 else "JSON")


@pytest.mark.parametrize("source", [lambda: None, template, lambda: published_template(QWEN_3_5)])
@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    st.lists(
        st.sampled_from([*TAGS, "<|im_end|>", "<|image_pad|>", "<", "think>", "\\"]), min_size=1, max_size=4
    )
)
def test_nothing_that_a_request_holds_becomes_a_tag(source, words):
    side = text_side(source())
    tag_ids = {*side.ids("".join(TAGS)), *(token.id for token in side.tokenizer.control_tokens.values())}

    def tags_with(text):
        made = call("weather", **{text: text}) | {"id": text}
        messages = [
            {"role": "system", "content": text},
            {"role": "user", "content": text},
            {"role": "assistant", "content": text, "reasoning_content": text, "tool_calls": [made]},
            {"role": "tool", "tool_call_id": text, "content": text},
        ]
        tools = [tool("weather", description=text, **{text: {"enum": [text]}})]
        token_ids = side.prompt_ids(messages, tools=tools, tool_choice="required")
        assert text in side.spell(token_ids)
        return [token_id for token_id in token_ids if token_id in tag_ids]

    assert tags_with("".join(words)) == tags_with("plain")


@pytest.mark.parametrize("name", FAMILIES)
def test_a_template_with_no_tools_still_shows_calls_results_and_their_images(name):
    family = load_family(ModelSettings(model=str(tiny_checkpoint(name))))
    tokenizer = load_tokenizer(family)
    renderer = PromptRenderer(family, tokenizer)
    pictured = RESULTS[1] | {"content": [image_part(1), {"type": "text", "text": "noon"}]}
    messages = [QUESTION, {"role": "assistant", "tool_calls": CALLS}, RESULTS[0], pictured]

    def text(**fields):
        token_ids, sources = renderer.render(job_of(messages, **fields).chat)
        assert len(sources) == len(find_spans(token_ids, family.span_start_id)) == 1
        return b"".join(map(tokenizer.token_bytes, token_ids)).decode(errors="replace")

    assert re.search('Cold.*"name": "weather".*Zürich.*of weather:.*3 < 5.*of now:.*noon', text(), re.DOTALL)
    assert text(tools=TOOLS) == text()
    assert "Is it < 5 °C?" in text(tools=TOOLS, tool_choice="required")
    assert "°C" not in text(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "now"}})


@pytest.mark.parametrize("name", [QWEN_3_VL, QWEN_3_5])
def test_a_result_may_hold_an_image(name):
    side = text_side(published_template(name))
    result = RESULTS[0] | {"content": [image_part(1)]}
    token_ids = side.prompt_ids([QUESTION, {"role": "assistant", "tool_calls": CALLS[:1]}, result])
    (span,) = find_spans(token_ids, side.family.span_start_id)
    assert side.spell(token_ids[: span.begin]).endswith("<tool_response>\n")


@pytest.mark.parametrize("thinking", ["always", "asked"])
@pytest.mark.parametrize(
    "off", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_thinking_is_turned_off_even_where_the_template_has_no_switch(thinking, off):
    side = text_side(template(thinking=thinking))
    assert side.prompt(reasoning_effort="high").endswith("assistant\n<think>\n")
    assert side.prompt_ids(**off)[-4:] == side.ids("<think>\n\n</think>\n\n")
    assert side.plan(**off)[0].ignored_fields == []


def test_a_model_that_does_not_think_says_so_only_when_asked_to_think():
    side = text_side(template())
    assert side.prompt(reasoning_effort="none") == side.prompt(reasoning_effort="high") == side.prompt()
    ignored = [side.plan(reasoning_effort=effort)[0].ignored_fields for effort in ("none", "high")]
    assert ignored == [[], ["reasoning_effort"]]


@pytest.mark.parametrize("content", ["{{ turn.content }}", "{{ '' + turn.content }}"])
def test_a_template_file_replaces_the_models_and_may_expect_strings(tmp_path, content):
    path = tmp_path / "own.jinja"
    path.write_text("{% for turn in messages %}[" + content + "]{% endfor %}", encoding="utf-8-sig")
    family = load_family(ModelSettings(model=str(tiny_checkpoint("idefics3")), chat_template=path))
    tokenizer = load_tokenizer(family)
    chat = job_of([{"role": "user", "content": [{"type": "text", "text": "Hi"}, image_part(1)]}]).chat
    token_ids, _ = PromptRenderer(family, tokenizer).render(chat)
    (span,) = find_spans(token_ids, family.span_start_id)
    assert b"".join(map(tokenizer.token_bytes, token_ids[: span.begin] + token_ids[span.end :])) == b"[Hi\n]"


@pytest.mark.parametrize(
    ("text", "cause"), [(None, "cannot read .*own.jinja"), ("{% for %}", "own.jinja is broken")]
)
def test_a_bad_template_file_is_named(tmp_path, text, cause):
    path = tmp_path / "own.jinja"
    if text:
        path.write_text(text)
    with pytest.raises(ConfigError, match=cause):
        model_facts(load_family(ModelSettings(model=str(tiny_checkpoint("idefics3")), chat_template=path)))


@pytest.mark.parametrize(
    "mention", ["{# <think> #}", "Never write <think> tags.", "{{ ''.split('</think>')[0] }}"]
)
def test_a_template_that_only_mentions_the_tags_is_no_thinking_one(mention):
    side = text_side(mention + template())
    assert not model_facts(side.family).thinks
    assert side.prompt(reasoning_effort="none") == side.prompt()
    assert side.plan(reasoning_effort="high")[0].ignored_fields == ["reasoning_effort"]
    assert "a</think>b" in side.prompt([QUESTION, {"role": "assistant", "content": "a</think>b"}, QUESTION])


def test_an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes():
    side = text_side(
        "{% if reasoning_effort is defined and reasoning_effort not in ['low', 'medium', 'xhigh'] %}"
        "{{ raise_exception('unknown effort') }}{% endif %}[{{ reasoning_effort }}]"
        + template(thinking="always")
    )
    for asked, level in {
        "none": "",
        "minimal": "low",
        "medium": "medium",
        "high": "xhigh",
        "max": "xhigh",
    }.items():
        for fields in ({"reasoning_effort": asked}, {"reasoning": {"effort": asked}}):
            assert side.prompt(**fields).startswith(f"[{level}]")
        assert side.prompt(chat_template_kwargs={"reasoning_effort": asked}).startswith(f"[{level}]")
    assert side.prompt(reasoning_effort="none").endswith("</think>\n\n")
    assert side.plan(reasoning_effort="high")[0].ignored_fields == ["reasoning_effort"]


@pytest.mark.parametrize("is_tiktoken", [True, False])
def test_a_grammar_takes_grounding_tags_for_text(tmp_path, is_tiktoken):
    tags = ["<think>", "<|box_start|>", "<|box_end|>", "<tool_call>"]
    folder = tiny_checkpoint("qwen_vl") if is_tiktoken else tagged_model(tmp_path / "model", tags=tags)
    family = load_family(ModelSettings(model=str(folder)))
    tokenizer = load_tokenizer(family)
    tag_ids = {ids[0] for tag in family.text_tags if len(ids := tokenizer.encode_text(tag)) == 1}
    for source in ("start: /(?s:.*)/", 'start: %json {"type": "string"}'):
        grammar = Grammar.from_source(source, grammar_tokenizer(tokenizer), "tools")
        grammar.accept(*tokenizer.encode_text('"'))
        allowed = set(allowed_ids(grammar).tolist())
        assert tag_ids and tag_ids <= allowed
        assert not allowed & {token.id for token in tokenizer.control_tokens.values()} - family.stop_token_ids
