"""--kv-cache-dtype fp8."""

import pytest
import torch

from tests.support.in_process import services_in_process
from tests.support.pictures import picture, user, words
from tests.support.reference import Reference
from tests.support.submissions import Prompt, exchange


@pytest.mark.parametrize("shape", ["tiny-qwen2.5-vl", "tiny-qwen3.5"])
def test_it_holds_twice_the_tokens_of_16_bits(shape, write_checkpoint):
    def blocks(**options):
        options |= {"dtype": "bfloat16", "kv_cache_tokens": None, "cache_max_entry_count": 0.01}
        with services_in_process(write_checkpoint(shape), **options) as server:
            return server.load().total_blocks

    assert blocks(kv_cache_dtype="fp8") / blocks() == pytest.approx(2, rel=0.01)


@pytest.mark.parametrize("shape", ["tiny-qwen2.5-vl", "tiny-qwen3.5"])
def test_it_errs_as_transformers_does_with_rounded_keys_and_values(
    shape, write_checkpoint, monkeypatch
):
    def rounding(q, k, v, *arguments, **options):
        if q.shape[2] == len(prompt.ids):  # not in the tower
            k, v = (x.to(torch.float8_e4m3fn).float() for x in (k, v))
        return attention(q, k, v, *arguments, **options)

    model, attention = write_checkpoint(shape), torch.nn.functional.scaled_dot_product_attention
    prompt = Prompt(Reference(model), [user(words(1, 70), picture(1, 448, 448), "Why?")])
    with services_in_process(model, kv_cache_dtype="fp8") as server:
        (answer,) = exchange(server, prompt.submit(1, prompt_logprobs=0))
    ours, ids = torch.tensor([e.logprob for e in answer.scores]), torch.tensor(prompt.ids[1:])
    exact = prompt.logprobs().gather(1, ids[:, None])[:, 0]
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", rounding)
    rounded = prompt.logprobs().gather(1, ids[:, None])[:, 0]
    # A value that lies between two of FP8's may round either way, so they do not agree exactly.
    assert (ours - rounded).abs().mean() < (exact - rounded).abs().mean() / 2
