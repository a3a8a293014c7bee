"""The playground and /docs in Chromium. Set CHIASM_TEST_SCREENSHOTS to a folder to see them."""

import json
import os
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from chiasm_gateway.api.http.examples import EXAMPLES, PICTURE_URL
from tests.support.gateways import gateway_in_process
from tests.support.media import numbered_frame, numbered_pdf, video_of
from tests.support.pictures import file_of, image_part, picture, user
from tests.support.programs import program
from tests.support.scripted_llm import scripted_gateway
from tests.support.servers import eventually

FILE = file_of(picture(60, 300, 150))
MARKUP = '<img src=x onerror="x=1"><b>bold</b>'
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


def give(page, files):
    payloads = [{"name": name, "mimeType": "", "buffer": data} for name, data in files.items()]
    page.locator("#files").set_input_files(payloads)
    expect(page.locator("#attached figure")).to_have_count(len(files))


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
    reply = server.chat(
        [user(image_part(FILE), image_part(FILE), "What is this?")],
        extra_body={"skip_special_tokens": False},
    )
    assert page.locator(".answer").text_content() == reply.choices[0].message.content.strip()
    assert f"Prompt: {reply.usage.prompt_tokens} tokens, 1536 of images" in footer.text_content()
    assert page.locator("figcaption").all_text_contents() == ["2 × 1 tiles"] * 2
    assert page.locator(".grid i").count() == 4

    say(page, "And then?")
    expect(footer.nth(1)).to_contain_text("First token")
    assert int(re.search(r"(\d+) cached", footer.nth(1).text_content())[1]) > 1536
    assert page.locator(".grid i").count() == 4


def test_an_answer_streams_and_can_be_stopped(page, server):
    say(page, "Hi", max_tokens=8000)
    expect(page.locator(".answer")).not_to_be_empty()
    assert server.load().running == 1
    page.get_by_role("button", name="Stop").click()
    expect(page.locator("footer")).to_have_text("Stopped")
    expect(page.get_by_label("Message")).to_be_focused()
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


def test_a_refused_message_comes_back_and_its_file_is_marked(page, scripted):
    scripted.llm.say("</think>Yes.")
    page.goto(scripted.url)
    give(page, {"first.png": FILE})
    say(page, "Hi")
    expect(page.locator("footer")).to_contain_text("First token")
    give(page, {"good.png": FILE, "bad.png": b"junk"})
    page.get_by_label("Message").fill("Hi")
    page.get_by_role("button", name="Send").click()
    expect(page.get_by_role("alert")).to_contain_text("Image 3 (bad.png):")
    expect(page.locator(".blamed")).to_have_attribute("title", "bad.png")
    expect(page.get_by_label("Message")).to_have_value("Hi")
    expect(page.get_by_label("Message")).to_be_focused()
    assert (page.locator("#attached img").count(), page.locator("article").count()) == (2, 2)
    page.get_by_label("Remove bad.png").click()
    expect(page.get_by_label("Message")).to_be_focused()
    expect(page.get_by_role("alert")).to_be_hidden()


def test_the_wait_is_shown(page):
    held = []
    page.clock.install()
    page.route("**/chat/completions", lambda route: held.append(route))
    say(page, "Hi")
    page.clock.fast_forward(39_000)
    expect(page.locator(".waiting")).to_have_text(re.compile(r"first token: (39|[4-9]\d) s"))
    held[0].continue_()
    expect(page.locator("footer")).to_contain_text("First token")
    expect(page.locator(".waiting")).to_have_count(0)


def test_a_pdf_a_video_and_a_picture(page, scripted):
    scripted.llm.say("</think>Yes.")
    page.goto(scripted.url)
    video = video_of(map(numbered_frame, range(20)), "webm", "libvpx-vp9")
    give(page, {"a.pdf": numbered_pdf(5), "a.webm": video, "a.png": FILE})
    page.get_by_label("Pages").fill("2-3")
    page.get_by_label("Max frames").fill("4")
    say(page, "Hi")
    captions = ["2 pages", "4 time steps of 448 × 448 pixels", "2 × 1 tiles"]
    expect(page.locator("figcaption")).to_have_text(captions)
    assert [image.excerpt.page for image in scripted.llm.submits[-1].images][:3] == [2, 3, 0]


MARKDOWN = f"""# Title
Some **bold *and* more**, `a*b*`, 2 * 3 * 4, [a link](https://example.com/) and
[no link](javascript:x=1) or ![picture](https://example.com/a.png).

3. three
   - inner
4. four

| Item | Price |
|---|--:|
| a \\| b | {MARKUP} |

<table onclick="alert(1)"><tr><td colspan="2">wide<img src=x><script>1</script></td></tr>
<tr><td>c</td><td>d</td></tr></table>
```html
{MARKUP}
```"""


