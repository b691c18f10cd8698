"""What is on the screen is what the model gets, and nothing typed is lost."""

import base64

import pytest
from playwright.sync_api import expect

from intarsia.v1.common_pb2 import DETAIL_LOW
from testbed.redis_server import wait_until
from testbed.videos import numbered_video
from tests.gateway.playground.steps import CAT, DOG, attach, button, ended, exchange, hand_over, message, send
from tests.media.samples import FORMATS, quadrants, save

pytestmark = pytest.mark.slow


def stored_files(page, count):
    """Their bytes, once the browser has that many. A file is shown before it is stored."""
    read = """async () => {
        const result = (request) => new Promise((done) => (request.onsuccess = () => done(request.result)));
        const database = await result(indexedDB.open("intarsia-playground"));
        const records = await result(database.transaction("files").objectStore("files").getAll());
        database.close();
        return Promise.all(records.map(async ({blob}) => [...new Uint8Array(await blob.arrayBuffer())]));
    }"""
    return wait_until(lambda: len(files := page.evaluate(read)) == count and files, what="the files")


def test_a_question_stopped_before_its_first_word_stays_in_the_next_request(page, models):
    attach(page, "cat.png", CAT)
    send(page, "What is it?")
    first = models.next()
    button(page, "Stop").click()
    expect(ended(page)).to_contain_text("Stopped")
    expect(message(page)).to_be_focused()
    expect(button(page, "Copy answer")).to_be_hidden()
    assert first.cancelled.wait(30)

    send(page, "Well?")
    second = models.next()
    assert second.chat == [("user", CAT, "What is it?"), ("user", "Well?")]
    second.say("Half a")
    expect(page.locator(".output").last).to_have_text("Half a")
    button(page, "Stop").press("Enter")
    expect(message(page)).to_be_focused()
    assert exchange(page, models, "Go on.").chat[2:] == [("assistant", "Half a"), ("user", "Go on.")]


def test_a_double_click_sends_once_and_stops_nothing(page, models):
    attach(page, "cat.png", CAT)
    message(page).fill("What is it?")
    button(page, "Send").dblclick(delay=30)
    asked = models.next()
    message(page).fill("Too soon")
    message(page).press("Enter")
    expect(page.locator("#notice")).to_contain_text("still being written")
    button(page, "Stop").focus()
    asked.finish("A cat.")
    expect(ended(page).locator(".output")).to_have_text("A cat.")
    expect(page.locator("#notice")).to_be_hidden()
    expect(page.locator(".question")).to_have_count(1)
    expect(message(page)).to_have_value("Too soon")
    expect(message(page)).to_be_focused()


def test_a_typed_link_is_sent_and_a_wrong_one_holds_the_question_back(page, models, scripted_stack):
    url = f"{scripted_stack.base_url}/cat.png"  # which scripted workers do not fetch
    button(page, "Link").press("Enter")
    page.keyboard.type("cat.png")
    message(page).fill("What is it?")
    message(page).press("Enter")
    expect(page.locator("#notice")).to_contain_text("A link starts with")
    expect(page.locator("#link")).to_have_value("cat.png")
    expect(page.locator("#link")).to_be_focused()
    page.locator("#link").fill(url)
    expect(page.locator("#notice")).to_be_hidden()
    assert exchange(page, models, "What is it?").chat == [("user", url, "What is it?")]
    button(page, "Link").click()
    page.locator("#link").fill("data:image/png;base64," + base64.b64encode(DOG).decode())
    assert exchange(page, models, "And this?").chat[-1] == ("user", DOG, "And this?")
    button(page, "Link").click()
    page.locator("#link").fill(f"{scripted_stack.base_url}/report.PDF?a=b")
    assert exchange(page, models, "Read it.").job.chat.messages[-1].parts[0].image.pages == "1"
    expect(page.locator(".question").last).to_contain_text("Page 1")


def test_a_failure_while_typing_loses_neither_question_and_retry_asks_again(page, models):
    attach(page, "cat.png", CAT)
    send(page, "First")
    asked = models.next()
    attach(page, "dog.png", DOG)
    message(page).fill("Second")
    asked.fail("it broke")
    expect(ended(page).get_by_role("alert")).to_have_text("It broke")
    expect(button(page, "Copy answer")).to_be_hidden()
    button(page, "Retry").press("Enter")
    again = models.next()
    assert again.chat == [("user", CAT, "First")]
    again.finish("A cat.")
    expect(ended(page).get_by_role("alert")).to_be_hidden()
    page.keyboard.press("Enter")
    assert models.next().chat == [("user", CAT, "First"), ("assistant", "A cat."), ("user", DOG, "Second")]


