import os
import subprocess
import sys

import pytest

from benchmarks.adapters import write_adapter
from chiasm import __version__
from chiasm.cli import doctor
from chiasm.options import ComputeOptions, EncoderOptions, LlmOptions
from tests.support.crafting import crafted, injecting

# Triton's interpreter needs 20 s for all the kernels, and tests/kernels runs that very check.
ONE_KERNEL = """
import sys
if sys.orig_argv[-3:-1] == ["kernels", "cpu"]:
    from chiasm_kernels import selection
    selection.OPERATIONS = ["add_norm"]
"""


def run(module, *arguments, env):
    command = [sys.executable, "-m", module, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | env)
    print(done.stdout, done.stderr)
    return done.returncode, done.stdout + done.stderr


@pytest.mark.parametrize(
    "options, facts",
    [
        (["--device=cpu", "--tp=2"], ["gloo over cpu,cpu", "rank 1: weights"]),
        pytest.param([], ["NCCL over cuda:0", "NVIDIA driver", "Topology"], marks=pytest.mark.gpu),
    ],
    ids=["cpu", "gpu"],
)
def test_the_report(tiny, options, facts, tmp_path):
    env = injecting(tmp_path, ONE_KERNEL)
    write_adapter(tiny, tmp_path / "lora", rank=4, seed=0)
    options = [*options, f"--lora-modules=tuned={tmp_path}/lora"]
    status, report = run("chiasm", "doctor", tiny, "--kv-cache-tokens=1024", *options, env=env)
    assert status == 0
    facts = [
        *facts,
        f"chiasm {__version__}",
        "/dev/shm",
        "These adapters match the model: tuned",
        "add_norm: equals its reference op",
    ]
    for fact in [*facts, "1024 tokens of KV cache", "All checks passed"]:
        assert fact in report


def test_a_model_that_does_not_fit(tiny, tmp_path, monkeypatch, capsys):
    with crafted(tiny, tmp_path / "huge") as (_, config):
        config["text_config"]["intermediate_size"] = 1 << 32
    # Each check is a process that imports torch, and the test above has run the others.
    check = doctor._check
    monkeypatch.setattr(doctor, "_check", lambda *a: check(*a) if a[0] == "fit" else (True, ""))
    options = ComputeOptions(device="cpu"), LlmOptions(), EncoderOptions()
    assert not doctor.examine(str(tmp_path / "huge"), *options)
    report = capsys.readouterr().out
    assert "GiB short" in report and "does not fit. Raise --tp" in report
