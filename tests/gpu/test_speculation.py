"""Speculation on the Triton kernels, with CUDA graphs and overlapping steps, in float32."""

import contextlib

import pytest
import torch

from tests.support import drafts
from tests.support.metrics import Scrape
from tests.support.pictures import picture, user, words
from tests.support.reference import Reference
from tests.support.servers import Server
from tests.support.submissions import Prompt, exchange

pytestmark = pytest.mark.gpu

OPTIONS = "--dtype=float32", "--kv-cache-tokens=16384", "--max-batch-size=16", "--require-kernels"
# The first has the head sizes of the published Qwen3.5.
RANKS = {"tiny-qwen3.5-heads": 1, "tiny-qwen2.5-vl": 2}


@pytest.fixture(scope="module")
def servers(write_checkpoint, tmp_path_factory):
    """Started together, because each spends most of its start-up compiling on one core."""
    second, started = min(1, torch.cuda.device_count() - 1), {}
    with contextlib.ExitStack() as stack:
        for shape, tp in RANKS.items():
            model, kernels = write_checkpoint(shape), tmp_path_factory.mktemp("kernels")
            ranks = ["--tp=2", f"--device=cuda:0,cuda:{second}"] if tp == 2 else []
            plain = Server(model, *OPTIONS, "--no-speculation")
            server = Server(model, *OPTIONS, *ranks, env={"TRITON_CACHE_DIR": str(kernels)})
            started[shape] = *map(stack.enter_context, (plain, server)), kernels
        yield started


@pytest.mark.parametrize("shape", RANKS)
def test_answers_are_those_without_speculation_and_nothing_compiles(
    servers, write_checkpoint, shape
):
    plain, server, kernels = servers[shape]
    for each in (plain, server):
        each.wait_until(each.healthy)
        assert "CUDA graphs are on" in each.log
    compiled = set(kernels.glob("*/*.cubin"))
    reference = Reference(write_checkpoint(shape))
    prompt = Prompt(reference, [user(picture(1), words(1, 20))])
    requests = drafts.submits(prompt)
    expected = exchange(plain, *requests)
    prompt.check(expected[0])
    drafts.check_predictions(server, requests, expected)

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
    server.wait_until_idle()
