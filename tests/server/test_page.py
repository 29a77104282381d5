"""The chat page, in Chromium."""

import os
import re
import shutil
from contextlib import closing

import pytest
from playwright.sync_api import expect, sync_playwright

from checks import SMOLLM, assert_idle
from serving import saying, serving, serving_config
from tuning import save_adapter
from vision import asked, file_of, picture
from warmline.errors import EngineError
from warmline.runtime.options import Options
from warmline.server.catalog import ServedModel
from warmline.server.guard import Access
from warmline.server.service import ServiceConfig
from warmline.server.users import OPERATOR

MARKUP = "<img src=x onerror=\"document.title='run'\"> <b>bold</b> stays text."
ENDLESS = "on and " * 3000


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    if not (chromium or os.environ.get("CI")):
        pytest.skip("Chromium is not installed")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    state = tmp_path_factory.mktemp("page")
    (state / "weights").symlink_to(Options().cache_dir / "weights")
    with serving(SMOLLM, state_dir=state, disk_cache_bytes=0) as server:
        yield server


@pytest.fixture
def server(shared_server):
    yield shared_server
    for chat in shared_server.http.get("/v1/sessions").json()["data"]:
        shared_server.http.delete(f"/v1/sessions/{chat['id']}")


@pytest.fixture
def page(browser, server):
    permissions = ["clipboard-read", "clipboard-write"]
    with closing(browser.new_context(permissions=permissions)) as context:
        page, problems = context.new_page(), []
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: problems.append(error))
        page.on("request", lambda r: "//127.0.0.1:" in r.url or problems.append(r.url))
        page.goto(server.url)
        expect(page.get_by_label("Model", exact=True)).to_have_value("base")
        yield page
    assert not problems


def box(page):
    return page.get_by_label("Message", exact=True)


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def send(page, text):
    box(page).fill(text)
    box(page).press("Enter")


def exchange(page, server, question, reply):
    before = button(page, "Regenerate").count()
    with saying(server, reply):
        send(page, question)
        expect(button(page, "Regenerate")).to_have_count(before + 1)


def start_endless(page, question):
    send(page, question)
    expect(page.locator(".assistant .content").last).to_contain_text("on and")


def stored(server):
    chats = server.http.get("/v1/sessions").json()["data"]
    sessions = [server.http.get(f"/v1/sessions/{chat['id']}").json() for chat in chats]
    return {each["title"]: [m["content"] for m in each["messages"]] for each in sessions}


def test_markdown_is_rendered_and_markup_stays_text(page, server):
    links = "[a](javascript:alert(1)) ![b](https://example.org/b.png) [c](https://example.org)"
    code = "def f():\n    return '<b>'"
    reply = f"**Hi** {MARKUP}\n\n<script>1</script>\n\n{links}\n\n```python\n{code}\n```"
    exchange(page, server, "  <i>Show</i>\n    me", reply)
    expect(page.locator(".assistant strong")).to_have_text("Hi")
    expect(page.locator(".assistant .content")).to_contain_text(MARKUP)
    expect(page.locator(".assistant .content")).to_contain_text("<script>1</script>")
    expect(page.locator(".hljs-keyword").first).to_have_text("def")
    expect(page.locator(".figures").last).to_contain_text("prompt tokens cached")
    assert page.locator("#messages :is(img, script), b, i, [href^=javascript]").count() == 0
    page.locator(".code-bar button").click()
    assert page.evaluate("navigator.clipboard.readText()") == code
    assert stored(server) == {"<i>Show</i> me": ["  <i>Show</i>\n    me", reply]}


def test_a_turn_in_flight_belongs_to_its_chat(page, server):
    with saying(server, ENDLESS):
        start_endless(page, "Stopped")
        page.locator("#stop").click()
        expect(page.locator(".figures").last).to_have_text("Stopped")
        expect(box(page)).to_be_focused()
        assert_idle(server)

        start_endless(page, "Reloaded")
        expect(page.locator("article")).to_have_count(4)
        box(page).fill("a draft")
        button(page, "New chat").click()
        page.keyboard.type("another")
        expect(page.locator("article")).to_have_count(0)
        page.get_by_role("link", name="Stopped").click()
        expect(page.locator("#stop")).to_be_visible()
        page.reload()
        expect(button(page, "Regenerate")).to_have_count(2)
        assert_idle(server)
    expect(box(page)).to_have_value("a draft")
    (messages,) = stored(server).values()
    assert [text[:6] for text in messages] == ["Stoppe", "on and", "Reload", "on and"]
    button(page, "New chat").click()
    expect(box(page)).to_have_value("another")


