"""The published Qwen configs, loaded on the meta device, and their memory plans."""

import dataclasses
import json
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers as tf

from chiasm.device.weights import Weights
from chiasm.models import describe
from chiasm.models.checkpoint import Checkpoint
from chiasm.planning.memory import plan_memory, weight_bytes
from chiasm.planning.sharding import split_decoder
from chiasm_encoder.tower import load_tower
from chiasm_kernels import Kernels
from chiasm_kernels.recurrent import history_start
from chiasm_llm.rank.model.loader import load_decoder
from tests.support import configs


def describe_published(name, folder):
    shutil.copy(configs.shared(f"qwen/{name}.json"), folder / "config.json")
    config = json.loads((folder / "config.json").read_text())
    processor = {"patch_size": config["vision_config"]["patch_size"]}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    checkpoint = Checkpoint.open(str(folder))
    return checkpoint, describe(checkpoint)


@pytest.mark.parametrize("name", ["Qwen3.5-9B", "olmOCR-2-7B-1025"])
def test_the_model_loads_and_its_weights_are_planned_to_the_percent(name, tmp_path):
    checkpoint, spec = describe_published(name, tmp_path)
    with torch.device("meta"):
        model = tf.AutoModelForImageTextToText.from_config(tf.AutoConfig.from_pretrained(tmp_path))
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    weights = Weights(checkpoint, spec, torch.device("meta"), torch.bfloat16)
    load_tower(spec.vision, spec.decoder.hidden, weights, Kernels())
    decoder = dataclasses.replace(spec.decoder, max_positions=1)
    parameters = model.num_parameters() - model.model.visual.num_parameters()
    for ranks in (1, 2, 4):
        shards = split_decoder(decoder, ranks)
        load_decoder(decoder, weights, shards, SimpleNamespace(rank=ranks - 1), Kernels())
        planned = sum(weight_bytes(decoder, shard, 2) for shard in shards)
        assert planned == pytest.approx(2 * parameters, rel=0.01)


def test_a_hybrid_model_keeps_kv_for_its_attention_layers_and_state_for_the_rest(tmp_path):
    _, spec = describe_published("Qwen3.5-9B", tmp_path)
    (gpu,) = plan_memory(spec, [45 << 30], encoders_beside=[0]).gpus
    assert gpu.token_bytes == 8 * 2 * 4 * 256 * 2
    # The matrices alone are 24 * 32 * 128 * 128 * 4 bytes, which is 48 MiB.
    assert gpu.cache.state_blocks * gpu.cache.block_bytes == 54 << 20


def test_the_planned_record_holds_what_the_kernels_keep_in_it(tmp_path):
    """The planner cannot import the kernels, which need torch, so it repeats their sizes."""
    _, spec = describe_published("Qwen3.5-9B", tmp_path)
    (gpu,) = plan_memory(spec, [45 << 30], encoders_beside=[0]).gpus
    history_bytes = 3 * (3 * 128) * 2
    assert 0 <= gpu.cache.record_bytes - 4 * history_start(128, 128) - history_bytes < 64
