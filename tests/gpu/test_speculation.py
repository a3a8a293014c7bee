"""Speculation on the Triton kernels, with CUDA graphs and overlapping steps, in float32."""

import contextlib

import pytest
import torch

from benchmarks import qwen
from tests.support import drafts
from tests.support.metrics import Scrape
from tests.support.pictures import picture, user, words
from tests.support.reference import Reference
from tests.support.servers import Server
from tests.support.submissions import Prompt, exchange

pytestmark = pytest.mark.gpu

OPTIONS = "--dtype=float32", "--kv-cache-tokens=16384", "--max-batch-size=16", "--require-kernels"
# A shape, and the options of its speculating server. The first has Qwen3.5's published head sizes.
CASES = {
    "hybrid": ("tiny-qwen3.5-heads", []),
    "two ranks": ("tiny-qwen2.5-vl", ["--tp=2", "--device=cuda:0,cuda:{second}"]),
    "mtp": ("tiny-qwen3.5-heads", ["--draft-sources=prediction,mtp"]),
}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """Started together, because each spends most of its start-up compiling on one core."""
    second, plain, started = min(1, torch.cuda.device_count() - 1), {}, {}
    with contextlib.ExitStack() as stack:
        for name, (shape, options) in CASES.items():
            if shape not in plain:
                qwen.write(shape, model := tmp_path_factory.mktemp("model"), mtp="3.5" in shape)
                plain[shape] = (
                    model,
                    stack.enter_context(Server(model, *OPTIONS, "--no-speculation")),
                )
            kernels = tmp_path_factory.mktemp("kernels")
            options = [*OPTIONS, *(option.format(second=second) for option in options)]
            server = Server(plain[shape][0], *options, env={"TRITON_CACHE_DIR": str(kernels)})
            started[name] = *plain[shape], stack.enter_context(server), kernels
        yield started


@pytest.mark.parametrize("case", CASES)
def test_answers_are_those_without_speculation_and_nothing_compiles(servers, case):
    model, plain, server, kernels = servers[case]
    for each in (plain, server):
        each.wait_until(each.healthy)
        assert "CUDA graphs are on" in each.log
    compiled = set(kernels.glob("*/*.cubin"))
    reference = Reference(model)
    prompt = Prompt(reference, [user(picture(1), words(1, 20))])
    requests = drafts.submits(prompt)
    expected = exchange(plain, *requests)
    prompt.check(expected[0])
    drafts.check_predictions(server, requests, expected)
    drafts.assert_same(exchange(server, *requests), expected)

    # Long prompts keep arriving, so drafts share steps with prefill.
    crowd = [Prompt(reference, [user(words(n, 900))]).submit(30 + 3 * n) for n in range(24)]
    expected = exchange(plain, *crowd)
    answers = exchange(server, *drafts.predicting(crowd, expected))
    drafts.assert_same(answers, expected)
    assert any(map(drafts.accepted, answers))

    assert compiled and set(kernels.glob("*/*.cubin")) == compiled
    metrics = Scrape(server.http.get("/metrics").text)
    right = metrics("chiasm_llm_accepted_draft_tokens_total", source="prediction")
    assert 0 < right < metrics("chiasm_llm_draft_tokens_total", source="prediction")
    assert bool(metrics("chiasm_llm_draft_tokens_total", source="mtp")) == (case == "mtp")
    server.wait_until_idle()