def test_markdown_and_tables(page, scripted):
    scripted.llm.say(f"</think>{MARKDOWN}")
    page.goto(scripted.url)
    say(page, "Hi", max_tokens=999)
    expect(page.locator("footer")).to_contain_text("First token")
    for selector, texts in {
        "h2": ["Title"],
        "strong": ["bold and more"],
        "em": ["and"],
        "code": ["a*b*"],
        "a": ["a link"],
        "ol[start='3'] > li > p": ["three", "four"],
        "ol ul li": ["inner"],
        "th": ["Item", "Price"],
        "td": ["a | b", MARKUP, "wide1", "c", "d"],
        "td[colspan='2']": ["wide1"],
        "pre": [MARKUP],
        ":is(img, script, b, [onclick])": [],
    }.items():
        assert page.locator(f".answer {selector}").all_text_contents() == texts, selector


@pytest.mark.parametrize(
    "shape, answer",
    [
        ("tiny", "<ref>cat</ref><box>[[100, 200, 500, 1000]]</box>"),
        ("tiny-qwen3-vl", '```json\n[{"bbox_2d": [100, 200, 500, 1000], "label": "cat"}]\n```'),
        ("tiny-qwen2.5-vl", '[{"label": "cat", "bbox_2d": [28, 28, 140, 140]}]'),
    ],
    ids=["InternVL", "Qwen3-VL", "Qwen2.5-VL"],
)
def test_a_grounding_answers_boxes(page, write_checkpoint, shape, answer):
    with scripted_gateway(write_checkpoint(shape)) as gateway:
        gateway.llm.say(answer)
        page.goto(gateway.url)
        give(page, {"a.png": file_of(picture(0, 285, 143))})
        say(page, "Find the cat.", max_tokens=99)
        expect(page.locator(".box")).to_have_text("cat")
    box, whole = (page.locator(name).bounding_box() for name in (".box", ".grounded img"))
    found = [box["x"] - whole["x"], box["y"] - whole["y"], box["width"], box["height"]]
    assert found == pytest.approx([0.1 * 285, 0.2 * 143, 0.4 * 285, 0.8 * 143], abs=1)


def test_a_key_is_asked_for(page, server, tiny):
    with gateway_in_process(tiny, server.address("llm"), api_keys="sesame") as gateway:
        page.goto(gateway.url)
        page.get_by_label("API key").fill("sesame")
        say(page, "Hi")
        expect(page.locator("footer")).to_contain_text("Answer: 8 tokens")


def test_thinking_is_folded_and_stays_text(page, scripted):
    scripted.llm.say(f"{MARKUP}</think>\n\nYes.")
    page.goto(scripted.url)
    say(page, "Hi", max_tokens=99)
    expect(page.locator(".answer")).to_have_text("Yes.")
    thinking = page.locator("main details")
    assert re.fullmatch(r"Thought for \d+ s", thinking.inner_text().strip())
    thinking.locator("summary").click()
    assert thinking.inner_text().endswith(MARKUP)


def test_docs(page, server):
    page.get_by_role("link", name="API").click()
    expect(page.get_by_role("row", name="min_p number").first).to_contain_text("number (≥ 0, ≤ 1)")
    expect(page.locator(".route")).to_have_count(len(EXAMPLES))
    for title, header in [
        ("POST /v1/chat/completions", '-H "Authorization: Bearer $KEY"'),
        ("POST /v1/messages/count_tokens", '-H "x-api-key: $KEY"'),
    ]:
        path = title.split()[1]
        command, reply = page.locator(".route", has_text=title).locator("pre").all_text_contents()
        assert command.startswith(f"curl {server.url}{path} ") and header in command
        assert (json.loads(command.split("'")[1]), json.loads(reply)) == EXAMPLES[path]
    assert "$KEY" not in page.locator(".route", has_text="GET /livez").text_content()


def test_the_examples_work_and_show_the_replies_shapes(tiny):
    def check(example, found):
        assert type(example) is type(found)
        if isinstance(example, list):
            check(example[0], found[0])
        for key in example if isinstance(example, dict) else ():
            check(example[key], found[key])

    with scripted_gateway(tiny) as gateway:
        for path, (request, example) in EXAMPLES.items():
            body = json.dumps(request).replace(PICTURE_URL, image_part(FILE)["image_url"]["url"])
            method, url = "POST" if request else "GET", path.format(name="tiny")
            response = gateway.http.request(method, url, content=body if request else None)
            if isinstance(example, str):
                assert example in response.text
            else:
                check(example, response.json())