def test_nothing_is_lost_when_the_server_fails(page, server):
    with saying(server, ENDLESS):
        start_endless(page, "First")
        box(page).fill("Second")
        page.route("**/v1/**", lambda route: route.abort())
        server._loaded.engine.fail_all(EngineError("it broke"))
        expect(page.locator(".figures").last).to_have_text("Unfinished")
    box(page).press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("can't be reached")
    expect(box(page)).to_have_value("Second")
    page.unroute("**/v1/**")
    button(page, "Try again").click()
    expect(page.locator(".figures").last).to_have_text("Stopped")
    assert stored(server)["First"][1].startswith("on and")
    expect(box(page)).to_have_value("Second")


def test_a_refused_first_message_leaves_no_chat(page, server):
    send(page, "word " * 20_000)
    expect(page.get_by_role("alert")).to_contain_text("too long")
    expect(box(page)).to_have_value("word " * 20_000)
    assert stored(server) == {}


def test_undo_takes_only_the_turn_on_screen(page, server):
    for number in "123":
        exchange(page, server, f"Q{number}", f"A{number}")
    button(page, "Undo turn").dblclick()
    expect(box(page)).to_have_value("Q3")
    assert stored(server) == {"Q1": ["Q1", "A1", "Q2", "A2"]}

    unseen = [{"role": "user", "content": "Q4"}, {"role": "assistant", "content": "A4"}]
    server.http.patch(f"/v1/sessions/{page.url.split('#')[1]}", json={"append": unseen})
    button(page, "Undo turn").click()
    expect(page.get_by_role("alert")).to_contain_text("changed elsewhere")
    expect(page.locator("article")).to_have_count(6)


def test_edits_are_forks_and_chats_can_be_told_apart(page, server):
    exchange(page, server, "Question", "Grüße")
    first = page.url
    with saying(server, "Again"):
        button(page, "Regenerate").click()
        expect(page.locator(".assistant .content")).to_have_text("Again")
        expect(button(page, "Edit")).to_be_visible()
    button(page, "Edit").click()
    expect(box(page)).to_have_value("Question")
    exchange(page, server, "Edited", "Third")
    page.once("dialog", lambda dialog: dialog.accept("Renamed"))
    button(page, "Rename").click()
    expect(page.get_by_role("link", name="Renamed")).to_be_visible()
    assert stored(server) == {
        "Question": ["Question", "Grüße"],
        "Question (2)": ["Question", "Again"],
        "Renamed": ["Edited", "Third"],
    }
    page.get_by_label("Search chats").fill("GRÜSSE")
    expect(page.locator("#sessions a")).to_have_text(["Question"])
    page.goto(first)
    expect(page.locator(".assistant .content")).to_have_text("Grüße")
    page.once("dialog", lambda dialog: dialog.accept())
    button(page, "Delete").click()
    expect(page.locator("article")).to_have_count(0)
    assert "Question" not in stored(server)


def test_settings_and_the_mark_of_a_cut_reply(page, server):
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Most tokens").fill("2")
    page.keyboard.press("Escape")
    exchange(page, server, "Hi", ENDLESS)
    assert stored(server) == {"Hi": ["Be brief.", "Hi", "on and"]}
    page.reload()
    expect(page.locator(".figures").last).to_contain_text("length limit")


