"""Documents and videos through `batch`, `ask` and `pipeline()`, against the same sent by hand."""

import asyncio
import base64
import io
import json
import random
from unittest import mock

import av
import pypdfium2
import pytest
from PIL import Image

import chiasm
from chiasm.batch import job
from chiasm.cli.ask import print_answer, question_about
from chiasm.client.gateway import Gateway
from chiasm.core.errors import FatalError
from chiasm.lmdeploy_compat.engine import settings_of
from chiasm.options.client import BatchOptions, Reading, RequestOptions
from tests.support.in_process import serving_in_process
from tests.support.pictures import user

DPI, TOKENS = 100, 6


def page(seed):
    return Image.frombytes("RGB", (8, 6), random.Random(seed).randbytes(144)).resize((96, 64))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    page(0).save(folder / "a.pdf", save_all=True, append_images=[page(n) for n in range(1, 11)])
    page(20).save(folder / "fax.tif", save_all=True, append_images=[page(21)])
    page(22).save(folder / "one.tif")
    # Over the size up to which a file is sent with each of its pages.
    with pypdfium2.PdfDocument(folder / "a.pdf") as large:
        for _ in range(9):
            large.del_page(0)
        large.new_attachment("data").set_data(random.Random(0).randbytes(2 << 20))
        large.save(folder / "large.PDF")
    (folder / "cut.pdf").write_bytes((folder / "a.pdf").read_bytes()[:300])
    with av.open(folder / "clip.mp4", "w") as container:
        stream = container.add_stream("libx264", rate=2, width=96, height=64)
        for frame in [*(av.VideoFrame.from_image(page(30 + n)) for n in range(8)), None]:
            container.mux(stream.encode(frame))
    return folder


@pytest.fixture(scope="module")
def served(write_checkpoint):
    with serving_in_process(write_checkpoint("tiny-qwen2.5-vl")) as running:
        yield running


def answer(served, *parts):
    reply = served.chat([user(*parts, "?")], max_tokens=TOKENS, extra_body={"ignore_eos": False})
    return reply.choices[0].message.content, reply.usage.prompt_tokens


def rendered(path, number, dpi=DPI):
    with pypdfium2.PdfDocument(path) as document:
        return document[number - 1].render(scale=dpi / 72).to_pil().convert("RGB")


def video(path, **settings):
    url = "data:video/mp4;base64," + base64.b64encode(path.read_bytes()).decode()
    return {"type": "video_url", "video_url": {"url": url, **settings}}


def run(served, source, out, reading, **options):
    request = RequestOptions(max_tokens=TOKENS, repetition_detection=options.pop("loops", False))
    started = job.BatchJob(source, BatchOptions(prompt="?", **options), request, reading)
    started.run(settings_of(served.url, {}, None), None, out)
    rows = [json.loads(line) for line in out.read_text().splitlines()]
    assert len({row["id"] for row in rows}) == len(rows)
    return {r["id"]: r.get("error") or (r["text"], r["prompt_tokens"]) for r in rows}


@pytest.fixture
def sent():
    """The size of each request."""
    sizes, complete = [], Gateway.complete

    def counting(self, body):
        sizes.append(len(body))
        return complete(self, body)

    with mock.patch.object(Gateway, "complete", counting):
        yield sizes


