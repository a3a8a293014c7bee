"""Ranks, services and parents that die, freeze or are told to stop."""

import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.crafting import crafted, injecting
from tests.support.metrics import Scrape
from tests.support.pictures import file_of, picture, user, words
from tests.support.servers import CPU_FLOAT32, Process, error_of, eventually, gone, serving

STALL_S = 4
QUESTION = [user(picture(0), "Hi")]

FAILED_KERNEL = """
import sys

if "chiasm_llm.rank" in sys.orig_argv and '"rank":1' in sys.orig_argv[-1]:
    from chiasm_kernels import Kernels

    def with_a_fallback(self, *arguments, plain=Kernels.__init__):
        plain(self, *arguments)
        self.fallbacks["add_norm"] = "its results differ"

    Kernels.__init__ = with_a_fallback
"""


@pytest.fixture(scope="module")
def two_ranks(tiny, tmp_path_factory):
    """Its last test ends it."""
    # Kubernetes sets such a variable for a Service named "chiasm".
    env = {"CHIASM_PORT": "tcp://127.0.0.1:1"}
    env |= injecting(tmp_path_factory.mktemp("kernel"), FAILED_KERNEL)
    with serving(tiny, *CPU_FLOAT32, "--tp=2", f"--stall-timeout={STALL_S}", env=env) as server:
        yield server


def test_a_slow_kernel_on_any_rank_shows_everywhere(two_ranks):
    (model,) = two_ranks.http.get("/v1/models").json()["data"]
    assert model["kernel_fallbacks"] == {"add_norm": "its results differ"}
    assert Scrape(two_ranks.http.get("/metrics").text)("chiasm_llm_kernel_fallbacks") == 1
    assert re.search("WARNING +llm: ready.*SLOW.*add_norm.*--require-kernels", two_ranks.log)


def test_a_slow_kernel_can_be_made_fatal(tiny, tmp_path):
    env = injecting(tmp_path, FAILED_KERNEL.replace('"rank":1', '"rank":0'))
    options = "--require-kernels", "--listen=127.0.0.1:0", *CPU_FLOAT32
    with Process("chiasm_llm", tiny, *options, env=env) as llm:
        assert llm.popen.wait(200) == 1
        assert "add_norm" in llm.log and "--require-kernels" in llm.log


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
    stream = server.chat(QUESTION, max_tokens=30_000, stream=True, timeout=STALL_S + 10)
    ranks[rank].send_signal(number)
    _, code, message = error_of(lambda: list(stream))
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


def test_text_goes_on_beside_a_frozen_encoder_which_is_named_and_restarted(two_ranks, reference):
    server, since = two_ranks, len(two_ranks.log)
    photos = [[user(picture(seed, 640, 480))] for seed in range(24)]
    (encoder,) = server.titled("chiasm-encoder")
    with ThreadPoolExecutor(len(photos)) as pool:
        encoder.suspend()
        failures = [pool.submit(error_of, lambda m=m: server.chat(m)) for m in photos]
        eventually(lambda: server.load().waiting > 2)
        assert server.load().used_blocks == 0
        text = server.chat([user("Hi")])
        eventually(lambda: "No encoder" in server.http.get("/health").text, STALL_S)
    for status, code, message in (failure.result() for failure in failures):
        assert (status, code) == (503, "backend_unavailable") and "encoder" in message
    reference.check([user("Hi")], text)
    wait_for_restart(server, since)
    reference.check([user(picture(1))], server.chat([user(picture(1))]))


def test_children_exit_when_their_parent_is_killed(two_ranks):
    family = two_ranks.family()
    assert len(family) >= 6
    two_ranks.popen.kill()
    eventually(lambda: gone(family), 10)


STUCK_COLLECTIVE = """
import sys, time

if "chiasm_llm.rank" in sys.orig_argv:
    import torch.distributed

    torch.distributed.all_reduce = lambda *_: time.sleep(600)
"""


def test_a_first_collective_that_never_returns(tiny, tmp_path):
    options = "--tp=2", "--stall-timeout=1", "--listen=127.0.0.1:0", *CPU_FLOAT32
    with Process("chiasm_llm", tiny, *options, env=injecting(tmp_path, STUCK_COLLECTIVE)) as llm:
        assert llm.popen.wait(200) == 1
        assert "first all-reduce" in llm.log and "NCCL_P2P_DISABLE=1" in llm.log


SLOW_LAYERS = """
import sys, time

if "chiasm_llm.rank" in sys.orig_argv:
    from chiasm_kernels import reference

    def slow(x, fast=reference.silu_mul):
        time.sleep(0.5 if len(x) > 500 else 0)
        return fast(x)

    reference.silu_mul = slow
"""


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


@pytest.fixture(scope="module")
def deep(tiny, tmp_path_factory):
    """A server with slow layers, and with bugs that marked files set off. Its last test ends it."""
    folder = tmp_path_factory.mktemp("deep")
    with crafted(tiny, folder / "model") as (tensors, config):
        config["text_config"] |= {"num_hidden_layers": 14, "layer_types": None}
        for name in [name for name in tensors if ".model.layers.0." in name]:
            tensors |= {name.replace(".0.", f".{n}."): tensors[name].clone() for n in range(2, 14)}
    env = injecting(folder, SLOW_LAYERS + BUGS)
    with serving(folder / "model", *CPU_FLOAT32, f"--stall-timeout={STALL_S}", env=env) as server:
        yield server


def tokens_in(stream):
    return sum(len(chunk.choices[0].logprobs.content) for chunk in stream)


def test_a_long_step_that_makes_progress_is_no_stall(deep):
    began = time.monotonic()
    # The prompt fits in one step.
    assert deep.chat([user(words(0, 600))], max_tokens=1).usage.completion_tokens == 1
    assert time.monotonic() - began > STALL_S + 2, "or this test shows nothing"


def test_a_bug_in_any_service_is_an_internal_error_for_one_request(deep):
    with deep.chat(QUESTION, max_tokens=30_000, stream=True):
        places = ["size in chiasm_gateway", "size in chiasm_llm", "size in chiasm_encoder"]
        for place in [*places, "decode in chiasm_encoder"]:
            messages = [user(file_of(picture(1)) + place.encode())]
            status, code, message = error_of(lambda m=messages: deep.chat(m))
            assert (status, code) == (500, "internal_error"), place
            assert "KeyError" in message and "a secret" not in message
        assert deep.load().running == 1, "the bystander's answer goes on"
    deep.wait_until_idle()


def test_sigterm_lets_a_stream_finish(deep):
    family = deep.family()
    stream = deep.chat(QUESTION, max_tokens=200, stream=True)
    deep.popen.terminate()
    eventually(lambda: not deep.healthy())
    assert tokens_in(stream) == 200
    assert deep.popen.wait(30) == 0
    assert gone(family)


def test_serve_gives_up_on_a_service_that_keeps_failing(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    with serving(model, *CPU_FLOAT32) as server:
        server.wait_until(lambda: "all services are up" in server.log)  # and now get restarted
        family = server.family()
        (model / "model.safetensors").unlink()
        server.titled("chiasm-llm")[0].kill()
        assert server.popen.wait(200) == 1
        assert "lacks its weight file" in server.log and "Giving up" in server.log
        assert gone(family)
