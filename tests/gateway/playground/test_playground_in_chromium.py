"""The playground on real stacks: copied requests, errors about files, keys and outages."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect

from tests.gateway.calls import ENDLESS, answer, chat, complete, held_origin, image_part, user, wait_for_job
from tests.gateway.playground.scripted_models import ScriptedModels
from tests.gateway.playground.steps import (
    CAT,
    DOG,
    MARKUP,
    attach,
    button,
    copied,
    ended,
    hand_over,
    message,
    send,
)
from tests.support.browser import PHONE, small_targets, watched_page

pytestmark = pytest.mark.slow


@pytest.fixture
def page(browser, tiny_stack):
    with watched_page(browser, tiny_stack.base_url) as page:
        page.goto(tiny_stack.base_url)
        expect(page.get_by_role("status")).to_have_text("Ready")
        page.get_by_label("Max tokens").fill("12")
        yield page


def test_files_get_their_answer_and_a_timeline_and_the_copied_requests_run(page, http, tmp_path):
    files = {"it's $HOME `a`.png": CAT, "a/same.png": CAT, "b/same.png": DOG}
    for count, (name, data) in enumerate(files.items(), 1):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(data)
        page.locator("#picker").set_input_files(tmp_path / name)
        expect(page.locator("#attachments li")).to_have_count(count)
    question = 'What is "$this" `thing` \\ for?\nJSON'
    send(page, question)
    request = chat(*map(image_part, files.values()), question, max_tokens=12)
    expected = answer(http, request)
    for label in ("Queue", "Fetch", "Prefill", "Decode", "decoder: native"):
        expect(ended(page).locator(".timeline")).to_contain_text(label)
    assert not small_targets(page, 32)

    def run_copy(label, *command):
        environment = os.environ | {"no_proxy": "127.0.0.1", "PYTHONUTF8": "1"}
        program = copied(page, label)
        assert "$HOME" in program  # the file with a name of its own is read from the disk
        return subprocess.check_output([*command, program], cwd=tmp_path, env=environment).decode()

    assert copied(page, "Copy answer") == expected.lstrip()
    assert run_copy("Copy as Python", sys.executable, "-c") == f"{expected}\n"
    if shutil.which("curl"):
        reply = json.loads(run_copy("Copy as curl", "sh", "-c"))
        assert reply["choices"][0]["message"]["content"] == expected

    send(page, "And then?")
    history = [*request["messages"], {"role": "assistant", "content": expected}, user("And then?")]
    expect(ended(page).locator(".timeline")).to_contain_text("Cache hit")
    assert copied(page, "Copy answer") == answer(http, request | {"messages": history}).lstrip()


def test_an_error_names_the_bad_file_which_can_be_left_out(page):
    attach(page, "good.png", CAT)
    send(page, "First")
    ended(page)
    attach(page, MARKUP, CAT[:60])
    attach(page, "fine.png", DOG)
    send(page, "Second")
    expect(ended(page).get_by_role("alert")).to_contain_text(f"{MARKUP}: ")
    send(page, "Third")
    expect(ended(page).get_by_role("alert")).to_contain_text(f"{MARKUP} (in an earlier question): ")
    page.get_by_label("Max tokens").fill("100")
    page.get_by_label("JSON schema").fill(json.dumps({"const": MARKUP}))
    button(ended(page), "Retry without that file").click()
    expect(ended(page).locator(".output")).to_have_text(json.dumps(MARKUP))
    expect(page.locator(".question .name")).to_have_text(["good.png", "fine.png"])
    assert page.locator("img[src=x]").count() == 0


def test_images_are_dropped_pasted_and_linked_and_escape_stops_the_job(page, http):
    for kind in ("drop", "paste"):
        hand_over(page, kind, kind, CAT)
        expect(page.get_by_alt_text(kind)).to_be_visible()
    with held_origin(CAT) as origin:
        origin.release.set()
        button(page, "Link").press("Enter")
        page.keyboard.type(origin.url + "\n")
        expect(page.locator("#attachments li")).to_have_count(3)
        endless = {"max_completion_tokens": None, **ENDLESS}
        page.route("**/completions", lambda r: r.continue_(post_data=r.request.post_data_json | endless))
        with page.expect_response("**/chat/completions") as sent:
            send(page, "Go on for ever.")
        expect(page.locator(".answer[aria-busy] .output")).not_to_be_empty()
    page.keyboard.press("Escape")
    expect(page.locator(".ending")).to_have_text("Stopped")
    job = wait_for_job(http, sent.value.headers["x-request-id"], "cancelled", "completed")
    one_image = complete(http, chat(image_part(CAT), "Hi")).usage.prompt_tokens_details.image_tokens
    assert (job["status"], job["usage"]["prompt_tokens_details"]["image_tokens"]) == (
        "cancelled",
        3 * one_image,
    )


def test_a_phone_says_when_the_key_is_wrong_and_when_the_gateway_is_gone(browser, lone_gateway):
    stack = lone_gateway(api_key="sécret")
    with watched_page(browser, stack.base_url, viewport=PHONE) as page:
        page.goto(stack.base_url)
        status, key = page.get_by_role("status"), page.get_by_label("API key")
        expect(status).to_have_text("Needs an API key")
        key.fill("wr’ong")
        key.press("Enter")
        expect(status).to_have_text("Wrong API key")
        expect(page.get_by_text("does not take this key")).to_be_in_viewport()
        attach(page, "cat.png", CAT)
        attach(page, "dog.png", DOG)
        send(page, "Hello")
        expect(ended(page).get_by_role("alert")).to_have_text(
            "The gateway needs a valid API key. Enter it above."
        )
        expect(ended(page).get_by_role("alert")).to_be_in_viewport()
        expect(page.locator("#settings")).to_be_hidden()
        attach(page, "more.png", CAT)
        button(page, "Settings").click()
        assert not small_targets(page, 40)
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
        page.keyboard.press("Escape")

        key.fill(" “sécret”\u200b")
        expect(page.get_by_text("does not take this key")).to_be_hidden()
        page.evaluate("""() => {
            const problem = document.getElementById("key-problem");
            window.said = "";
            new MutationObserver(() => (said += problem.textContent)).observe(problem, {childList: true});
        }""")
        key.press("Enter")
        expect(status).to_have_text("Waiting for encoder and worker")
        assert not page.evaluate("said")
        expect(page.get_by_role("alert")).to_have_count(0)
        expect(ended(page)).to_contain_text("Not sent: it needed the key")
        message(page).fill("Still here")
        page.reload()
        expect(status).to_have_text("Waiting for encoder and worker")
        expect(key).to_be_hidden()

        stack.gateways[0].kill()
        expect(status).to_have_text("Gateway unreachable")
        button(page, "Retry").click()
        expect(ended(page).get_by_role("alert")).to_contain_text("The gateway cannot be reached.")
        stack.gateways[0].restart()
        expect(status).to_have_text("Waiting for encoder and worker")
        expect(message(page)).to_have_value("Still here")
        expect(page.get_by_role("alert")).to_have_count(0)


def test_a_question_sent_while_the_model_starts_can_be_retried_with_its_own_prompt(browser, lone_gateway):
    stack, prompt = lone_gateway(), "Convert this page to docling."
    with watched_page(browser, stack.base_url) as page:
        page.goto(stack.base_url)
        attach(page, "page.png", CAT)
        button(page, "Send").click()
        expect(ended(page).get_by_role("alert")).to_contain_text("No worker is running")
        with ScriptedModels(stack.settings, {"org/pages": {"page_prompt": prompt}}).running() as models:
            expect(ended(page)).to_contain_text("Not sent: the model was not running")
            expect(page.get_by_role("alert")).to_have_count(0)
            button(page, "Retry").click()
            assert models.next().chat == [("user", CAT, prompt)]
