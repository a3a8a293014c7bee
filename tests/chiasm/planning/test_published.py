"""The true shapes of published models, loaded on the meta device, and their memory plans."""

import dataclasses
import json
import math
from types import SimpleNamespace

import pytest
import torch

from benchmarks.checkpoint import awq_layer
from chiasm.device.weights import Weights
from chiasm.models import describe
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.shapes import stored_shapes
from chiasm.planning.memory import plan_memory, weight_bytes
from chiasm.planning.sharding import split_decoder
from chiasm_encoder.tower import load_tower
from chiasm_kernels import Kernels
from chiasm_llm.rank.model.loader import load_decoder
from tests.support import configs, published

PARAMETERS = {
    "InternVL2-1B": 938_158_976,
    "InternVL2-2B": 2_205_754_368,
    "InternVL2-4B": 4_146_855_936,
    "InternVL2-8B": 8_075_365_376,
    "InternVL2-26B": 25_514_186_112,
    "InternVL3-1B": 938_193_024,
    "InternVL3-8B": 7_944_373_760,
    "InternVL3-38B": 38_388_164_992,
    "InternVL3-1B-hf": 938_193_024,
    "InternVL3-2B-hf": 2_088_957_440,
    "InternVL3-8B-hf": 7_944_373_760,
    "InternVL3-14B-hf": 15_117_256_704,
    "InternVL3-38B-hf": 38_388_164_992,
    "Phi-3-vision-128k-instruct": 4_146_621_440,
    # From here on the configs are rebuilt.
    "InternVL-Chat-V1-5": 25_514_186_112,
    "InternVL2-40B": 40_068_684_160,
    "InternVL2-Llama3-76B": 76_262_358_400,
    "InternVL3_5-38B": 38_390_405_504,
    "internlm2-chat-20b": 19_861_149_696,
    "InternVL-Chat-V1-5-AWQ": 25_514_186_112,
    "InternVL2-40B-AWQ": 40_068_684_160,
    "InternVL2-Llama3-76B-AWQ": 76_262_358_400,
}
# Phi-3-vision stores the last block and the last norm of its tower, and uses neither.
UNUSED = {"Phi-3-vision-128k-instruct": 12 * 1024**2 + 13 * 1024 + 2 * 1024}
# An A40 or L40S has 45 GiB of its 48 GB to give.
GPU_BYTES = 45 << 30


class Counting(Weights):
    parameters = 0

    def read_as_stored(self, name, *part):
        tensor = super().read_as_stored(name, *part)
        each = {"qweight": 8, "qzeros": 0, "scales": 0}.get(name.rpartition(".")[2], 1)
        self.parameters += each * tensor.numel()
        return tensor


def write_config(name, folder):
    config = configs.REBUILT.get(name) or configs.published(name)
    published.write_json(folder / "config.json", config)
    return config, Checkpoint.open(str(folder))


@pytest.mark.parametrize("name", PARAMETERS)
def test_parameter_count_and_shards(name, tmp_path):
    config, checkpoint = write_config(name, tmp_path)
    with torch.device("meta"):
        published.save(tmp_path, config, published.Model(config).tensors(), "pytorch_model.bin")
    spec = describe(checkpoint)
    weights = Counting(checkpoint, spec, torch.device("meta"), torch.bfloat16)

    def count(decoder, ranks, rank):
        weights.parameters, group = 0, SimpleNamespace(rank=rank)
        load_decoder(decoder, weights, split_decoder(decoder, ranks), group, Kernels())
        return weights.parameters

    count(spec.decoder, 1, 0)
    if spec.vision:
        load_tower(spec.vision, spec.decoder.hidden, weights, Kernels())
    assert weights.parameters + UNUSED.get(name, 0) == PARAMETERS[name]

    decoder = dataclasses.replace(spec.decoder, layers=1, max_positions=1)
    whole = count(decoder, 1, 0)
    for ranks in (2, 4, 8):
        counts = [count(decoder, ranks, rank) for rank in range(ranks)]
        # Norms are on every rank, and so is a KV head on each rank that shares it.
        assert whole < sum(counts) < 1.01 * whole
        assert max(counts) < 1.05 * whole / ranks


def test_phi3_vision_tensors_are_those_of_the_published_index(tmp_path):
    name = "Phi-3-vision-128k-instruct"
    index = configs.shared(f"configs/extra/{name}.model.safetensors.index.json")
    index, shapes = (
        json.loads(index.read_text()),
        stored_shapes(describe(write_config(name, tmp_path)[1])),
    )
    assert shapes.keys() == index["weight_map"].keys()
    assert 2 * sum(map(math.prod, shapes.values())) == index["metadata"]["total_size"]


def test_the_tests_pack_awq_as_lmdeploy_does():
    weight = torch.arange(8.0)[:, None].repeat(1, 128)
    weight[:, 1:3] = torch.tensor([0, 15])
    stored, rounded = awq_layer("x.weight", weight)
    assert stored["x.qweight"][0].tolist() == [0x75316420]
    assert torch.equal(rounded, weight)


def spec_of(name, folder):
    return describe(write_config(name, folder)[1])


@pytest.mark.parametrize(
    "name, ranks, weights_gb",
    [("InternVL2-Llama3-76B", 4, 141.1), ("InternVL2-Llama3-76B-AWQ", 2, 40.6)],
)
def test_the_76b_fits_on_48_gb_gpus_beside_its_tower(name, ranks, weights_gb, tmp_path):
    spec = spec_of(name, tmp_path)
    plan = plan_memory(spec, [GPU_BYTES] * ranks, encoders_beside=[0])
    first, *others = plan.gpus
    assert plan.cache_tokens > 6 * spec.decoder.max_positions
    assert sum(gpu.weight_bytes for gpu in plan.gpus) / 1e9 == pytest.approx(weights_gb, abs=0.1)
    assert 11e9 < first.encoder_bytes < 15e9 and not any(gpu.encoder_bytes for gpu in others)
    assert all(len(first.shard.mlp) < len(gpu.shard.mlp) for gpu in others)
    assert [n for shard in plan.shards for n in shard.mlp] == list(range(spec.decoder.mlp))
    assert all(shard.mlp.start % 128 == 0 for shard in plan.shards)

    even = weight_bytes(spec.decoder, split_decoder(spec.decoder, ranks)[0], 2)
    spare_if_even = first.spare_bytes + first.weight_bytes - even
    assert 0.8 * spare_if_even / first.token_bytes < 0.7 * plan.cache_tokens


def test_the_mlp_stays_even_where_memory_is_ample(tmp_path):
    spec = spec_of("InternVL-Chat-V1-5", tmp_path)
    plan = plan_memory(spec, [79 << 30] * 2, encoders_beside=[0])
    assert plan.shards == split_decoder(spec.decoder, 2)


def test_a_model_that_does_not_fit(tmp_path):
    plan = plan_memory(
        spec_of("InternVL2-Llama3-76B", tmp_path), [GPU_BYTES] * 2, encoders_beside=[0]
    )
    assert plan.cache_tokens == 0
    assert all(line.endswith("GiB short") for line in plan.lines())
