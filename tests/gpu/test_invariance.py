"""--batch-invariant on the Triton kernels and cuBLAS, with CUDA graphs."""

import asyncio

import pytest

from benchmarks.invariance import compare
from tests.support.repacking import quantise
from tests.support.servers import serving

pytestmark = pytest.mark.gpu

SMALL = "--dtype=bfloat16", "--kv-cache-tokens=8192", "--max-batch-size=48", "--require-kernels"


def under_load(model, count, *options):
    with serving(model, *SMALL, *options) as server:
        counts = asyncio.run(compare(server.url, count=count))
        print(counts, "preemptions:", server.load().preemptions)
        assert counts["cache hits"] and server.load().preemptions
    return counts["other tokens"], counts["other log-probabilities"]


@pytest.mark.parametrize(
    "shape, form, options",
    [
        ("tiny-qwen3.5-heads", None, ["--quantization=fp8", "--kv-cache-dtype=fp8"]),
        ("tiny-qwen3.5-moe", None, []),
        ("tiny-qwen3.5-blocks", "fp8-blocks", []),
        ("tiny", None, []),
    ],
)
def test_answers_under_load_equal_those_alone(shape, form, options, write_checkpoint, tmp_path):
    model = write_checkpoint(shape)
    if form:
        model, _ = quantise(model, tmp_path, form)
    assert under_load(model, 250, "--batch-invariant", *options) == (0, 0)


def test_they_differ_without_the_flag(write_checkpoint):
    assert under_load(write_checkpoint("tiny-qwen3.5-moe"), 250)[1] > 0
