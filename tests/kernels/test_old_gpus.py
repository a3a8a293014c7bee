"""A V100 or T4, where Triton multiplies without tensor cores: compiled for, and its path forced."""

import json
import os
import subprocess
import sys

import pytest
import torch

from chiasm_kernels import Probes, gpus
from chiasm_kernels.selection import check_kernel
from tests.support.compiling import SHARED_KIB

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WITH_PRODUCTS = ["decode_attention", "prefill_attention", "varlen_attention", "experts"]

COMPILE = """
import json, sys, torch
from chiasm_kernels import Probes, triton_ops
from tests.support.compiling import compiling_for
probes = Probes(torch.device("cpu"), torch.float16, heads=7, kv_heads=1, head_size=128)
with compiling_for(int(sys.argv[1])) as kernels:
    for name in sys.argv[2:]:
        getattr(probes, name)(getattr(triton_ops, name))
print(json.dumps(kernels))
"""


@pytest.mark.parametrize("capability", [70, 75])
def test_kernels_fit_its_registers_and_shared_memory(capability):
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-c", COMPILE, str(capability), *WITH_PRODUCTS]
    kernels = json.loads(subprocess.check_output(command, env=env))
    assert {"_prefill", "_decode", "_varlen", "_matmul"} <= {name for name, *_ in kernels}
    for name, _, spilled_bytes, shared_bytes in kernels:
        assert spilled_bytes < 1024 and shared_bytes <= SHARED_KIB[capability] << 10, name


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on masked lanes
@pytest.mark.parametrize("name", [*WITH_PRODUCTS, "deltanet", "quantized_linear"])
def test_its_path_equals_the_reference(name, monkeypatch):
    monkeypatch.setattr(gpus, "capability", lambda _: (7, 5))
    assert check_kernel(name, Probes(DEVICE, torch.float16, heads=2, kv_heads=1)) is None
