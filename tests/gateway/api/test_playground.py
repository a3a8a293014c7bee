"""The playground and /docs in Chromium. Set CHIASM_TEST_SCREENSHOTS to a folder to see them."""

import os
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.gateways import gateway_in_process
from tests.support.pictures import file_of, image_part, picture, user
from tests.support.programs import program
from tests.support.servers import eventually

FILE = file_of(picture(60, 300, 150))
MARKUP = '<img src=x onerror="alert`1`"><b>bold</b>'
GIVE_FILE = """([kind, bytes]) => {
  const data = new DataTransfer();
  data.items.add(new File([new Uint8Array(bytes)], "<i>.png", { type: "image/png" }));
  const options = { bubbles: true, dataTransfer: data, clipboardData: data };
  document.body.dispatchEvent(new (kind == "drop" ? DragEvent : ClipboardEvent)(kind, options));
}"""

expect.set_options(timeout=120_000)


@pytest.fixture(scope="module")
def browser():
    path = program("chromium")
    with sync_playwright() as playwright:
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=path, args=offline)


@pytest.fixture
def page(browser, server, request):
    page, faults, urls = browser.new_page(viewport={"width": 900, "height": 620}), [], []
    page.on("pageerror", faults.append)
    page.on("console", lambda line: "Content Security" in line.text and faults.append(line.text))
    page.on("request", lambda sent: urls.append(sent.url))
    page.goto(server.url)
    yield page
    if folder := os.environ.get("CHIASM_TEST_SCREENSHOTS"):
        page.screenshot(path=Path(folder, request.node.name + ".png"))
    page.close()
    assert faults == [] and all(url.startswith(("http://127.0.0.1:", "data:")) for url in urls)
    server.wait_until_idle()


def say(page, text, max_tokens=8):
    page.get_by_label("Max tokens").fill(str(max_tokens))
    page.get_by_label("Message").fill(text)
    page.get_by_label("Message").press("Enter")


def test_a_chat_about_a_dropped_and_a_pasted_picture(page, server):
    for kind in ("drop", "paste", "paste"):
        page.evaluate(GIVE_FILE, [kind, list(FILE)])
    expect(page.locator("#attached img")).to_have_count(3)
    page.get_by_label("Remove <i>.png").last.click()
    say(page, "What is this?")
    footer = page.locator("footer")
    expect(footer).to_contain_text("First token")
    reply = server.chat([user(image_part(FILE), image_part(FILE), "What is this?")])
    assert page.locator(".assistant p").text_content() == reply.choices[0].message.content
    assert f"Prompt: {reply.usage.prompt_tokens} tokens, 1536 of images" in footer.text_content()
    assert page.locator("figcaption").all_text_contents() == ["2 × 1 tiles"] * 2
    assert page.locator(".grid i").count() == 4

    say(page, "And then?")
    expect(footer.nth(1)).to_contain_text("First token")
    assert int(re.search(r"(\d+) cached", footer.nth(1).text_content())[1]) > 1536
    assert page.locator(".grid i").count() == 4


def test_an_answer_streams_and_can_be_stopped(page, server):
    say(page, "Hi", max_tokens=8000)
    expect(page.locator(".assistant p")).not_to_be_empty()
    assert server.load().running == 1
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("footer")).to_have_text("Stopped")
    eventually(lambda: not server.load().running, timeout_s=5)
    page.get_by_role("button", name="New chat").click()
    expect(page.locator("article")).to_have_count(0)


def test_text_stays_text(page):
    def dictate(route):
        wanted = {"response_format": {"type": "regex_schema", "regex_schema": MARKUP}}
        route.continue_(post_data=route.request.post_data_json | wanted)

    page.route("**/chat/completions", dictate)
    say(page, MARKUP, max_tokens=99)
    expect(page.locator("footer")).to_contain_text("First token")
    assert page.locator("article p").all_text_contents() == [MARKUP] * 2
    assert page.locator("main img, main b").count() == 0


def test_a_refused_message_comes_back(page):
    page.locator("#files").set_input_files({"name": "a.png", "mimeType": "", "buffer": b"junk"})
    expect(page.locator("#attached img")).to_have_count(1)
    say(page, "Hi")
    expect(page.get_by_role("alert")).to_contain_text("Image 1:")
    expect(page.get_by_label("Message")).to_have_value("Hi")
    assert (page.locator("#attached img").count(), page.locator("article").count()) == (1, 0)


def test_a_key_is_asked_for(page, server, tiny):
    with gateway_in_process(tiny, server.address("llm"), api_keys="sesame") as gateway:
        page.goto(gateway.url)
        page.get_by_label("API key").fill("sesame")
        say(page, "Hi")
        expect(page.locator("footer")).to_contain_text("Answer: 8 tokens")


def test_thinking_is_shown_apart_and_as_text(page, scripted):
    scripted.llm.say(f"{MARKUP}</think>\n\nYes.")
    page.goto(scripted.url)
    say(page, "Hi", max_tokens=99)
    expect(page.locator(".assistant p")).to_have_text("Yes.")
    expect(page.locator("main details")).to_have_text(f"Thinking{MARKUP}")


def test_docs(page):
    page.get_by_role("link", name="API").click()
    expect(page.get_by_role("row", name="POST /v1/chat/completions")).to_contain_text("ChatRequest")
    expect(page.get_by_role("row", name="min_p number").first).to_contain_text("number (≥ 0, ≤ 1)")