def test_pasting_dropping_and_suggestions_add_to_what_was_typed(page, models):
    message(page).fill("Mine. ")
    copy = """async (text) => {
        const picture = new Blob([Uint8Array.from(atob(text), (c) => c.charCodeAt(0))], {type: "image/png"});
        const words = new Blob(["Pasted."], {type: "text/plain"});
        await navigator.clipboard.write([new ClipboardItem({"image/png": picture, "text/plain": words})]);
    }"""
    page.evaluate(copy, base64.b64encode(CAT).decode())
    page.keyboard.press("ControlOrMeta+V")
    expect(page.locator("#attachments img")).to_be_visible()
    expect(message(page)).to_have_value("Mine. Pasted.")
    hand_over(page, "drop", "dog.png", DOG)
    expect(page.get_by_alt_text("dog.png")).to_be_visible()
    button(page, "Describe this image.").click()
    expect(message(page)).to_have_value("Mine. Pasted.\nDescribe this image.")
    message(page).clear()
    button(page, "What does the text say?").click()
    [(_, pasted, dropped, text)] = models.next().chat
    assert (pasted[:4], dropped, text) == (b"\x89PNG", DOG, "What does the text say?")


def test_a_reload_keeps_the_chat_the_draft_their_files_and_the_settings(page, models):
    page.get_by_label("Model").select_option("org/tags")
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Low").check()
    attach(page, "cat.png", CAT)
    send(page, "First")
    models.next().say("Half a")
    expect(page.locator(".output")).to_have_text("Half a")
    attach(page, "dog.png", DOG)
    button(page, "Link").click()
    page.keyboard.type("http://unfinis")
    message(page).fill("Second")
    stored_files(page, 2)
    page.reload()
    expect(ended(page)).to_contain_text("Stopped by a reload")
    for name in ("cat.png", "dog.png"):
        expect(page.get_by_alt_text(name, exact=True)).to_be_visible()
    expect(page.get_by_label("Model")).to_have_value("org/tags")
    expect(page.locator("#link")).to_have_value("http://unfinis")
    page.locator("#link").clear()
    message(page).press("Enter")
    asked = models.next()
    earlier = [("system", "Be brief."), ("user", CAT, "First"), ("assistant", "Half a")]
    assert (asked.job.model, asked.chat) == ("org/tags", [*earlier, ("user", DOG, "Second")])
    assert asked.job.chat.messages[1].parts[0].image.detail == DETAIL_LOW


def test_a_file_that_the_browser_has_dropped_is_never_left_out_in_silence(page, models):
    attach(page, "cat.png", CAT)
    exchange(page, models, "First")
    stored_files(page, 1)
    page.evaluate("void indexedDB.deleteDatabase('intarsia-playground')")
    page.reload()
    send(page, "Second")
    expect(ended(page).get_by_role("alert")).to_contain_text("cat.png: the browser no longer has this file")


def test_a_stored_file_cannot_be_read_without_its_tab(page, models):
    attach(page, "cat.png", CAT)
    exchange(page, models, "First")
    [stored] = stored_files(page, 1)
    assert len(stored) >= len(CAT) and b"PNG" not in bytes(stored[:8]) and CAT[-24:] not in bytes(stored)


def test_an_edit_replaces_what_follows_keeps_the_draft_and_can_be_undone(page, models):
    attach(page, "cat.png", CAT)
    exchange(page, models, "First", "One.")
    exchange(page, models, "Second", "Two.")
    message(page).fill("Draft")
    button(page, "Edit").first.press("Enter")
    expect(message(page)).to_have_value("First")
    message(page).fill("Changed")
    page.keyboard.press("Escape")
    expect(message(page)).to_have_value("Draft")
    button(page, "Edit").first.click()
    expect(message(page)).to_have_value("First")
    attach(page, "dog.png", DOG)
    assert exchange(page, models, "Changed", "Other.").chat == [("user", CAT, DOG, "Changed")]
    expect(page.locator(".output")).to_have_text(["Other."])
    expect(message(page)).to_have_value("Draft")
    button(page, "Undo").click()
    expect(page.locator(".output")).to_have_text(["One.", "Two."])
    button(page.locator(".question").last, "Remove").click()
    chat = exchange(page, models, "Third").chat
    assert chat == [("user", CAT, "First"), ("assistant", "One."), ("user", "Third")]


