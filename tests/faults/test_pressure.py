"""More load, longer prompts and worse clients than the server has room for."""

import contextlib
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.crafting import crafted
from tests.support.gateways import gateway_beside
from tests.support.pictures import file_of, picture, user, words
from tests.support.servers import CPU_FLOAT32, NO_CANARY, error_of, eventually, failure_of, serving


def raw_request(server, messages, **fields):
    """A connection that has sent its request, and reads nothing."""
    body = json.dumps({"messages": messages, "ignore_eos": True, **fields}).encode()
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
    connection.connect(("127.0.0.1", server.port))
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: {len(body)}\r\n\r\n"
    connection.sendall(head.encode() + body)
    return connection


def test_hundreds_of_clients_leave_at_every_stage(server, reference):
    photo = file_of(picture(0, 120, 90))
    bystander = server.chat([user("Hi")], max_tokens=300, stream=True)
    with contextlib.ExitStack() as clients:
        for n in range(300):
            messages = [user(photo + b"%d" % n if n % 3 == 2 else words(n, 5))]
            clients.enter_context(raw_request(server, messages, stream=bool(n % 2)))
        eventually(lambda: server.load().waiting and server.encoder_info().tiles_waiting, 100)
    assert sum(len(chunk.choices[0].logprobs.content) for chunk in bystander) == 300
    eventually(lambda: not server.encoder_info().tiles_waiting, 10)
    server.wait_until_idle()
    reference.check([user("Hi")], server.chat([user("Hi")]))
    assert "Traceback" not in server.log


def test_a_client_that_reads_nothing_stalls_nobody(server, reference):
    # About 7 MB of events: more than the sockets' buffers hold.
    fields = {"stream": True, "logprobs": True, "top_logprobs": 20, "max_tokens": 250, "n": 16}
    with raw_request(server, [user("Hi")], **fields):
        eventually(lambda: server.load().running)
        eventually(lambda: not server.load().running, 200)
        reference.check([user("Hi")], server.chat([user("Hi")]))


@pytest.fixture(scope="module")
def small(tiny):
    """Its last test ends it."""
    limits = "--max-batch-size=2", "--max-queue-size=3", "--queue-timeout=4"
    # About 13,000 tokens of cache, and a feature cache of eight tiles.
    sizes = "--session-len=256000", "--cache-max-entry-count=0.003", "--feature-cache-mib=1"
    with serving(tiny, *CPU_FLOAT32, *limits, *sizes, "--drain-timeout=0.5", NO_CANARY) as server:
        yield server


@pytest.mark.parametrize("stream", [False, True])
def test_a_session_longer_than_the_cache(small, stream):
    limit = small.client.models.list().data[0].max_model_len
    assert limit == small.load().total_blocks * 64 < 4 * 3328
    assert f"{limit} tokens, fewer than --session-len asks for" in small.log
    messages = [user(*[picture(n, 640, 480) for n in range(4)], "Compare them.")]
    status, code, message = error_of(lambda: small.chat(messages, stream=stream))
    assert (status, code) == (400, "context_length_exceeded")
    for fact in ("44 of text", "13312 of images", str(limit), "--cache-max-entry-count"):
        assert fact in message


def test_a_full_queue_refuses_and_a_stuck_one_times_out(small, reference):
    def ask(_):
        with pytest.raises(openai.APIStatusError) as caught:
            small.chat([user("Hi")])
        return caught.value

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(30) as pool:
        for _ in range(2):
            stack.enter_context(small.chat([user("Hi")], stream=True, max_tokens=12_000))
        errors = pool.map(ask, range(30))
        eventually(lambda: small.load().waiting == 3)
        for probe in ("/health", "/readyz", "/livez"):
            assert small.http.get(probe, timeout=1).status_code == 200
        errors = list(errors)
    outcomes = [(e.status_code, e.code, e.response.headers.get("retry-after")) for e in errors]
    assert sorted(outcomes) == [(429, "overloaded", "1")] * 27 + [(504, "timeout", None)] * 3
    assert any("--queue-timeout" in error.message for error in errors)
    small.wait_until_idle()
    reference.check([user("Hi")], small.chat([user("Hi")]))


def test_distinct_images_do_not_outgrow_the_feature_cache(small):
    for seed in range(10):
        small.chat([user(picture(seed))], max_tokens=1)
    assert 1 << 19 < small.encoder_info().cache_bytes <= 1 << 20


def test_a_stream_that_outlasts_the_drain_gets_an_error(small):
    stream = small.chat([user("Hi")], max_tokens=12_000, stream=True)
    small.popen.terminate()
    _, code, message = error_of(lambda: list(stream))
    assert code == "backend_unavailable" and "--drain-timeout" in message
    assert small.popen.wait(30) == 0


def test_a_request_that_runs_too_long(server, tiny):
    with gateway_beside(server, tiny, "--request-timeout=2") as gateway:
        status, code, message = error_of(lambda: gateway.chat([user("Hi")], max_tokens=8000))
        assert (status, code) == (504, "timeout") and "--request-timeout" in message
        stream = gateway.chat([user("Hi")], max_tokens=8000, stream=True)
        assert error_of(lambda: list(stream))[:2] == (None, "timeout")
    server.wait_until_idle()


def test_weights_that_do_not_fit(tiny, tmp_path):
    with crafted(tiny, tmp_path / "huge") as (_, config):
        config["text_config"]["intermediate_size"] = 1 << 32
    log = failure_of("chiasm_llm", tmp_path / "huge", "--listen=127.0.0.1:0", *CPU_FLOAT32)
    assert "do not fit" in log and "GiB" in log and "--tp" in log


def test_a_truncated_shard(tiny, tmp_path):
    with crafted(tiny, tmp_path / "torn"):
        pass
    with open(tmp_path / "torn" / "model.safetensors", "r+b") as file:
        file.truncate(1_000_000)
    log = failure_of("chiasm", "ask", tmp_path / "torn", "Hi", *CPU_FLOAT32)
    assert "model.safetensors (1000000 bytes) is truncated" in log and "download it again" in log
