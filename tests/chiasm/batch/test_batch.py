"""`chiasm batch`: against a real gateway for its answers, and a fake one for its failures."""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from chiasm.batch.job import BatchJob
from chiasm.core.errors import FatalError
from chiasm.lmdeploy_compat.engine import settings_of
from chiasm.options.client import BatchOptions, Reading, RequestOptions
from tests.support.fake_gateway import answer_to
from tests.support.faking import Fake
from tests.support.pictures import file_of, image_part, picture, user
from tests.support.ports import free_port
from tests.support.servers import CPU_FLOAT32, Process

DATA = Path(__file__).parents[2] / "data"


@pytest.fixture(scope="module")
def fake():
    with Fake() as running:
        yield running


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


def batch(target, source, out, *options, status=0, env=None):
    command = [sys.executable, "-m", "chiasm", "batch", target, source, "-o", out, *options]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | (env or {}))
    assert (done.returncode, done.stdout) == (status, ""), done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr


def run(url, source, out, **options):
    """As `batch`, in this process."""
    job = BatchJob(source, BatchOptions(**options), RequestOptions(), Reading())
    job.run(settings_of(url, {}, None), None, out)


def rows(path):
    found = [json.loads(line) for line in path.read_text().splitlines()]
    by_id = {row["id"]: row for row in found}
    assert len(by_id) == len(found), "an input has two rows"
    return by_id


def texts(path):
    return {name: row.get("text") or row["error"]["code"] for name, row in rows(path).items()}


