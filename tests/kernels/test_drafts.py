"""A DeltaNet token gives the same bits alone, deferred, among others, in a draft and replayed."""

from array import array

import pytest
import torch

from chiasm_kernels import Probes, cpu_ops, triton_ops
from chiasm_kernels.recurrent import DEFERRED_UPDATES, Decoding, plan_states
from chiasm_kernels.reference.delta_net import load_state

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SMALL, ONE_WARP, PUBLISHED = (1, 2, 16, 32, 4), (4, 8, 32, 32, 4), (16, 32, 128, 128, 4)
# After so many, no update is deferred, and the stored matrices can be compared.
TOKENS = 1 + 3 * (DEFERRED_UPDATES + 1)
# Each step's known tokens, the right part of its draft, and the wrong part.
STEPS = [(2, 2, 1), (1, 0, 3), (1, 4, 0), (3, 0, 0)]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # NumPy's, on masked lanes
@pytest.mark.parametrize(
    "operation, device, dtype, sizes",
    [
        (cpu_ops.deltanet, torch.device("cpu"), torch.float32, SMALL),
        (triton_ops.deltanet, DEVICE, torch.float16, SMALL),
        pytest.param(triton_ops.deltanet, DEVICE, torch.bfloat16, ONE_WARP, marks=pytest.mark.gpu),
        pytest.param(triton_ops.deltanet, DEVICE, torch.float32, ONE_WARP, marks=pytest.mark.gpu),
        pytest.param(triton_ops.deltanet, DEVICE, torch.bfloat16, PUBLISHED, marks=pytest.mark.gpu),
    ],
    ids=["cpu", "triton", "one-warp", "float32", "published"],
)
def test_drafts_change_no_bit_of_results_or_state(operation, device, dtype, sizes):
    probes = Probes(device, dtype, deltanet_sizes=sizes)
    weights, cache, (plain, drafting, log) = probes.deltanet_layer(3)
    inputs = probes.deltanet_inputs(weights, TOKENS)

    def step(state, start, known, right=0, wrong=0, replayed=0):
        rows = [x[start : start + known + right] for x in inputs]
        rows = [torch.cat([x, x.new_full((wrong, x.shape[1]), torch.nan)]) for x in rows]
        work = state if start else None, [(known, state)], Decoding(right + wrong, replayed, log)
        metadata = plan_states([work], array("i")).to(device)
        return operation(*rows, weights, cache, metadata)[: known + right]

    expected, results, replayed = [step(plain, n, 1) for n in range(TOKENS)], [], 0
    for known, right, wrong in STEPS:
        results += step(drafting, len(results), known, right, wrong, replayed).split(1)
        replayed = right
    assert torch.equal(torch.cat(results), torch.cat(expected))
    states = (
        load_state(weights, cache, torch.tensor(s, device=device), 0) for s in (plain, drafting)
    )
    assert all(map(torch.equal, *states))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_decoding_writes_a_matrix_only_when_its_record_has_no_room_for_the_update():
    probes = Probes(DEVICE, torch.float16, deltanet_sizes=SMALL)
    weights, cache, (state,) = probes.deltanet_layer(1)
    inputs = probes.deltanet_inputs(weights, TOKENS)
    matrix, writes = cache.matrices[0, 1, : weights.key_size * weights.value_size], []
    for n in range(TOKENS):
        before, work = matrix.clone(), (state if n else None, [(1, state)], Decoding())
        metadata = plan_states([work], array("i")).to(DEVICE)
        triton_ops.deltanet(*(x[n : n + 1] for x in inputs), weights, cache, metadata)
        if not torch.equal(before, matrix):
            writes.append(n)
    assert writes == [0, 4, 8, 12]
