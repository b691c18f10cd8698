"""The playground in a real browser."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.gateway.calls import (
    ENDLESS,
    answer,
    chat,
    data_url,
    file_of,
    held_origin,
    image_part,
    picture,
    user,
    wait_for_job,
)

pytestmark = pytest.mark.slow

MARKUP = "<img src=x onerror=alert(1)>"
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*QUIET, "--no-proxy-server"])


@pytest.fixture
def page(browser, tiny_stack):
    """Fails its test on a script error, or on a request to anywhere but the gateway."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda r: r.url.startswith((tiny_stack.base_url, "data:")) or faults.append(r.url))
        page.goto(tiny_stack.base_url)
        expect(page.get_by_role("status")).to_have_text("Ready")
        page.get_by_label("Max tokens").fill("12")
        yield page
        assert not faults


def ask(page, question):
    """Sends by keyboard, and returns the answer's element once it has ended."""
    count = page.locator(".answer").count()
    page.get_by_label("Message").fill(question)
    page.keyboard.press("Enter")
    reply = page.locator(".answer").nth(count)
    expect(reply.locator(".actions")).to_be_visible()
    return reply


def test_an_uploaded_image_gets_its_answer_and_a_timeline_and_the_copied_requests_run(page, http, tmp_path):
    file = tmp_path / "it's $HOME `a`.png"
    picture(50).save(file)
    question = 'What is "$this" `thing` \\ for?\nJSON'
    page.locator("#picker").set_input_files(file)
    expect(page.get_by_alt_text(file.name)).to_be_visible()
    reply = ask(page, question)
    request = chat(image_part(file.read_bytes()), question, max_tokens=12)
    expected = answer(http, request)
    assert reply.locator(".output").text_content() == expected.lstrip()
    for label in ("Queue", "Fetch", "Encode", "Prefill", "Decode", "decoder: openvino"):
        expect(reply.locator(".timeline")).to_contain_text(label)

    def run_copy(button, *command):
        reply.get_by_role("button", name=button).click()
        program = page.evaluate("navigator.clipboard.readText()")
        environment = os.environ | {"no_proxy": "127.0.0.1", "PYTHONUTF8": "1"}
        return subprocess.check_output([*command, program], cwd=tmp_path, env=environment).decode()

    assert run_copy("Copy as Python", sys.executable, "-c") == f"{expected}\n"
    if shutil.which("curl"):
        assert (
            json.loads(run_copy("Copy as curl", "sh", "-c"))["choices"][0]["message"]["content"] == expected
        )

    second = ask(page, "And then?")
    history = [*request["messages"], {"role": "assistant", "content": expected}, user("And then?")]
    assert second.locator(".output").text_content() == answer(http, request | {"messages": history}).lstrip()
    expect(second.locator(".timeline")).to_contain_text("Cache hit")


def test_markup_in_names_questions_answers_and_errors_is_shown_as_text(page):
    page.locator("#picker").set_input_files({"name": MARKUP, "mimeType": "text/plain", "buffer": b"text"})
    expect(page.locator("#attachments")).to_have_text(MARKUP)
    expect(ask(page, MARKUP).get_by_role("alert")).to_contain_text("image 1")
    page.get_by_role("button", name=f"Remove {MARKUP}").click()  # a failed message returns to the composer
    page.get_by_label("Max tokens").fill("100")
    page.get_by_label("JSON schema").fill(json.dumps({"const": MARKUP}))
    expect(ask(page, MARKUP).locator(".output")).to_have_text(json.dumps(MARKUP))
    assert page.locator("img[src=x]").count() == 0


def test_images_are_dropped_pasted_and_linked_and_escape_stops_the_job(page, http):
    hand_over = """([kind, text]) => {
        const data = new DataTransfer();
        const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
        data.items.add(new File([bytes], kind, {type: "image/png"}));
        dispatchEvent(kind === "drop" ? new DragEvent(kind, {dataTransfer: data})
                                      : new ClipboardEvent(kind, {clipboardData: data}));
    }"""
    image = file_of(picture(51))
    for kind in ("drop", "paste"):
        page.evaluate(hand_over, [kind, data_url(image).partition(",")[2]])
        expect(page.get_by_alt_text(kind)).to_be_visible()
    with held_origin(image) as origin:
        origin.release.set()
        page.get_by_role("button", name="Link").press("Enter")
        page.keyboard.type(origin.url + "\n")
        expect(page.locator("#attachments li")).to_have_count(3)
        endless = {"max_completion_tokens": None, **ENDLESS}
        page.route("**/completions", lambda r: r.continue_(post_data=r.request.post_data_json | endless))
        page.get_by_label("Message").fill("Go on for ever.")
        with page.expect_response("**/chat/completions") as sent:
            page.keyboard.press("Enter")
        expect(page.locator(".answer[aria-busy] .output")).not_to_be_empty()
    page.keyboard.press("Escape")
    expect(page.locator(".ending")).to_have_text("Stopped")
    job = wait_for_job(http, sent.value.headers["x-request-id"], "cancelled", "completed")
    assert (job["status"], job["usage"]["prompt_tokens_details"]["image_tokens"]) == ("cancelled", 48)


def test_a_phone_sized_page_fits_and_asks_for_the_api_key(browser, lone_gateway):
    with browser.new_context(viewport={"width": 360, "height": 700}) as context:
        page = context.new_page()
        page.goto(lone_gateway(api_key="secret").base_url)
        expect(page.get_by_role("status")).to_have_text("Needs an API key")
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Tab")
        expect(page.get_by_role("status")).to_have_text("Waiting for encoder and worker")
        assert page.evaluate("document.documentElement.scrollWidth") == 360
