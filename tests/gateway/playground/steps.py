"""What a person does on the page."""

import base64

from playwright.sync_api import expect

from tests.gateway.calls import file_of, picture

CAT, DOG = (file_of(picture(seed, (320, 200))) for seed in (50, 51))
MARKUP = "<img src=x onerror=alert(1)>"


def button(place, name):
    return place.get_by_role("button", name=name, exact=True)


def started(page):
    """The body is inert until the chat is restored. That stops a person, but not a script that types."""
    body = page.locator("body:not([inert])")
    body.wait_for()
    return body


def message(page):
    return started(page).get_by_label("Message")


def attach(page, name, data, kind="image/png"):
    count = started(page).locator("#attachments li").count()
    page.locator("#picker").set_input_files({"name": name, "mimeType": kind, "buffer": data})
    expect(page.locator("#attachments li")).to_have_count(count + 1)


def hand_over(page, kind, name, data):
    """Drops or pastes a file."""
    script = """([kind, name, text]) => {
        const data = new DataTransfer();
        const bytes = Uint8Array.from(atob(text), (character) => character.charCodeAt(0));
        data.items.add(new File([bytes], name, {type: "image/png"}));
        dispatchEvent(kind === "drop" ? new DragEvent(kind, {dataTransfer: data})
                                      : new ClipboardEvent(kind, {clipboardData: data}));
    }"""
    started(page)
    page.evaluate(script, [kind, name, base64.b64encode(data).decode()])


def send(page, text):
    """By keyboard. Returns once the question is on the screen."""
    message(page).fill(text)
    message(page).press("Enter")
    expect(page.locator(".question").last.locator("p")).to_have_text(text)


def ended(page):
    """The last answer, once it has ended."""
    answer = page.locator(".answer").last
    expect(answer.locator(".actions")).to_be_visible()
    return answer


def exchange(page, models, question, answer="Yes.", **usage):
    """The job that the question became."""
    send(page, question)
    asked = models.next()
    asked.finish(answer, **usage)
    expect(ended(page).locator(".timeline")).to_be_visible()
    return asked


def copied(page, label):
    page.evaluate("navigator.clipboard.writeText('')")
    ended(page).get_by_role("button", name=label).click()
    read = """async () => {
        for (let tries = 0; tries < 600; tries++) {
            const text = await navigator.clipboard.readText();
            if (text) return text;
            await new Promise((resolve) => setTimeout(resolve, 50));
        }
    }"""
    return page.evaluate(read)
