"""`pipeline()`. Its answers are compared with the OpenAI client's from `chiasm serve`."""

import base64
import functools
import http.server
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
import torch
from PIL import Image

from chiasm import (
    ChatTemplateConfig,
    GenerationConfig,
    TurbomindEngineConfig,
    VisionConfig,
    pipeline,
)
from chiasm.client.gateway import Gateway
from chiasm.core.errors import FatalError
from chiasm.lmdeploy_compat.answers import Streamed, Whole, joined
from chiasm.lmdeploy_compat.background import responses
from chiasm.lmdeploy_compat.prompts import body_of
from chiasm.v1 import encoder_pb2
from chiasm.vl import load_image
from tests.support.faking import Fake
from tests.support.pictures import file_of, picture, user
from tests.support.servers import eventually

SYSTEM = {"role": "system", "content": "Be brief."}
SHORT = GenerationConfig(max_new_tokens=5, ignore_eos=True)


@pytest.fixture(scope="module")
def pipe(tiny):
    template = ChatTemplateConfig()
    template.meta_instruction = SYSTEM["content"]
    with pipeline(
        tiny,
        backend_config=TurbomindEngineConfig(session_len=8192, max_batch_size=4, dtype="float32"),
        chat_template_config=template,
        vision_config=VisionConfig(thread_safe=True),
        log_level="ERROR",
        device="cpu",
    ) as running:
        yield running
        assert len(services()) == 3
    assert not services()
    with pytest.raises(RuntimeError, match="closed"):
        running("Hi")


@pytest.fixture
def expected(server):
    def answer(*messages):
        return server.chat([SYSTEM, *messages], max_tokens=5).choices[0].message.content

    return answer


def services():
    """Only a pipeline's are children of this process."""
    titled = {"".join(child.cmdline()[:1]): child for child in psutil.Process().children()}
    return {title: child for title, child in titled.items() if title.startswith("chiasm-")}


def test_every_kind_of_prompt(pipe, expected, tmp_path, capsys):
    one, two = picture(1), picture(2)
    one.save(path := tmp_path / "one.png")
    lazy = Image.open(path)
    given = [
        "Hi",
        ("What?", one),
        ("What?", lazy),
        ("What?", str(path)),
        (lazy, "What?"),
        ("Both?", [path, two.convert("CMYK")]),
        [user("Hi"), {"role": "assistant", "content": "Yes"}, user(two, "Now?")],
        [user({"type": "image_data", "image_data": {"data": two}}, "Now?")],
    ]
    answers = [
        expected(user("Hi")),
        *[expected(user(one, "What?"))] * 4,
        expected(user(one, two, "Both?")),
        expected(*given[6]),
        expected(user(two, "Now?")),
    ]
    assert [pipe(prompt, gen_config=SHORT).text for prompt in given] == answers
    found = pipe.batch_infer(given, SHORT, use_tqdm=True)
    assert [(r.session_id, r.text) for r in found] == list(enumerate(answers))
    assert "8/8" in capsys.readouterr().err
    assert pipe([]) == []


def test_a_response(pipe, server):
    response = pipe(("What?", picture(1)), replace(SHORT, logprobs=5))
    ids = {"return_token_ids": True}
    reply = server.chat([SYSTEM, user(picture(1), "What?")], max_tokens=5, extra_body=ids)
    (choice,) = reply.choices
    assert (response.finish_reason, response.token_ids) == ("length", choice.token_ids)
    assert (response.input_token_len, response.generate_token_len) == (reply.usage.prompt_tokens, 5)
    for token, top, entry in zip(
        choice.token_ids, response.logprobs, choice.logprobs.content, strict=True
    ):
        assert len(top) == 5 and top[token] == pytest.approx(entry.logprob, abs=1e-3)


def test_generation_settings_reach_the_model(pipe):
    plain = pipe("Hi", SHORT)
    first, word = plain.token_ids[0], pipe("Hi", max_new_tokens=1).text
    sampled = replace(SHORT, top_k=40, temperature=2, random_seed=0)
    stop_word, stop_id, held, bad_word, bad_id, *samples = pipe(
        ["Hi"] * 8,
        [
            replace(SHORT, stop_words=[word]),
            replace(SHORT, stop_token_ids=[first]),
            replace(SHORT, stop_token_ids=[first], min_new_tokens=3),
            replace(SHORT, bad_words=[word]),
            replace(SHORT, bad_token_ids=[first]),
            *(sampled, sampled, replace(sampled, random_seed=1)),
        ],
    )
    assert [(r.text, r.finish_reason) for r in (stop_word, stop_id)] == [("", "stop")] * 2
    assert held.generate_token_len >= 3
    assert first not in bad_word.token_ids + bad_id.token_ids and bad_word.text and bad_id.text
    assert samples[0].token_ids == samples[1].token_ids != samples[2].token_ids


def test_bad_items_fail_alone(pipe, expected):
    given = [("?", "absent.png"), ("?", b"junk"), None, ("?", None), "a " * 9000, "\ud800", "Hi"]
    *bad, good = pipe(given, SHORT)
    assert good.text == expected(user("Hi"))
    assert {response.finish_reason for response in bad} == {"error"}
    assert [response.error_code for response in bad] == [
        *("invalid_image", "invalid_image", "invalid_request", "invalid_image"),
        *("context_length_exceeded", "invalid_request"),
    ]
    assert "absent.png" in bad[0].error_message


