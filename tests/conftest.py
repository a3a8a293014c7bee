import os
import signal

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported

# A shell starts background jobs with SIGINT ignored, which the processes under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite("tests.support")

from benchmarks import checkpoint  # noqa: E402
from tests.support.reference import Reference  # noqa: E402
from tests.support.servers import CPU_FLOAT32, NO_CANARY, serving  # noqa: E402


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def write_checkpoint(tmp_path_factory):
    """Takes a shape of benchmarks/checkpoint.py, and returns its folder."""
    folders = {}

    def write(shape):
        if shape not in folders:
            folders[shape] = tmp_path_factory.mktemp("models") / shape
            checkpoint.write(shape, str(folders[shape]))
        return folders[shape]

    return write


@pytest.fixture(scope="session")
def tiny(write_checkpoint):
    return write_checkpoint("tiny")


@pytest.fixture(scope="session")
def reference(tiny):
    return Reference(tiny)


@pytest.fixture(scope="session")
def server(tiny):
    """`chiasm serve` on the tiny model, for every test that does it no harm."""
    with serving(tiny, *CPU_FLOAT32, "--session-len=8192", NO_CANARY) as running:
        yield running
