"""Copies on their own stream keep their order with the kernels. Each race lasts milliseconds."""

import pytest
import torch

from chiasm.device.copier import Copier

pytestmark = pytest.mark.gpu

CUDA = torch.device("cuda")


def test_a_kernel_waits_for_the_upload_before_it():
    copier, source = Copier(CUDA), torch.empty(1 << 26, pin_memory=True)
    # The first turn also loads kernels and allocates, which would hide a race.
    for value in (1, 2, 3):
        (uploaded,) = copier.upload([source.fill_(value)])
        assert uploaded.min().item() == uploaded.max().item() == value


def test_a_download_waits_for_the_kernels_before_it():
    copier, counts = Copier(CUDA), torch.zeros(1 << 26, device=CUDA)
    for turn in (1, 2, 3):
        for _ in range(100):
            counts += 1
        (downloaded,), event = copier.download([counts[-1000:]])
        event.synchronize()
        assert downloaded.tolist() == [100 * turn] * 1000
