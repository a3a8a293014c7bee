"""Fixtures that all tests share. torch and transformers are imported only where needed."""

import fcntl
import hashlib
import importlib.metadata
import logging
import os
import shutil
import signal
from pathlib import Path

import pytest

from chiasm.planning.placement import count_gpus

ROOT = Path(__file__).parents[1]
HAS_GPU = count_gpus() > 0
if not HAS_GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

# The tests start hundreds of Python processes, and each would compile the source anew.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

# A shell starts background jobs with SIGINT ignored, which the processes under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite("tests.support")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def default_log_level():
    """`pipeline()` sets this level for the process, which would hide later tests' warnings."""
    logging.getLogger("chiasm").setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def write_checkpoint(tmp_path_factory):
    """Takes a shape of benchmarks/checkpoint.py or qwen.py, and returns its read-only folder.

    Tiny checkpoints are shared by all workers, and kept for later runs until their writer changes.
    """
    recipe = hashlib.sha256(importlib.metadata.version("transformers").encode())
    for source in sorted(ROOT.glob("benchmarks/**/*.py")):
        recipe.update(source.read_bytes())
    cache = ROOT / ".pytest_cache" / "checkpoints"
    kept, temporary = cache / recipe.hexdigest()[:12], tmp_path_factory.mktemp("models")
    for stale in set(cache.glob("*")) - {kept}:
        shutil.rmtree(stale, ignore_errors=True)
    kept.mkdir(parents=True, exist_ok=True)

    def write(shape):
        folder = (kept if "tiny" in shape else temporary) / shape
        with open(f"{folder}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                from benchmarks import checkpoint, qwen

                (qwen if shape in qwen.SHAPES else checkpoint).write(shape, f"{folder}.draft")
                os.rename(f"{folder}.draft", folder)
        return folder

    return write


@pytest.fixture(scope="session")
def tiny(write_checkpoint):
    return write_checkpoint("tiny")


@pytest.fixture(scope="session")
def reference(tiny):
    from tests.support.reference import Reference

    return Reference(tiny)


@pytest.fixture(scope="session")
def server(tiny):
    """`chiasm serve` on the tiny model, for every test that does it no harm."""
    from tests.support.servers import CPU_FLOAT32, NO_CANARY, serving

    with serving(tiny, *CPU_FLOAT32, "--session-len=8192", NO_CANARY) as running:
        yield running
