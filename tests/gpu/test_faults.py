"""Faults that only a GPU has."""

import signal

import pytest
import torch

from chiasm_kernels import Probes, reference, select_kernels, triton_ops
from tests.support.crafting import injecting
from tests.support.pictures import picture, user
from tests.support.servers import error_of, eventually, serving

pytestmark = pytest.mark.gpu

STICKY_ERROR_ON_SIGUSR2 = """
import signal

def read_out_of_bounds(*_):
    import torch
    torch.zeros(1, device="cuda")[torch.full((1,), 9, device="cuda")]

signal.signal(signal.SIGUSR2, read_out_of_bounds)
"""


def test_a_wrong_kernel_gives_way_to_its_reference(monkeypatch, caplog):
    monkeypatch.setattr(triton_ops, "decode_attention", lambda *arguments: arguments[-1].zero_())
    probes = Probes(torch.device("cuda"), torch.float16)
    kernels = select_kernels(["add_norm", "decode_attention"], probes)
    assert kernels.decode_attention is reference.decode_attention
    assert kernels.add_norm is triton_ops.add_norm
    assert "decode_attention falls back" in caplog.text


def test_a_rank_never_serves_on_after_a_sticky_error(tiny, reference, tmp_path):
    env = injecting(tmp_path, STICKY_ERROR_ON_SIGUSR2)
    with serving(tiny, "--dtype=float32", "--kv-cache-tokens=32768", env=env) as server:
        stream = server.chat([user("Hi")], max_tokens=30_000, stream=True)
        server.titled("chiasm-rank-0")[0].send_signal(signal.SIGUSR2)
        _, code, message = error_of(lambda: list(stream))
        assert code == "backend_unavailable" and "Rank 0" in message
        eventually(lambda: "Restarting" in server.log and server.healthy(), 200)
        reference.check([user(picture(0))], server.chat([user(picture(0))]))


def test_without_a_compiler_for_triton_the_reference_ops_serve(tiny, reference, tmp_path):
    env = {"CC": "/bin/false", "TRITON_CACHE_DIR": str(tmp_path)}
    with serving(tiny, "--dtype=float16", "--kv-cache-tokens=4096", env=env) as server:
        assert "falls back" in server.log and "CUDA graphs are off" in server.log
        messages = [user(picture(0, 300, 150), "Hi")]
        reference.check(messages, server.chat(messages))
