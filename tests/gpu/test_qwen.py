"""The Qwen models on the Triton kernels, with CUDA graphs, against transformers."""

import contextlib

import pytest
import torch

from tests.support.precision import CONVERSATIONS, ask_all, assert_error_within_twice_transformers
from tests.support.reference import Reference
from tests.support.repacking import quantise
from tests.support.servers import serving

pytestmark = pytest.mark.gpu

SMALL = "--kv-cache-tokens=131072", "--max-batch-size=16", "--require-kernels"
# A shape, and how it is quantised. The last has the head sizes of the published Qwen3.5.
CASES = [
    ("tiny-qwen2.5-vl", None),
    ("tiny-qwen3-vl-moe", None),
    ("tiny-qwen3.5-blocks", "ct-w4a16-32-zeros"),
    ("tiny-qwen3.5-blocks", "fp8-blocks"),
    ("tiny-qwen3.5-heads", None),
]


@pytest.mark.parametrize("shape, form", CASES)
def test_bfloat16_errs_at_most_twice_as_much_as_transformers(
    shape, form, write_checkpoint, tmp_path
):
    model = exact = write_checkpoint(shape)
    if form:
        model, exact = quantise(model, tmp_path, form)
    with _serving(model, "--dtype=bfloat16") as server:
        # In the second round, the long prompts resume from the prefix cache.
        replies = [ask_all(server) for _ in range(2)]
    assert all(reply.usage.prompt_tokens_details.cached_tokens for reply in replies[1][:4])
    assert_error_within_twice_transformers(
        exact, torch.bfloat16, *replies, fp8=form == "fp8-blocks"
    )


def test_float32_on_two_ranks_matches_transformers(write_checkpoint):
    model, second = write_checkpoint("tiny-qwen3.5-moe"), min(1, torch.cuda.device_count() - 1)
    with _serving(model, "--dtype=float32", "--tp=2", f"--device=cuda:0,cuda:{second}") as server:
        replies = ask_all(server)
    reference = Reference(model)
    for messages, reply in zip(CONVERSATIONS, replies, strict=True):
        reference.check(messages, reply)


@contextlib.contextmanager
def _serving(model, *options):
    with serving(model, *SMALL, *options) as server:
        assert "CUDA graphs are on" in server.log
        yield server
