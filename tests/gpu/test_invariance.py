"""--batch-invariant on the Triton kernels and cuBLAS, with CUDA graphs."""

import asyncio

import pytest

from benchmarks.invariance import compare
from chiasm.v1 import llm_pb2
from tests.support.repacking import quantise
from tests.support.servers import serving
from tests.support.submissions import exchange

pytestmark = pytest.mark.gpu

SMALL = "--dtype=bfloat16", "--kv-cache-tokens=8192", "--max-batch-size=48", "--require-kernels"


def check_preemption_and_a_resume(server):
    """Together the answers outgrow the cache, and the last ones to start lose their blocks."""
    sampling = {"temperature": 1, "top_logprobs": 2}
    requests = [
        llm_pb2.Submit(prompt_ids=range(n, 400), max_tokens=400, sampling=sampling | {"seed": n})
        for n in range(16)
    ]
    before, together = server.load().preemptions, exchange(server, *requests)
    assert server.load().preemptions > before
    assert list(map(results, together)) == [results(*exchange(server, r)) for r in requests]
    requests[0].output_ids.extend(together[0].ids[:333])
    requests[0].cache_salt = "elsewhere"
    assert results(*exchange(server, requests[0])) == results(together[0])[333:]


def results(answer):
    return [(update.token_id, update.logprobs) for update in answer.tokens]


def under_load(model, count, *options):
    with serving(model, *SMALL, *options) as server:
        counts = asyncio.run(compare(server.url, count=count))
        print(counts)
        assert counts["cache hits"] and counts["accepted drafts"]
        if "--batch-invariant" in options:
            check_preemption_and_a_resume(server)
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