def test_streams_and_threads(pipe):
    given, config = ["Hi", ("What?", picture(1))], replace(SHORT, max_new_tokens=40, logprobs=1)
    parts = list(pipe.stream_infer(given, gen_config=config))
    with ThreadPoolExecutor() as threads:
        wholes = list(threads.map(lambda prompt: pipe(prompt, config), given))
    for index, whole in enumerate(wholes):
        own = [part for part in parts if part.index == index]
        assert [part.finish_reason for part in own] == [None] * (len(own) - 1) + ["length"]
        assert {part.input_token_len for part in own} == {whole.input_token_len}
        found = joined(own)
        assert (found.text, found.token_ids, len(found.logprobs)) == (
            whole.text,
            whole.token_ids,
            40,
        )


def test_leaving_a_stream_cancels_its_requests(pipe):
    for _ in pipe.stream_infer(["Hi"] * 500, replace(SHORT, max_new_tokens=None)):
        break
    eventually(lambda: "pipeline" not in [thread.name for thread in threading.enumerate()])
    assert pipe("Hi", SHORT).finish_reason == "length"


def test_chat(pipe, expected):
    session = pipe.chat(("What?", picture(1)), gen_config=SHORT)
    turns = [user(picture(1), "What?"), {"role": "assistant", "content": session.response.text}]
    assert session.response.text == expected(turns[0])
    assert pipe.chat(("?", b"junk"), session=session).response.finish_reason == "error"
    parts = list(pipe.chat("More", session, SHORT, stream_response=True))
    assert "".join(part.text for part in parts) == expected(*turns, user("More"))
    assert session.history[1:] == [("More", session.response.text)]


def test_features(pipe, server):
    pictures = [picture(1), picture(2, 900, 450)]
    for image, rows in zip(pictures, pipe.vl_encoder.forward(pictures), strict=True):
        replies = list(server.encoder.Encode(encoder_pb2.EncodeRequest(image=file_of(image))))
        data = bytearray(b"".join(reply.features.data for reply in replies))
        sent = torch.frombuffer(data, dtype=torch.float16).view(replies[0].image_rows, -1)
        torch.testing.assert_close(rows, sent, atol=1e-3, rtol=2e-3)
    with pytest.raises(ValueError, match="Image 2"):
        pipe.vl_encoder.forward([picture(1), b"junk"])


def test_it_opens_no_port(pipe):
    assert not [c for child in services().values() for c in child.net_connections("inet")]


def test_a_list_survives_the_death_of_every_service(pipe):
    given = [("What?", picture(n % 3)) if n % 2 else f"Hi {n % 3}" for n in range(60)]
    answers = [response.text for response in pipe(given[:6], SHORT)]
    before = services()
    with ThreadPoolExecutor() as threads:
        before["chiasm-llm"].send_signal(signal.SIGSTOP)  # so that the list cannot finish first
        running = threads.submit(pipe, given, SHORT)
        eventually(lambda: "pipeline" in [thread.name for thread in threading.enumerate()])
        for child in before.values():
            child.kill()
        assert pipe.vl_encoder.forward([picture(1)])[0].any()
        assert [response.text for response in running.result()] == answers * 10


def bodies(*prompts):
    return [functools.partial(body_of, p, SHORT, ChatTemplateConfig()) for p in prompts]


def test_a_broken_stream_goes_on_without_a_gap_or_a_repeat():
    with Fake() as fake:
        asked = bodies("steady on", "fickle", "think hard")
        parts = list(responses(Gateway(fake.url, 60), 4, Streamed, asked))
    steady, fickle, thinking = (joined([p for p in parts if p.index == n]) for n in range(3))
    assert (thinking.reasoning_content, thinking.text) == ("think hard", "")
    assert (steady.text, bytes(steady.token_ids)) == ("steady on", b"steady on")
    assert (fickle.text, fickle.error_code) == ("fic", "backend_unavailable")


def test_answers_are_kept_when_the_services_are_given_up():
    def give_up():
        raise FatalError("Giving up.")

    with Fake() as fake:
        gateway = Gateway(fake.url, 60, check_alive=give_up)
        found = list(responses(gateway, 1, Whole, bodies("a", "poison", "b")))
    assert [r.text or r.error_message for r in found] == ["a", "Giving up.", "Giving up."]


SCRIPT = """
import asyncio, os, sys
import nest_asyncio, psutil
nest_asyncio.apply()
from chiasm import pipeline

async def cell():
    global pipe
    pipe = pipeline(sys.argv[1], device="cpu", dtype="float32")
    return pipe("Hi", max_new_tokens=5, ignore_eos=True).text

text = asyncio.run(cell())
if not os.fork():
    sys.exit()
os.wait()
assert pipe("Hi", max_new_tokens=5, ignore_eos=True).text == text and "torch" not in sys.modules
print(*(child.pid for child in psutil.Process().children(recursive=True)), "|" + text)
"""


def test_a_script_with_no_guard_under_nest_asyncio(tiny, server, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, tmp_path / "script.py", tiny], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    pids, _, text = done.stdout.decode().partition("|")
    assert text == server.chat([user("Hi")], max_tokens=5).choices[0].message.content + "\n"
    assert len(pids.split()) == 4
    eventually(lambda: not any(psutil.pid_exists(int(pid)) for pid in pids.split()))


def test_load_image(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = picture(0, 30, 20)
    data = file_of(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    (path := tmp_path / "a.png").write_bytes(data)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{web.server_port}"
        inline = "data:image/png;base64," + base64.b64encode(data).decode()
        for source in (path, str(path), data, inline, inline.rstrip("="), f"{url}/a.png", upright):
            assert load_image(source).tobytes() == upright.tobytes()
        for source, reason in [(f"{url}/b.png", "404"), (url, "JPEG"), (tmp_path, "regular file")]:
            with pytest.raises(OSError, match=reason):
                load_image(source)
        web.shutdown()
