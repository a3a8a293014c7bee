"""Tiny models of the families that differ on a GPU, and the true shape of InternVL2-26B."""

import functools
import math

import pytest
import torch

from tests.support import configs, published, vocabularies
from tests.support.families import FAMILIES, Oracle, check_conversation
from tests.support.pictures import picture, user
from tests.support.reference import LOGPROB_TOLERANCE
from tests.support.servers import serving

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", ["InternVL2-26B-AWQ", "InternVL3_5", "Phi-3-vision"])
def test_a_family_matches_transformers(name, tmp_path):
    oracle, limits = (
        Oracle(FAMILIES[name], tmp_path),
        ("--kv-cache-tokens=8192", "--max-batch-size=4"),
    )
    with serving(tmp_path, "--dtype=float32", *limits) as server:
        assert "falls back" not in server.log
        # A GPU's resize may be one level off Pillow's.
        check_conversation(oracle, [server], LOGPROB_TOLERANCE)


@functools.cache
def random_tensor(shape):
    """Tensors of one shape share their memory, so the file has 2 GB in place of 51."""
    values = torch.randn(shape, device="cuda")
    values = 1 + values / 8 if len(shape) == 1 else values * math.prod(shape[1:]) ** -0.5
    return values.bfloat16().cpu()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if torch.cuda.mem_get_info()[0] < 60 << 30:
        pytest.skip("needs 60 GiB of GPU memory")
    folder = tmp_path_factory.mktemp("26b")
    config = configs.REBUILT["InternVL-Chat-V1-5"]  # InternVL2-26B has the same sizes
    with torch.device("meta"):
        shapes = {name: t.shape for name, t in published.Model(config).tensors().items()}
    assert sum(map(math.prod, shapes.values())) == 25_514_186_112
    tensors = {name: random_tensor(shape) for name, shape in shapes.items()}
    published.save(folder, config, tensors, "pytorch_model.bin")
    vocabularies.internlm2(folder)
    return folder


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_an_image_gets_finite_numbers(folder, dtype):
    with serving(folder, f"--dtype={dtype}", "--kv-cache-tokens=8192") as server:
        reply = server.chat([user(picture(0, 640, 480), "What is this?")])
        assert "falls back" not in server.log
    logprobs = [entry.logprob for entry in reply.choices[0].logprobs.content]
    assert reply.usage.prompt_tokens > 13 * 256
    assert len(logprobs) == 8 and all(-math.log(92553) < value <= 0 for value in logprobs)