def jsonl(folder, *records):
    (folder / "in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return folder / "in.jsonl"


def numbered(folder, count):
    """A file of prompts, and the answers that the fake gives them."""
    answers = {n: f"p{n}" for n in range(1, count + 1)}
    return jsonl(folder, *({"prompt": prompt} for prompt in answers.values())), answers


def test_a_folder_with_a_model_of_its_own(server, tiny, tmp_path, out):
    folder = tmp_path / "pictures"
    (folder / "дом").mkdir(parents=True)
    names = ["a.png", "B.JPG", "дом/猫 1.WebP", "~.png", os.fsdecode(b"caf\xe9.png"), "data:x.png"]
    files = {name: file_of(picture(n)) for n, name in enumerate(names)}
    for name, data in files.items():
        (folder / name).write_bytes(data)
    (folder / "cut.png").write_bytes(files["a.png"][:999])
    (folder / "gone.png").symlink_to("nowhere")
    (folder / "again").symlink_to(".")
    os.mkfifo(folder / "pipe.png")
    (folder / "._a.png").touch()
    (folder / "notes.txt").touch()

    options = ["--prompt=What?", "--max-tokens=4", *CPU_FLOAT32]
    log = batch(tiny, folder, out, *options)
    assert texts(out) == {
        name: server.chat([user(data, "What?")], max_tokens=4).choices[0].message.content
        for name, data in files.items()
    } | dict.fromkeys(["cut.png", "gone.png", "pipe.png"], "invalid_image")
    assert "6 answered, 3 failed" in log and "notes.txt" in log and "9/9" in log
    # A finished job loads no model.
    assert batch(tiny, folder, out, *options).count("\n") == 2


def test_every_kind_of_line(server, tmp_path, out):
    picture(0).save(tmp_path / "0.png")
    picture(1).save(tmp_path / "1.png")
    body = {"model": "gpt-4o", "messages": [user(picture(1), "Why?")], "max_tokens": 2}
    local = {"type": "image_url", "image_url": {"url": "0.png"}}
    tagged = {"role": "user", "content": "Is <image>like <image>this?"}
    source = jsonl(
        tmp_path,
        {"id": "plain", "image": "0.png", "label": "cat"},
        {"id": 0, "images": ["0.png", str(tmp_path / "1.png")], "prompt": "Both?", "max_tokens": 3},
        {"image": image_part(picture(1))["image_url"]["url"], "prompt": None},
        {"custom_id": "openai", "method": "POST", "url": "/v1/chat/completions", "body": body},
        {"id": "messages", "messages": [user(local, "How?")], "stream": True, "logprobs": True},
        {"id": "tags", "messages": [tagged], "images": ["0.png", "1.png"]},
        {"id": "parts", "messages": [user({"type": "image"}, "Why?")], "images": ["1.png"]},
        {"id": "refused", "prompt": "Hi", "temperature": 7},
    )
    log = batch(f"127.0.0.1:{server.port}/v1", source, out, "--prompt=What?", "--max-tokens=4")
    assert "Ignoring the keys label" in log
    found = rows(out)
    for name, message, max_tokens in [
        ("plain", user(picture(0), "What?"), 4),
        (0, user(picture(0), picture(1), "Both?"), 3),
        (3, user(picture(1), "What?"), 4),
        ("openai", user(picture(1), "Why?"), 2),
        ("messages", user(picture(0), "How?"), 4),
        ("tags", user(picture(0), picture(1), "Is <IMAGE_TOKEN>like <IMAGE_TOKEN>this?"), 4),
        ("parts", user(picture(1), "Why?"), 4),
    ]:
        reply = server.chat([message], max_tokens=max_tokens)
        assert found[name]["text"] == reply.choices[0].message.content
        assert found[name]["prompt_tokens"] == reply.usage.prompt_tokens
        assert ("choices" in found[name]) == (name == "messages")
    assert "temperature" in found["refused"]["error"]["message"]


def test_kills_of_the_job_and_of_the_server(tmp_path, out):
    source, answers = numbered(tmp_path, 300)

    def written():
        return out.read_bytes().count(b"\n") if out.exists() else 0

    with Fake(stuck_after=100) as fake:
        command = ("chiasm", "batch", fake.url, source, "-o", out, "--concurrency=16")
        with Process(*command) as job:
            job.wait_until(lambda: written() == 100)
            assert "Another job" in batch(fake.url, source, out, status=1)
            assert fake.state()["peak"] == 16
            job.popen.kill()
        os.truncate(out, out.stat().st_size - 20)
        with Process(*command) as job:
            job.wait_until(lambda: fake.state()["running"] == 32)
            fake.kill()
            job.wait_until(lambda: "Waiting up to 600 s" in job.log)
            fake.start()
            assert job.popen.wait(120) == 0
        assert fake.state()["received"] == 201
    assert texts(out) == answers


@pytest.mark.parametrize("comes_back", [False, True], ids=["gone", "with another model"])
def test_a_lost_server_stops_the_job_and_fails_no_input(tmp_path, out, comes_back):
    source, _ = numbered(tmp_path, 20)
    wait = f"--wait={120 if comes_back else 0.1}"
    with (
        Fake(stuck_after=5) as fake,
        Process("chiasm", "batch", fake.url, source, "-o", out, wait) as job,
    ):
        job.wait_until(lambda: fake.state()["received"] == 20)
        fake.kill()
        if comes_back:
            fake.start(model="other")
        assert job.popen.wait(120) == 1
        assert "Run the same command again" in job.log
    assert ["text" in row for row in rows(out).values()] == [True] * 5


def test_an_input_that_brings_the_server_down_fails_alone(tmp_path, out):
    prompts = ["poison", *"abcdefg"]
    source = jsonl(tmp_path, *({"id": prompt, "prompt": prompt} for prompt in prompts))
    with Fake(delay_s=0.1) as fake:
        batch(fake.url, source, out)
    assert texts(out) == {p: p for p in prompts} | {"poison": "backend_unavailable"}


def test_a_full_queue_is_waited_out_and_a_key_is_sent(tmp_path, out):
    source, answers = numbered(tmp_path, 12)
    with Fake(queue=4, delay_s=0.2, key="secret") as fake:
        assert "--api-key" in batch(fake.url, source, out, status=1)
        batch(fake.url, source, out, env={"CHIASM_API_KEY": "secret"})
        assert fake.state()["refused"]
    assert texts(out) == answers


def test_large_pictures_wait_for_room(tmp_path, out, monkeypatch):
    monkeypatch.setattr("chiasm.client.bulk._BUDGET_BYTES", 1 << 20)
    (tmp_path / "big.png").write_bytes(bytes(200_000))
    source = jsonl(tmp_path, *[{"image": "big.png", "prompt": "?"}] * 100)
    with Fake(delay_s=0.3) as fake:
        run(fake.url, source, out)
        assert fake.state()["peak"] <= 4 + 16  # the budget, and one for each reader
    assert set(texts(out).values()) == {answer_to("?", bytes(200_000))}


def test_another_job_is_not_mixed_in(fake, tmp_path, out):
    (tmp_path / "a.png").write_bytes(b"a")
    source = jsonl(tmp_path, {"image": "a.png"}, {"prompt": "own"})
    run(fake.url, source, out, prompt="one")
    before = out.read_bytes()
    for other in ({"prompt": "two"}, {"prompt": "one", "keep": ["image"]}):
        with pytest.raises(FatalError, match="another --prompt"):
            run(fake.url, source, out, **other)
    with pytest.raises(FatalError, match="answered by fake, not org/other"):
        run("org/other", source, out)
    jsonl(tmp_path, {"image": "a.png"}, {"prompt": "edited"})
    with pytest.raises(FatalError, match="the id 2, but to another prompt"):
        run(fake.url, source, out, prompt="one")
    assert out.read_bytes() == before

    source.write_text('{"id": 1, "prompt": "no line break"}')
    with pytest.raises(FatalError, match="not a row that chiasm batch wrote"):
        run(fake.url, source, source)
    assert source.read_text().endswith('break"}')


def test_errors_stay_until_they_are_mended_or_retried(fake, tmp_path, out, caplog):
    source = jsonl(tmp_path, {"image": "late.png", "prompt": "a"}, "b", {"prompt": "c\u2028"})
    run(fake.url, source, out)
    assert "Line 2: it is not a JSON object" in caplog.text
    assert texts(out) == {1: "invalid_image", "line 2": "invalid_request", 3: "c\u2028"}

    (tmp_path / "late.png").write_bytes(b"late")
    jsonl(tmp_path, {"image": "late.png", "prompt": "a"}, {"prompt": "b"}, {"prompt": "c\u2028"})
    received = fake.state()["received"]
    run(fake.url, source, out)
    assert texts(out) == {1: "invalid_image", 2: "b", 3: "c\u2028"}
    run(fake.url, source, out, retry_errors=True)
    assert texts(out) == {1: answer_to("a", b"late"), 2: "b", 3: "c\u2028"}
    assert fake.state()["received"] == received + 2


def test_the_summary_counts_doubtful_answers_after_a_resume_too(fake, tmp_path, capsys, caplog):
    lines = {"image": None, "prompt": "a"}, {"prompt": "think"}, {"prompt": "endless"}
    source, out = jsonl(tmp_path, *lines), tmp_path / "out.csv"
    for _ in range(2):
        run(fake.url, source, out)
        summary = capsys.readouterr().err.splitlines()[-1]
        assert "3 answered, 0 failed. 1 answer(s) were cut short" in summary
        assert '1 row(s) have a "warning"' in summary
    found = rows(out)
    assert "without a picture" in found[1]["warning"]
    assert (found[2]["text"], found[2]["reasoning"]) == ("think", "Hmm.")
    assert "chiasm export" in caplog.text


def test_from_a_table_to_a_table(fake, tmp_path, out):
    (tmp_path / "a.png").write_bytes(b"a")
    (source := tmp_path / "in.csv").write_text("SKU;Photo;Name\n008;;Cup\n007;a.png;=Mug\n")
    options = ["--image-column=photo", "--id-column=sku", "--keep=name", "--prompt=A {name}?"]
    batch(fake.url, source, out, *options, "--no-thinking", "--max-pixels=9")
    body = fake.state()["body"]
    assert body["chat_template_kwargs"] == {"enable_thinking": False}
    assert body["mm_processor_kwargs"] == {"max_pixels": 9}
    subprocess.run([sys.executable, "-m", "chiasm", "export", out, source], check=True)
    with source.open(encoding="utf-8-sig") as file:
        found = [(r["id"], r["name"], r["text"], r["error"]) for r in csv.DictReader(file)]
    assert found == [
        ("007", "'=Mug", answer_to("A =Mug?", b"a"), ""),
        ("008", "Cup", "", "Row 2: its photo cell is empty."),
    ]


def test_what_release_0_1_0_wrote_is_resumed(fake, tmp_path, caplog):
    """Never change tests/data/release-0.1.0/batch: that release wrote it."""
    job = shutil.copytree(DATA / "release-0.1.0/batch", tmp_path / "job")
    before = {name: rows(job / f"{name}.jsonl") for name in ("folder", "lines")}
    received = fake.state()["received"]
    run(fake.url, job / "pictures", job / "folder.jsonl", prompt="Is it a {label}?")
    assert rows(job / "folder.jsonl") == before["folder"]
    run(fake.url, job / "in.jsonl", job / "lines.jsonl", prompt="Is it a {label}?")
    after = rows(job / "lines.jsonl")
    # The one line that it refused can be answered now.
    assert "error" in before["lines"].pop("tags") and "text" in after.pop("tags")
    assert after == before["lines"] and fake.state()["received"] == received + 1
    assert "2 row(s), such as 'plain', were answered without" in caplog.text


def test_a_file_of_format_1_is_resumed(fake, tmp_path, out):
    """Never change tests/data/batch-format-1: it is what users' disks hold."""
    folder = shutil.copytree(DATA / "batch-format-1", tmp_path / "job")
    options = ["--prompt=Décris.", "--system=Be brief.", "--max-tokens=9", "--temperature=1"]
    options += ["--max-dynamic-patch=2", f"--json-schema={folder}/schema.json"]
    before, received = rows(folder / "out.jsonl"), fake.state()["received"]
    batch(fake.url, folder / "in.jsonl", folder / "out.jsonl", *options)
    after = rows(folder / "out.jsonl")
    assert after.pop("new")["text"] == "New?" and after == before
    state = fake.state()
    assert state["received"] == received + 1
    assert state["body"] == {
        "model": "fake",
        "priority": 10,
        "messages": [{"role": "system", "content": "Be brief."}, user("New?")],
        "max_tokens": 9,
        "temperature": 1,
        "max_dynamic_patch": 2,
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "answer", "schema": {"type": "object"}},
        },
    }


def test_a_line_may_have_a_prediction_but_a_column_of_that_name_is_none(fake, tmp_path):
    guess = {"type": "content", "content": "Hello"}
    for number, (given, sent) in enumerate([(guess, guess), ("cat", None)]):
        (source := tmp_path / "in.jsonl").write_text(
            json.dumps({"prompt": "Hi", "prediction": given})
        )
        run(fake.url, source, tmp_path / f"{number}.jsonl")
        assert fake.state()["body"].get("prediction") == sent


def test_mistakes_are_named_at_once(fake, tmp_path, out):
    source, _ = numbered(tmp_path, 1)
    assert "Cannot reach" in batch(f"http://127.0.0.1:{free_port()}", source, out, status=1)
    with pytest.raises(FatalError, match="--prompt"):
        run(fake.url, tmp_path, out)
    source.write_text("image,prompt\na.png,What?\n")
    with pytest.raises(FatalError, match="Line 1: it is not valid JSON"):
        run(fake.url, source, out)
