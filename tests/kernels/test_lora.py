"""The LoRA kernels against their reference op, on a GPU or else in the interpreter."""

import pytest
import torch

from chiasm_kernels import Probes, reference, triton_ops
from chiasm_kernels.lora import LoraWeights
from chiasm_kernels.probes import disagreement

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
DTYPE = torch.float16

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on masked lanes


def random_weights(adapters, rank, inputs, runs, gated=False):
    parts, outputs = (
        1 + max(part for *_, part in runs),
        2 * runs[0][1] if gated else runs[-1][1] + 3,
    )
    a = torch.randn(adapters, parts * rank, inputs) * inputs**-0.5
    b = torch.randn(adapters, rank, outputs) * rank**-0.5
    return LoraWeights.of(a.to(DEVICE, DTYPE), b.to(DEVICE, DTYPE), runs, gated=gated)


@pytest.mark.parametrize(
    "tokens, adapters, rank, inputs, runs, gated",
    [
        (33, 9, 16, 1100, ((0, 130, 0), (130, 135, 2), (140, 150, 1)), False),
        (260, 2, 16, 1100, ((0, 40, 0), (40, 48, 1), (48, 56, 2)), False),
        (20, 3, 48, 72, ((0, 131, 0), (131, 262, 1)), True),
        (260, 2, 128, 72, ((0, 24, 0), (24, 48, 1)), True),
        (5, 1, 16, 72, ((0, 24, 0),), True),
    ],
    ids=["split and unaligned", "large", "gated in slabs", "large and gated", "only a gate"],
)
def test_the_kernels_equal_their_reference(tokens, adapters, rank, inputs, runs, gated):
    like, probes = random_weights(adapters, rank, inputs, runs, gated), Probes(DEVICE, DTYPE)
    actual, expected = (
        probes.run_lora(ops.add_lora, like, (tokens,)) for ops in (triton_ops, reference)
    )
    assert disagreement(actual, expected, DTYPE) is None


@pytest.mark.parametrize("ids", [[0], [2], [0, 2, 1, 0, 2]], ids=str)
def test_a_row_sees_only_its_own_adapter_and_inputs(ids):
    """The result is fp32 with gaps between its rows, as a router's is."""
    weights, ids = random_weights(2, 16, 64, ((0, 29, 0),)), torch.tensor(ids, device=DEVICE).int()
    x, y = torch.randn(5, 64, device=DEVICE, dtype=DTYPE), torch.randn(5, 64, device=DEVICE)
    x[4] = torch.nan
    actual, expected = (
        ops.add_lora(x, y.clone()[:, :32], weights, ids)[:4] for ops in (triton_ops, reference)
    )
    assert disagreement([actual], [expected], DTYPE) is None
    changed = (actual != y[:4, :32]).any(1)
    assert torch.equal(changed, ids.expand(5)[:4] > 0)
