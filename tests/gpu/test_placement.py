"""The options of vLLM's that decide what a GPU holds."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.pictures import picture, user, words
from tests.support.servers import serving

pytestmark = pytest.mark.gpu

MESSAGES = [[user(picture(n, 448, 448), words(n, 20))] for n in range(8)]


def test_gpu_memory_utilization_is_the_share_that_a_server_takes(tiny, reference):
    """Nothing else may take or free GPU memory meanwhile."""
    free, total = torch.cuda.mem_get_info()
    with serving(tiny, "--dtype=float32", "--gpu-memory-utilization=0.5") as server:
        reference.check(MESSAGES[0], server.chat(MESSAGES[0]))
        share = (free - torch.cuda.mem_get_info()[0]) / total
    print(f"it took {share:.3f}")
    assert 0.45 < share <= 0.5


def test_data_parallel_replicas_share_the_requests(tiny, reference):
    devices = f"--device=cuda:0,cuda:{min(1, torch.cuda.device_count() - 1)}"
    options = "--dtype=float32", "--kv-cache-tokens=8192", "--data-parallel-size=2", devices
    with serving(tiny, *options) as server, ThreadPoolExecutor(len(MESSAGES)) as pool:
        assert len(re.findall("CUDA graphs are on", server.log)) == 2
        replies = list(pool.map(server.chat, MESSAGES))
    for messages, reply in zip(MESSAGES, replies, strict=True):
        reference.check(messages, reply)
