"""Chromium, for the tests of pages."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 664}
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
PATIENCE_MS = 30_000


@contextmanager
def chromium(*flags):
    """Playwright keeps an event loop running in this thread, so no async test may run meanwhile."""
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=[*QUIET, "--no-proxy-server", *flags])


@contextmanager
def watched_page(browser, origin, **options):
    """Fails on a script's error, or on a request to anywhere but `origin`."""
    options = {"viewport": DESKTOP, "permissions": ["clipboard-read", "clipboard-write"], **options}
    with browser.new_context(**options) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda r: r.url.startswith((origin, "data:", "blob:")) or faults.append(r.url))
        yield page
        assert not faults


def small_targets(page, least):
    """What can be pressed and is under `least` pixels on a side."""
    script = """least => [...document.querySelectorAll("button, summary, select, input")]
        .filter(each => each.checkVisibility() && Math.min(each.offsetWidth, each.offsetHeight) < least)
        .map(each => each.outerHTML)"""
    return page.evaluate(script, least)