def test_each_page_is_asked_alone_and_a_job_resumes_at_the_page(served, folder, tmp_path, sent):
    out, reading = tmp_path / "out.jsonl", Reading(dpi=DPI, max_frames=4)
    found = run(served, folder, out, reading, per_page=True)
    expected = {
        **{f"a.pdf#page={n}": rendered(folder / "a.pdf", n) for n in range(1, 12)},
        **{f"large.PDF#page={n}": rendered(folder / "large.PDF", n) for n in (1, 2)},
        "fax.tif#page=1": page(20),
        "fax.tif#page=2": page(21),
        "one.tif": page(22),
        "clip.mp4": video(folder / "clip.mp4", max_frames=4),
    }
    expected = {name: answer(served, part) for name, part in expected.items()}
    assert len(set(expected.values())) > 8, "the model must tell the pages apart"
    assert found == expected | {"cut.pdf": mock.ANY}
    assert "cut.pdf" in found["cut.pdf"]["message"] and "corrupt" in found["cut.pdf"]["message"]
    assert max(sent) < 1 << 20

    lines = out.read_text().splitlines(keepends=True)
    out.write_text("".join(line for line in lines if "#page=2" not in line))
    sent.clear()
    assert run(served, folder, out, reading, per_page=True) == found and len(sent) == 3
    for changed, per_page in [(reading, False), (Reading(dpi=72, max_frames=4), True)]:
        with pytest.raises(FatalError, match="was answered with another"):
            run(served, folder, out, changed, per_page=per_page)


def test_a_table_names_documents_and_chooses_pages(served, folder, tmp_path):
    (table := tmp_path / "in.csv").write_text(f"id,image\n007,{folder}/a.pdf\nx,{folder}/no.pdf\n")
    pages, reading = [rendered(folder / "a.pdf", n) for n in (2, 10)], Reading("2,10", DPI)
    whole = run(served, table, tmp_path / "whole.jsonl", reading)
    apart = run(served, table, tmp_path / "apart.jsonl", reading, per_page=True)
    assert all("No such file" in rows.pop("x")["message"] for rows in (whole, apart))
    assert whole == {"007": answer(served, *pages)}
    assert apart == {
        "007#page=2": answer(served, pages[0]),
        "007#page=10": answer(served, pages[1]),
    }


def test_ask_takes_a_document_and_a_video(served, folder, capsys):
    paths, reading = [folder / "a.pdf", folder / "clip.mp4"], Reading("3", DPI, max_frames=2)
    body = {"messages": question_about("?", paths, reading), "max_tokens": TOKENS, "temperature": 0}
    asyncio.run(print_answer(Gateway(served.url, 60), body))
    text, _ = answer(served, rendered(paths[0], 3), video(paths[1], max_frames=2))
    assert capsys.readouterr().out == f"{text.lstrip()}\n"


def test_a_pipeline_takes_them_as_paths_bytes_and_parts(served, folder):
    with mock.patch("chiasm.lmdeploy_compat.pipe.PrivateDeployment") as deployment:
        deployment().__enter__().url = served.url
        pipe = chiasm.pipeline("M")
    pdf, clip, gif = folder / "large.PDF", folder / "clip.mp4", io.BytesIO()
    page(0).save(gif, "GIF", save_all=True, append_images=[page(1)] * 3, duration=500)
    (animated := folder / ".a.gif").write_bytes(gif.getvalue())
    cases = [
        (("?", pdf), [rendered(pdf, n, 150) for n in (1, 2)]),
        (("?", clip.read_bytes()), [video(clip)]),
        ({"type": "file", "file": {"file_data": str(pdf), "pages": "2"}}, [rendered(pdf, 2, 150)]),
        ({"type": "video_url", "video_url": {"url": str(animated)}}, [video(animated)]),
    ]
    for given, parts in cases:
        found = pipe(
            [user(given, "?")] if isinstance(given, dict) else given, max_new_tokens=TOKENS
        )
        assert (found.text, found.input_token_len) == answer(served, *parts)


def test_answers_that_loop_are_cut_short_and_counted(served, tmp_path, capsys):
    line = {"messages": [user("?")], "max_tokens": 400, "logit_bias": {"300": 100}}
    (source := tmp_path / "in.jsonl").write_text(f"{json.dumps(line)}\n" + '{"prompt": "?"}')
    run(served, source, tmp_path / "out.jsonl", Reading(), loops=True)
    summary = capsys.readouterr().err.splitlines()[-1]
    assert "1 answer(s) were cut short because they repeated" in summary
    assert "1 answer(s) were cut short by --max-tokens" in summary
