"""With --batch-invariant, tokens and log-probabilities are the same bit for bit."""

import asyncio

import pytest

from benchmarks.invariance import compare
from chiasm.v1 import llm_pb2
from tests.support import drafts
from tests.support.in_process import services_in_process, serving_in_process
from tests.support.pictures import picture, user, words
from tests.support.reference import Reference
from tests.support.servers import CPU_FLOAT32, NO_CANARY, serving
from tests.support.submissions import Prompt, exchange

HYBRID = "tiny-qwen3.5-moe"
# Enough to start several requests, and too little to finish them all.
CACHE_TOKENS = {HYBRID: 704, "tiny-qwen3-vl": 448}


def under_load(model, count, **options):
    with serving_in_process(model, overlap=False, **options) as server:
        return asyncio.run(compare(server.url, count=count, most_words=90, most_px=120))


def results(answer):
    return [(update.token_id, update.logprobs) for update in answer.tokens], answer.scores


def test_answers_under_load_equal_those_alone_only_with_the_flag(write_checkpoint):
    model = write_checkpoint("tiny-qwen3.5")
    counts = under_load(model, 12, batch_invariant=True)
    assert (counts["other tokens"], counts["other log-probabilities"]) == (0, 0)
    assert counts["cache hits"]
    assert under_load(model, 8)["other log-probabilities"] > 0


@pytest.mark.parametrize(
    "shape, dtype, options",
    [(HYBRID, "float32", {}), ("tiny-qwen3-vl", "bfloat16", {"quantization": "fp8"})],
)
def test_speculation_preemption_and_a_resume_elsewhere(shape, dtype, options, write_checkpoint):
    model = write_checkpoint(shape)
    prompt = Prompt(Reference(model), [user(words(1, 50), picture(1), words(2, 5))])
    requests = [prompt.submit(130, seed=seed, temperature=1) for seed in range(3)]
    scored = prompt.submit(prompt_logprobs=2)
    options = options | {"dtype": dtype, "batch_invariant": True}
    with services_in_process(model, speculation=False, overlap=False, **options) as server:
        *expected, expected_scores = (exchange(server, each)[0] for each in (*requests, scored))
    if dtype == "float32":
        prompt.check(expected_scores)

    resumed = llm_pb2.Submit(output_ids=expected[0].ids[:45])
    resumed.MergeFrom(requests[0])
    with services_in_process(model, kv_cache_tokens=CACHE_TOKENS[shape], **options) as server:
        # Whether the requests meet in a full cache depends on when their pictures are encoded.
        for _ in range(5):
            *answers, scores = exchange(server, *drafts.predicting(requests, expected), scored)
            assert list(map(results, answers)) == list(map(results, expected))
            assert results(scores) == results(expected_scores)
            if server.load().preemptions:
                break
        assert server.load().preemptions and any(map(drafts.accepted, answers))
        (rest,) = exchange(server, resumed)
    assert results(rest)[0] == results(expected[0])[0][45:]


def test_three_ranks_sum_in_one_order(tiny, reference):
    """In processes of their own, since it is the real all-reduce whose order varies."""
    requests = [Prompt(reference, [user(words(n, 30 * n + 3))]).submit(5) for n in range(4)]
    options = *CPU_FLOAT32, NO_CANARY, "--tp=3", "--batch-invariant", "--no-prefix-caching"
    with serving(tiny, *options) as server:
        alone = [exchange(server, request)[0] for request in requests]
        assert list(map(results, exchange(server, *requests))) == list(map(results, alone))
