"""Penalties reach their own row and token, however the logits are laid out."""

from array import array
from types import SimpleNamespace

import pytest
import torch

from chiasm.core.generation import Sampling
from chiasm_llm.rank.sampling.penalties import apply_penalties


def chunk(**sampling):
    request = SimpleNamespace(
        sampling=Sampling(**sampling), adjusts_logits=True, tokens=array("i", [1]), prompt_tokens=1
    )
    return SimpleNamespace(request=request, draws=True)


@pytest.mark.parametrize("row_stride", [3, 8])
def test_each_update_lands_in_its_row(row_stride):
    logits = torch.full((3, row_stride), 4.0)[:, :3]
    chunks = [chunk(), chunk(repetition_penalty=2), chunk(logit_bias={0: -1, 2: 5})]
    apply_penalties(SimpleNamespace(chunks=chunks), logits)
    assert logits.tolist() == [[4, 4, 4], [4, 2, 4], [3, 4, 9]]
