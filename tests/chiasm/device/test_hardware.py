"""GPUs that we cannot run on here, as torch would describe them."""

import pytest
import torch

from chiasm.core.errors import FatalError
from chiasm.device.hardware import check_build, choose_dtype
from chiasm.options import DType

CUDA = torch.device("cuda:0")


@pytest.fixture
def gpu(monkeypatch):
    def pretend(capability, architectures=()):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Tesla V100")
        monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)

    return pretend


@pytest.mark.parametrize("choice", [DType.AUTO, DType.BFLOAT16])
def test_a_gpu_without_bfloat16_gets_float16(gpu, caplog, choice):
    caplog.set_level("WARNING", "chiasm")  # a pipeline in an earlier test may have raised it
    gpu((7, 0))
    assert choose_dtype(choice, CUDA) == torch.float16
    assert "Tesla V100 has no bfloat16" in caplog.text
    gpu((8, 0))
    assert choose_dtype(choice, CUDA) == torch.bfloat16


def test_a_build_of_torch_that_lacks_the_gpu(gpu):
    build = ["sm_75", "sm_80", "sm_90a", "sm_100", "compute_100"]
    for capability in [(7, 5), (8, 9), (9, 0), (12, 0)]:
        gpu(capability, build)
        check_build(CUDA)
    gpu((7, 0), build)
    with pytest.raises(FatalError, match=r"Tesla V100 \(sm_70\).*pip install .*cu126"):
        check_build(CUDA)
