"""Each CPU operation against its reference op."""

import subprocess
import sys

import pytest
import torch

from chiasm_kernels import (
    BLOCK_TOKENS,
    Probes,
    cpu_ops,
    make_linear,
    reference,
    select_kernels,
)
from chiasm_kernels.attention_metadata import plan_attention
from chiasm_kernels.selection import OPERATIONS, check_cpu_op

CPU = torch.device("cpu")
NAMES = [name for name in OPERATIONS if hasattr(cpu_ops, name)]


@pytest.fixture
def library(request, monkeypatch):
    """Whichever one this processor would get."""
    monkeypatch.setattr(cpu_ops, "_mkl_is_faster", lambda _: request.param == "MKL")


@pytest.mark.parametrize("library", ["MKL", "oneDNN"], indirect=True)
@pytest.mark.parametrize("heads, kv_heads, head_size", [(6, 2, 64), (2, 2, 96), (7, 1, 128)])
@pytest.mark.parametrize("name", NAMES)
def test_it_equals_its_reference(name, heads, kv_heads, head_size, library):
    probes = Probes(CPU, torch.float32, heads=heads, kv_heads=kv_heads, head_size=head_size)
    assert check_cpu_op(name, probes) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_rope_follows_each_steps_own_positions_and_slots(dtype):
    angles = torch.randn(50, 32)
    for _ in range(3):
        qkv, positions = torch.randn(5, 8, 32).to(dtype), torch.randint(50, (5,), dtype=torch.int32)
        slots, results = torch.randperm(3 * BLOCK_TOKENS, dtype=torch.int32)[:5], []
        for ops in (cpu_ops, reference):
            cache = torch.zeros(2, 3, 2, BLOCK_TOKENS, 32, dtype=dtype)
            results.append((ops.rope_and_store(qkv, positions, slots, angles, *cache), cache))
        torch.testing.assert_close(*results)


def test_a_prefill_of_several_calls_beside_others():
    keys, values = torch.randn(2, 16, 2, BLOCK_TOKENS, 32)
    sequences = [(70, 1, [3, 0], True), (30, 600, range(15, 5, -1), False), (0, 65, [1, 2], False)]
    metadata, q, results = plan_attention(sequences, 2).to(CPU), torch.randn(666, 4, 32), []
    for ops in (cpu_ops, reference):
        results.append(torch.full_like(q, torch.nan))
        ops.decode_attention(q, keys, values, metadata, results[-1])
        ops.prefill_attention(q, keys, values, metadata, results[-1])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize(
    "vendor, dtype, mkl",
    [
        ("GenuineIntel", torch.float32, True),
        ("GenuineIntel", torch.bfloat16, False),
        ("AuthenticAMD", torch.float32, False),
    ],
)
def test_mkl_is_for_float32_on_intel(vendor, dtype, mkl, tmp_path, monkeypatch):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nvendor_id\t: {vendor}\n")
    monkeypatch.setattr(cpu_ops, "Path", lambda _: tmp_path / "cpuinfo")
    assert cpu_ops._mkl_is_faster.__wrapped__(dtype) is mkl


@pytest.mark.parametrize("library", ["oneDNN"], indirect=True)
def test_without_onednn_the_reference_ops_get_plain_weights(monkeypatch, library):
    def missing(*_):
        raise RuntimeError("this processor lacks it")

    probes, weight = Probes(CPU, torch.float32), torch.randn(4, 8)
    assert select_kernels(NAMES, probes).prepack(weight).is_mkldnn
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", missing)
    kernels = select_kernels(NAMES, probes)
    assert (
        kernels.prepack(weight) is weight and make_linear(kernels, weight).func is reference.linear
    )
    assert kernels.decode_attention is cpu_ops.decode_attention


EVERY_LENGTH = """
import ctypes, psutil
from chiasm.options import CommonOptions
from chiasm.runtime.process import set_up_process
set_up_process("test", CommonOptions())
import torch
from chiasm_kernels import cpu_ops

cpu_ops._mkl_is_faster = lambda _: False  # it is oneDNN that keeps memory for each shape
weight = cpu_ops.prepack(torch.ones(576, 576))
for tokens in range(1, 801):
    cpu_ops.linear(torch.ones(tokens, 576), weight)
    if tokens in (100, 800):
        ctypes.CDLL(None).malloc_trim(0)  # `set_up_process` keeps freed memory on purpose
        print(psutil.Process().memory_info().rss >> 20)
"""


def test_memory_does_not_grow_with_the_lengths_seen():
    early_mib, late_mib = map(
        int, subprocess.check_output([sys.executable, "-c", EVERY_LENGTH]).split()
    )
    assert late_mib - early_mib < 100
