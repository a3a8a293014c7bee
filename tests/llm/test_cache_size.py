"""How --gpu-memory-utilization sizes the cache."""

from types import SimpleNamespace

import pytest

from chiasm.core.errors import FatalError
from chiasm.options import LlmOptions
from chiasm_llm.rank.memory import beyond_utilization, cache_blocks

GIB = 1 << 30


def cache_gib(foreign_gib=0, **options):
    """On a GPU of 80 GiB, of which the model and its working memory take 20."""
    llm, spare_bytes = LlmOptions(**options), (60 - foreign_gib) * GIB
    unshared_bytes = beyond_utilization(llm, 80 * GIB, foreign_gib * GIB)
    return cache_blocks(
        llm, spare_bytes, SimpleNamespace(block_bytes=GIB), 0, "cuda:0", unshared_bytes
    )


@pytest.mark.parametrize(
    "share, foreign_gib, expected", [(0.75, 0, 40), (0.5, 0, 20), (0.5, 40, 20), (0.75, 40, 20)]
)
def test_the_share_is_of_the_whole_gpu_and_counts_only_this_server(share, foreign_gib, expected):
    assert cache_gib(foreign_gib, gpu_memory_utilization=share) == expected


def test_it_outranks_the_share_of_what_is_left_but_not_an_exact_size():
    assert cache_gib() == 48
    assert cache_gib(gpu_memory_utilization=0.5, kv_cache_tokens=64 * 50) == 50


def test_a_share_that_the_model_fills_is_refused():
    with pytest.raises(FatalError, match="Raise --gpu-memory-utilization"):
        cache_gib(gpu_memory_utilization=0.25)