def test_new_chat_clears_errors_keeps_the_draft_and_can_be_undone(page, models):
    attach(page, "cat.png", CAT)
    send(page, "First")
    models.next().fail("it broke")
    ended(page)
    page.get_by_label("JSON schema").fill("{")
    message(page).fill("Draft")
    message(page).press("Enter")
    expect(page.locator("#notice")).to_contain_text("The schema is not valid JSON")
    expect(page.get_by_label("JSON schema")).to_be_focused()
    page.get_by_label("JSON schema").clear()
    expect(page.locator("#notice")).to_be_hidden()
    button(page, "New chat").dblclick()
    expect(page.get_by_role("alert")).to_have_count(0)
    expect(message(page)).to_have_value("Draft")
    page.reload()
    button(page, "Undo").click()
    expect(page.get_by_alt_text("cat.png", exact=True)).to_be_visible()
    button(page, "Redo").click()
    page.get_by_label("Max tokens").fill("0")
    message(page).press("Enter")
    expect(page.locator("#notice")).to_contain_text("Max tokens")
    page.get_by_label("Max tokens").fill("5")
    assert exchange(page, models, "Draft").chat == [("user", "Draft")]


def test_files_past_a_limit_are_refused_before_any_upload(page, models, tmp_path):
    sizes = {"huge.png": 80 * 2**20, "empty.png": 0, "large.png": 51 * 2**20}
    for name, size in sizes.items():
        with (tmp_path / name).open("wb") as file:
            file.write(CAT)
            file.truncate(size)
    uploads = []
    page.on("request", lambda request: request.method == "POST" and uploads.append(request.url))
    page.locator("#picker").set_input_files([tmp_path / name for name in (*sizes, "large.png")])
    expect(page.locator("#notice")).to_contain_text("huge.png was not attached: the file has 80 MiB, and the")
    expect(page.locator("#notice")).to_contain_text("empty.png was not attached: the file is empty")
    expect(page.locator("#attachments .name")).to_have_text(["large.png", "large.png (2)"])
    send(page, "Both")
    expect(ended(page).get_by_role("alert")).to_contain_text("102 MiB together, and 100 MiB fit")
    assert not uploads


def test_a_file_that_is_no_picture_is_refused_as_it_is_attached(page, models):
    hand_over(page, "drop", "notes.png", b"Buy milk.")
    expect(page.locator("#notice")).to_contain_text("notes.png was not attached: it is not a picture")
    for count, kind in enumerate(FORMATS, 1):
        hand_over(page, "drop", kind, save(quadrants(), kind))
        expect(page.locator("#attachments .name")).to_have_text(FORMATS[:count])
    hand_over(page, "drop", "clip.png", numbered_video(2))
    parts = exchange(page, models, "What?").job.chat.messages[0].parts
    assert [part.image.is_video for part in parts[-3:-1]] == [False, True]


def test_undo_outlasts_further_retries_and_removals(page, models):
    for number in "123":
        exchange(page, models, number, f"Answer {number}")
    button(page.locator(".question").last, "Remove").click()
    for text in ("Again", "Once more"):
        button(page, "Retry").first.click()
        models.next().finish(text)
        expect(page.locator(".output")).to_have_text([text])
        ended(page)
    for name, count in (("Undo", 2), ("Undo", 3), ("Redo", 2)):
        button(page, name).press("Enter")
        expect(page.locator(".output")).to_have_text([f"Answer {n + 1}" for n in range(count)])


def test_cancel_restores_the_question_and_new_chat_keeps_what_an_edit_added(page, models):
    exchange(page, models, "First")
    button(page, "Edit").click()
    message(page).fill("Mistake")
    button(page, "Cancel").click()
    button(page, "Edit").click()
    expect(message(page)).to_have_value("First")
    message(page).fill("Long work")
    attach(page, "dog.png", DOG)
    button(page, "New chat").click()
    expect(message(page)).to_have_value("Long work")
    message(page).press("Enter")
    assert models.next().chat == [("user", DOG, "Long work")]


def test_a_page_model_gets_its_own_prompt_and_an_answer_of_bare_tags_is_called_empty(page, models):
    page.get_by_label("Model").select_option("org/pages")
    attach(page, "page.png", CAT)
    button(page, "Send").click()
    asked = models.next()
    assert asked.chat == [("user", CAT, "Convert this page to docling.")]
    expect(page.locator(".question p")).to_have_text("Convert this page to docling.")
    asked.finish("<doctag><text><loc_1><loc_1><loc_99><loc_99></text></doctag>")
    expect(ended(page)).to_contain_text("The answer was empty")
