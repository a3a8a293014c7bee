"""The sampling kernel's shortcut through a few lanes, against the reference op."""

import pytest
import torch

from chiasm_kernels import reference, triton_ops

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
VOCAB, LANES = 248_320 if torch.cuda.is_available() else 20_001, 8192
SETTINGS = [(0.7, 20, 0.8, 0), (1, 128, 1, 0), (3, 129, 0.9, 0), (1, 1, 1, 0), (0.1, 0, 0.9, 0.01)]


def in_one_lane(logits):
    logits[5::LANES] += 20


def tied_in_too_many_lanes(logits):
    logits[: 200 * 7 : 7] = 30


def fewer_allowed_than_k(logits):
    logits[3:-2] -= 1e35


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on masked lanes
@pytest.mark.parametrize("change", [in_one_lane, tied_in_too_many_lanes, fewer_allowed_than_k])
def test_the_best_logits_may_lie_anywhere(change):
    generator, copies = torch.Generator().manual_seed(0), 40 if DEVICE.type == "cuda" else 1
    logits = 2 * torch.randn(copies * len(SETTINGS), VOCAB, generator=generator)
    for row in logits:
        change(row)
    keys = torch.randint(1 << 30, (len(logits), 2), generator=generator, dtype=torch.int32)
    arguments = [x.to(DEVICE) for x in (logits, torch.tensor(SETTINGS * copies), keys)]
    assert torch.equal(triton_ops.sample(*arguments), reference.sample(*arguments))
