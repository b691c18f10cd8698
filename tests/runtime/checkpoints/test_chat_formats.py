"""The templates for GGUF files that have none write what the models' published templates write."""

import shutil
import tempfile
from functools import cache
from pathlib import Path

import pytest

from intarsia_runtime.checkpoints.gguf.templates import format_template
from intarsia_runtime.tokenizers import load_tokenizer
from intarsia_worker.text.renderer import PromptRenderer
from testbed.gguf_files import llama_cpp
from testbed.tiny_models import tiny_checkpoint
from tests.runtime.models.helpers import open_model
from tests.support.tool_models import call, published_template, tool
from tests.worker.text.answers import TextSide, job_of, text_side

_folders = tempfile.TemporaryDirectory()
PHOTO = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
SYSTEM, QUESTION = {"role": "system", "content": "Be brief."}, {"role": "user", "content": " Why? "}
STOP = {"type": "object", "properties": {"at": {"type": "string", "enum": ["a", "b"]}}, "required": ["at"]}
TOOLS = [
    tool("book", city={"type": "string", "description": "Where."}, stops={"type": "array", "items": STOP}),
    tool("note", days={"type": "integer", "minimum": 1, "nullable": True}, last=STOP),
]
CALLS = [call("book", stops=[{"at": "a"}], city="é\n"), call("note", days=3)]
CALLED = [
    QUESTION,
    {"role": "assistant", "reasoning_content": "So.", "tool_calls": CALLS},
    *({"role": "tool", "tool_call_id": each["id"], "content": "done"} for each in CALLS),
]
ANSWER = {"role": "assistant", "content": "A cat.", "reasoning_content": "Well."}
CHATS = [
    {"messages": [QUESTION]},
    {"messages": [SYSTEM, {"role": "user", "content": [PHOTO, {"type": "text", "text": "This"}]}]},
    {"messages": [SYSTEM, QUESTION, ANSWER, QUESTION]},
]
CHATS_WITH_TOOLS = [
    {"messages": messages, "tools": TOOLS}
    for messages in ([SYSTEM, QUESTION], CALLED, [*CALLED, ANSWER, QUESTION])
]


@cache
def gemma_side(name, source):
    folder = shutil.copytree(tiny_checkpoint(name), Path(tempfile.mkdtemp(dir=_folders.name)) / "model")
    (folder / "chat_template.jinja").write_text(source)
    family = open_model(folder)
    return TextSide(family, tokenizer := load_tokenizer(family), PromptRenderer(family, tokenizer))


def from_llama_cpp(name):
    return (llama_cpp() / "models" / "templates" / f"{name}.jinja").read_text()


def assert_alike(ours, theirs, chats):
    for chat in chats:
        for effort in ({}, {"reasoning_effort": "none"}, {"reasoning_effort": "high"}):
            assert ours.prompt(**chat, **effort) == theirs.prompt(**chat, **effort)
    assert ours.renderer.template.thinks == theirs.renderer.template.thinks
    if "tools" in chats[-1]:
        assert ours.renderer.template.tool_support.format == theirs.renderer.template.tool_support.format
        assert ours.renderer.template.tool_support.writes_calls


def test_qwen_2():
    theirs = text_side(published_template("qwen2.5-vl-3b/chat_template.json"))
    assert_alike(text_side(format_template("qwen2", "")), theirs, CHATS)


def test_qwen3_vl():
    theirs = text_side(published_template("qwen3-vl-4b/chat_template.json"))
    assert_alike(text_side(format_template("qwen3-vl-instruct", "")), theirs, CHATS + CHATS_WITH_TOOLS)


def test_qwen3_vl_that_thinks_is_qwen3_with_its_thought_opened():
    ours, theirs = (
        text_side(format_template("qwen3-vl-thinking", "")),
        text_side(from_llama_cpp("Qwen-Qwen3-0.6B")),
    )
    for chat in (CHATS[2], *CHATS_WITH_TOOLS):
        assert ours.prompt(**chat) == theirs.prompt(**chat) + "<think>\n"
    assert ours.renderer.template.thinks and ours.renderer.template.tool_support.writes_calls


def test_qwen3_5():
    theirs = text_side(from_llama_cpp("Qwen3.5-4B"))
    assert_alike(text_side(format_template("qwen3.5", "")), theirs, CHATS + CHATS_WITH_TOOLS)


def test_gemma_4():
    theirs = gemma_side("gemma4", from_llama_cpp("google-gemma-4-31B-it"))
    assert theirs.prompt([SYSTEM, QUESTION]).startswith(
        "<s><|turn>system\nBe brief.<turn|>\n<|turn>user\nWhy?<"
    )
    assert_alike(gemma_side("gemma4", format_template("gemma4-large", "")), theirs, CHATS + CHATS_WITH_TOOLS)


@pytest.mark.parametrize("is_published", [True, False])
def test_gemma_4_goes_on_from_an_agents_remark_and_from_an_image_in_a_result(is_published):
    source = from_llama_cpp("google-gemma-4-31B-it") if is_published else format_template("gemma4-large", "")
    side, (question, calling, first, second) = gemma_side("gemma4", source), CALLED
    prompt = side.prompt([question, calling | {"content": "I will look."}, first, second], tools=TOOLS)
    assert "I will look." in prompt.partition("<|tool_call>")[0] and prompt.endswith("<tool_response|>")
    chat = job_of([question, calling, first | {"content": [PHOTO]}, second], tools=TOOLS).chat
    token_ids, sources = side.renderer.render(chat)
    assert len(sources) == token_ids.count(side.family.span_start_id) == 1


@pytest.mark.parametrize("name", ["gemma3", "gemma3_text"])
def test_gemma_3_begins_the_first_turn_with_the_system_message(name):
    assert gemma_side(name, format_template("gemma3", "")).prompt([SYSTEM, QUESTION, ANSWER, QUESTION]) == (
        "<s><start_of_turn>user\nBe brief.\n\nWhy?<end_of_turn>\n<start_of_turn>model\nA cat.<end_of_turn>\n"
        "<start_of_turn>user\nWhy?<end_of_turn>\n<start_of_turn>model\n"
    )
