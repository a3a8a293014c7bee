"""Ranks, services and parents that die, freeze or are told to stop."""

import shutil
import signal
import time

import pytest

from tests.support.crafting import crafted, injecting
from tests.support.pictures import file_of, picture, user, words
from tests.support.servers import CPU_FLOAT32, error_of, eventually, gone, serving

STALL_S = 4
QUESTION = [user(picture(0), "Hi")]


@pytest.fixture(scope="module")
def two_ranks(tiny):
    # Kubernetes sets such a variable for a Service named "chiasm".
    env = {"CHIASM_PORT": "tcp://127.0.0.1:1"}
    with serving(tiny, *CPU_FLOAT32, "--tp=2", f"--stall-timeout={STALL_S}", env=env) as server:
        yield server


def wait_for_restart(server, since):
    eventually(lambda: "Restarting" in server.log[since:] and server.healthy(), 200)


@pytest.mark.parametrize(
    "rank, number, cause",
    [
        (1, signal.SIGSTOP, "Rank 1 has been silent"),
        (0, signal.SIGSTOP, "Rank 0 has been silent"),
        (1, signal.SIGKILL, "Rank 1 was killed"),
    ],
)
def test_a_lost_rank_is_named_and_the_service_restarts(two_ranks, reference, rank, number, cause):
    server, since = two_ranks, len(two_ranks.log)
    ranks = [server.titled(f"chiasm-rank-{n}")[0] for n in range(2)]
    stream = server.chat(QUESTION, max_tokens=30_000, stream=True)
    ranks[rank].send_signal(number)
    signalled = time.monotonic()
    _, code, message = error_of(lambda: list(stream))
    assert time.monotonic() - signalled < STALL_S + 5
    assert code == "backend_unavailable" and cause in message
    eventually(lambda: "No LLM service" in server.http.get("/health").text, 5)
    assert server.http.get("/livez").status_code == 200

    wait_for_restart(server, since)
    log = server.log[since:]
    assert cause in log and "LLM service exited with status 1" in log
    if number == signal.SIGSTOP:
        assert "most recent call first" in log, "the waiting rank's stacks"
    assert gone(ranks)
    reference.check(QUESTION, server.chat(QUESTION))


def test_a_frozen_encoder_is_restarted(two_ranks, reference):
    server, since = two_ranks, len(two_ranks.log)
    server.titled("chiasm-encoder")[0].suspend()
    status, code, message = error_of(lambda: server.chat([user(picture(1))]))
    assert (status, code) == (503, "backend_unavailable") and "encoder" in message
    assert "No encoder" in server.http.get("/health").text, "/health is behind what a client knows"
    reference.check([user("Hi")], server.chat([user("Hi")]))
    wait_for_restart(server, since)
    reference.check([user(picture(1))], server.chat([user(picture(1))]))


SLOW_LAYERS = """
import sys, time

if "chiasm_llm.rank" in sys.orig_argv:
    from chiasm_kernels import reference

    def slow(x, fast=reference.silu_mul):
        time.sleep(0.5 if len(x) > 500 else 0)
        return fast(x)

    reference.silu_mul = slow
"""


def test_a_long_step_that_makes_progress_is_no_stall(tiny, tmp_path):
    with crafted(tiny, tmp_path / "deep") as (tensors, config):
        config["text_config"] |= {"num_hidden_layers": 14, "layer_types": None}
        for name in [name for name in tensors if ".model.layers.0." in name]:
            tensors |= {name.replace(".0.", f".{n}."): tensors[name].clone() for n in range(2, 14)}
    options, env = (*CPU_FLOAT32, f"--stall-timeout={STALL_S}"), injecting(tmp_path, SLOW_LAYERS)
    with serving(tmp_path / "deep", *options, env=env) as server:
        began = time.monotonic()
        # The prompt fits in one step.
        assert server.chat([user(words(0, 600))], max_tokens=1).usage.completion_tokens == 1
        assert time.monotonic() - began > STALL_S + 2


def test_serve_gives_up_on_a_service_that_keeps_failing(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    with serving(model, *CPU_FLOAT32) as server:
        family = server.family()
        (model / "model.safetensors").unlink()
        server.titled("chiasm-llm")[0].kill()
        assert server.popen.wait(200) == 1
        assert "lacks its weight file" in server.log and "Giving up" in server.log
        assert gone(family)


def test_sigterm_lets_a_stream_finish(tiny):
    with serving(tiny, *CPU_FLOAT32) as server:
        family = server.family()
        stream = server.chat(QUESTION, max_tokens=1500, stream=True)
        server.popen.terminate()
        eventually(lambda: not server.healthy())
        assert sum(len(chunk.choices[0].logprobs.content) for chunk in stream) == 1500
        assert server.popen.wait(30) == 0
        assert gone(family)


def test_a_stream_that_outlasts_the_drain_gets_an_error(tiny):
    with serving(tiny, *CPU_FLOAT32, "--drain-timeout=0.5") as server:
        stream = server.chat(QUESTION, max_tokens=30_000, stream=True)
        server.popen.terminate()
        _, code, message = error_of(lambda: list(stream))
        assert code == "backend_unavailable" and "--drain-timeout" in message
        assert server.popen.wait(30) == 0


def test_children_exit_when_their_parent_is_killed(tiny):
    with serving(tiny, *CPU_FLOAT32, "--tp=2") as server:
        family = server.family()
        server.popen.kill()
        eventually(lambda: gone(family), 10)


BUGS = """
import chiasm.core.images

def broken(function, marker):
    def call(data):
        if data.endswith(marker + sys.orig_argv[3].encode()):
            raise KeyError("a secret")
        return function(data)
    return call

import sys
chiasm.core.images.read_header = broken(chiasm.core.images.read_header, b"size in ")
chiasm.core.images.decode = broken(chiasm.core.images.decode, b"decode in ")
"""


def test_a_bug_in_any_service_is_an_internal_error_for_one_request(tiny, tmp_path):
    with serving(tiny, *CPU_FLOAT32, env=injecting(tmp_path, BUGS)) as server:
        bystander = server.chat(QUESTION, max_tokens=1500, stream=True)
        places = ["size in chiasm_gateway", "size in chiasm_llm", "size in chiasm_encoder"]
        for place in [*places, "decode in chiasm_encoder"]:
            messages = [user(file_of(picture(1)) + place.encode())]
            status, code, message = error_of(lambda m=messages: server.chat(m))
            assert (status, code) == (500, "internal_error"), place
            assert "KeyError" in message and "a secret" not in message
        assert sum(len(chunk.choices[0].logprobs.content) for chunk in bystander) == 1500
        server.wait_until_idle()