def test_on_a_phone(page, server):
    page.set_viewport_size({"width": 360, "height": 640})
    exchange(page, server, "Hi " * 20, "```\n" + "wide " * 30 + "\n```")
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    box(page).fill("line\n" * 6)
    assert box(page).bounding_box()["height"] > 150
    expect(page.locator("nav")).to_be_hidden()
    button(page, "Fork").click()
    button(page, "Chats").click()
    assert page.get_by_role("link", name="(2)").bounding_box()["width"] > 250
    expect(page.get_by_text("(2)", exact=True)).to_be_in_viewport(ratio=0.9)
    page.keyboard.press("Escape")
    expect(box(page)).to_be_focused()
    button(page, "Settings").click()
    expect(button(page, "Done")).to_be_in_viewport(ratio=0.9)


def test_an_address_that_names_no_chat(page, server):
    page.goto(f"{server.url}/#50%")
    expect(page.get_by_role("alert")).to_contain_text("never was")


def test_a_chat_opens_with_its_own_model_in_another_browser(page, llama, state):
    options = Options(state_dir=state, threads=1)
    models = [ServedModel(str(llama), [name], options) for name in ("first", "second")]
    with serving_config(ServiceConfig(models, options)) as server:
        server.http.post("/v1/sessions", json={"id": "a+b&c"})
        turn = {"model": "second", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        server.http.post("/v1/chat/completions", json=turn | {"session_id": "a+b&c"})
        page.goto(f"{server.url}/#a+b&c")
        expect(page.get_by_label("Model", exact=True)).to_have_value("second")


def test_a_key_an_adapter_and_reasoning(page, llama, state, tmp_path):
    adapter = save_adapter(llama, tmp_path / "pirate")
    template = "{% for m in messages %}{{ m.content.split('</think>')[-1] }}|{% endfor %}<think>"
    options = {"lora_modules": {"pirate": adapter}, "chat_template": template, "state_dir": state}
    with serving(llama, Access({"se-cret": OPERATOR}), **options) as server:
        server.http.headers["authorization"] = "Bearer se-cret"
        page.goto(server.url)
        page.get_by_label("API key").fill("se\N{EN DASH}cret")
        button(page, "Use key").click()
        expect(page.get_by_role("alert")).to_contain_text("can't hold")
        page.reload()
        page.get_by_label("API key").fill("se-cret")
        button(page, "Use key").click()
        page.get_by_label("Model", exact=True).select_option("pirate")
        exchange(page, server, "Hi", "Hm.</think>Ahoy")
        page.reload()
        expect(page.get_by_label("Model", exact=True)).to_have_value("pirate")
        expect(page.locator(".assistant .content")).to_have_text("Ahoy")
        expect(page.get_by_text("Hm.")).to_be_hidden()
        page.get_by_text(re.compile("^Reasoning$")).click()
        expect(page.get_by_text("Hm.")).to_be_visible()
        assert server.http.get("/v1/sessions").json()["data"][0]["adapter"] == "pirate"


def test_images_are_picked_pasted_and_dropped(browser, vision_folder, state):
    file = {"name": "a.png", "mimeType": "image/png", "buffer": file_of(picture(1))}
    hand_over = """(box, [kind, bytes]) => {
      const data = new DataTransfer();
      data.items.add(new File([new Uint8Array(bytes)], "b.png", { type: "image/png" }));
      const fields = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
      box.dispatchEvent(new (kind === "drop" ? DragEvent : ClipboardEvent)(kind, fields));
    }"""
    with (
        serving(vision_folder("qwen3_vl"), state_dir=state, threads=1) as server,
        closing(browser.new_context()) as context,
    ):
        (page := context.new_page()).goto(server.url)
        expect(page.get_by_label("Model", exact=True)).to_have_value("base")
        attached = page.locator("#attachments img")
        page.locator("#files").set_input_files(file)
        for count, kind in enumerate(("paste", "drop"), 2):
            box(page).evaluate(hand_over, [kind, list(file_of(picture(count)))])
            expect(attached).to_have_count(count)
        button(page, "Remove").first.click()
        exchange(page, server, "Which?", "This.")
        expect(attached).to_have_count(0)
        page.reload()
        expect(page.locator(".user img")).to_have_count(2)
        ((question, _),) = stored(server).values()
        assert question == asked(picture(2), picture(3), "Which?")["content"]
        button(page, "Undo turn").click()
        expect(attached).to_have_count(2)
        expect(box(page)).to_have_value("Which?")
