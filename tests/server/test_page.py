"""The chat page, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from checks import SMOLLM, assert_idle
from serving import saying, serving
from warmline.server.guard import Access

MARKUP = "<img src=x onerror=\"document.title='run'\"> <b>bold</b> stays text."


@pytest.fixture
def page():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not chromium:
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium).new_page()


def test_a_chat_from_key_to_deletion(page, tmp_path):
    def send(text):
        page.get_by_label("Message").fill(text)
        page.get_by_label("Message").press("Enter")

    expect.set_options(timeout=30_000)
    with serving(SMOLLM, Access("secret"), disk_cache_bytes=0) as server:
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(server.url)
        page.get_by_label("API key").fill("secret")
        page.get_by_text("Use key").click()
        expect(page.get_by_label("Model")).to_have_value("base")

        with saying(server, MARKUP):
            send("<i>Show</i> me markup")
            expect(page.locator(".assistant .content")).to_have_text(MARKUP)
            expect(page.locator("#send")).to_be_visible()
        assert page.locator("#messages img, #messages b, i").count() == 0
        with saying(server, "The second answer is a little longer than the first."):
            send("And again")
            expect(page.locator(".figures").last).to_contain_text("tokens/s")
            expect(page.locator("#send")).to_be_visible()
        assert "· 0 of" not in page.locator(".figures").last.inner_text()

        with saying(server, "on and " * 3000):
            send("Go on for ever")
            expect(page.locator(".assistant .content").last).to_contain_text("on and")
            page.locator("#stop").click()
            assert_idle(server)
        expect(page.locator(".figures").last).to_contain_text("Stopped")
        page.screenshot(path=tmp_path / "page.png")

        page.reload()
        expect(page.locator("article")).to_have_count(4)
        page.get_by_text("Undo turn").click()
        expect(page.locator("article")).to_have_count(2)
        page.on("dialog", lambda dialog: dialog.accept())
        page.get_by_text("Delete").click()
        expect(page.locator("article")).to_have_count(0)
        assert all(url.startswith(server.url) for url in requested)
