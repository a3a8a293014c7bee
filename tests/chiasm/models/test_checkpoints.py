"""Checkpoints that must load, and those that must be refused by name."""

import json
import shutil
from fractions import Fraction

import huggingface_hub
import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.checkpoint import AWQ
from chiasm.core.errors import FatalError
from chiasm.device.weights import Weights
from chiasm.models import describe
from chiasm.models.checkpoint import Checkpoint
from tests.support import configs, published

NORM = "language_model.model.norm.weight"


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


def open_weights(folder):
    checkpoint = Checkpoint.open(str(folder))
    return Weights(checkpoint, describe(checkpoint), torch.device("cpu"), torch.float32)


def rewrite(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "new")
    (folder / "new").replace(folder / "model.safetensors")


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda t: {n: t[n] for n in t if n != NORM}, f"lacks tensors: {NORM}"),
        (lambda t: t | {"adapter.weight": torch.ones(1)}, "unexpected tensors: adapter.weight"),
        (lambda t: t | {NORM: torch.ones(7)}, r"has shape \[7\], but config.json implies \[256\]"),
    ],
)
def test_wrong_tensors(folder, change, message):
    rewrite(folder, change)
    with pytest.raises(FatalError, match=message):
        open_weights(folder)


def test_truncated_weights(folder):
    file = folder / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(FatalError, match=r"model\.safetensors .* is truncated or corrupt"):
        open_weights(folder)


def test_the_second_spelling_of_tensor_names(folder):
    def respell(name):
        if name.startswith("language_model.lm_head"):
            return name.removeprefix("language_model.")
        return "model." + name.replace("language_model.model.", "language_model.")

    expected = load_file(folder / "model.safetensors")[NORM][10:20].clone()
    rewrite(folder, lambda tensors: {respell(name): tensors[name] for name in tensors})
    assert torch.equal(open_weights(folder).read(NORM, range(10, 20)), expected)


def compressed(kind, bits, packing, **weights):
    group = {"weights": {"type": kind, "num_bits": bits, **weights}}
    settings = {"quant_method": "compressed-tensors", "format": packing}
    return {"quantization_config": settings | {"config_groups": {"group_0": group}}}


@pytest.mark.parametrize(
    "section, change, message",
    [
        (None, {"architectures": ["MambaForCausalLM"]}, "the architecture MambaForCausalLM"),
        (None, {"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ("text_config", {"model_type": "gemma3"}, "gemma3"),
        ("text_config", {"rope_parameters": {"rope_type": "proportional"}}, "proportional"),
        ("text_config", {"hidden_size": "wide"}, "bad value"),
        ("text_config", {"num_key_value_heads": 3}, "8 attention heads cannot share 3"),
        ("text_config", {"num_experts": 128}, "a mixture of experts"),
        ("text_config", {"partial_rotary_factor": 0.75}, "partial_rotary_factor"),
        ("text_config", {"use_sliding_window": True}, "use_sliding_window"),
        ("text_config", {"quantization_config": {"load_in_8bit": True}}, "bitsandbytes"),
        ("text_config", {"quantization_config": AWQ | {"bits": 8}}, "AWQ with bits = 8"),
        ("text_config", {"quantization_config": AWQ | {"group_size": 16}}, "group_size = 16"),
        ("text_config", {"quantization_config": AWQ | {"version": "GEMV"}}, "gemv"),
        (None, {"quantization_config": {"quant_method": "fp8", "weight_block_size": [64]}}, "64"),
        (None, compressed("float", 4, "nvfp4-pack-quantized"), r"float4 weights \(nvfp4"),
        (None, compressed("int", 8, "int-quantized"), "int8 weights"),
        (None, compressed("int", 4, "pack-quantized", actorder="group"), "actorder = 'group'"),
    ],
)
def test_unsupported_configs(folder, section, change, message):
    config = json.loads((folder / "config.json").read_text())
    (config[section] if section else config).update(change)
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(FatalError, match=message):
        describe(Checkpoint.open(str(folder)))


@pytest.mark.parametrize(
    "language, more, message",
    [
        ({"architectures": ["GptOssForCausalLM"]}, {}, "the language model 'GptOssForCausalLM'"),
        ({"bias": True}, {}, "bias = True"),
        ({}, {"use_llm_lora": 16}, "LoRA"),
        ({}, {"flash_mode": True}, "flash_mode"),
        ({}, {"force_image_size": 224}, "force_image_size = 224"),
    ],
)
def test_unsupported_configs_in_the_original_layout(tmp_path, language, more, message):
    config = configs.REBUILT["InternVL-Chat-V1-5"]
    config = config | more | {"llm_config": config["llm_config"] | language}
    published.write_json(tmp_path / "config.json", config)
    with pytest.raises(FatalError, match=message):
        describe(Checkpoint.open(str(tmp_path)))


def test_a_sliding_window_caps_the_length(tmp_path):
    config = configs.decoder("Phi3", 64, 1, 2, 2, 64, 64, sliding_window=2047)
    published.write_json(tmp_path / "config.json", config)
    assert describe(Checkpoint.open(str(tmp_path))).decoder.max_positions == 2047


def as_pickle(folder, change=dict, **options):
    tensors = load_file(folder / "model.safetensors")
    torch.save(change(tensors), folder / "pytorch_model.bin", **options)
    (folder / "model.safetensors").unlink()
    return tensors


@pytest.mark.parametrize("archive", [True, False])
def test_pickled_weights_with_an_old_buffer(folder, archive):
    buffer = {"language_model.model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)}
    tensors = as_pickle(folder, lambda t: t | buffer, _use_new_zipfile_serialization=archive)
    assert torch.equal(open_weights(folder).read(NORM), tensors[NORM])


@pytest.mark.parametrize("extra", [Fraction(1, 3), "a note"])
def test_a_pickle_that_holds_more_than_tensors(folder, extra):
    as_pickle(folder, lambda tensors: tensors | {"extra": extra})
    with pytest.raises(FatalError, match="something other than named tensors"):
        open_weights(folder)


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-100_000], lambda data: b"", lambda data: b"version 1 of a pointer file\n"],
    ids=["truncated", "empty", "text"],
)
def test_a_damaged_pickle(folder, damage):
    as_pickle(folder)
    file = folder / "pytorch_model.bin"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(FatalError, match=r"pytorch_model\.bin .*corrupt"):
        open_weights(folder)


@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_host_memory_stays_near_one_shard(tmp_path, file):
    config = configs.decoder("Llama", 1024, 8, 8, 8, 2048, 64)
    with torch.device("meta"):
        shapes = {name: t.shape for name, t in published.Model(config).tensors().items()}
    published.save(tmp_path, config, {n: torch.ones(s) for n, s in shapes.items()}, file, shards=8)
    sizes = [shard.stat().st_size for shard in tmp_path.glob("*-of-*")]
    weights, mapped = open_weights(tmp_path), []
    for name in shapes:
        assert weights.read(name).min() == 1
        maps = psutil.Process().memory_maps()
        mapped.append(sum(m.rss for m in maps if m.path.startswith(str(tmp_path))))
    # Above zero: the tensors come from the mapping, not from a copy of the file.
    assert 0 < max(mapped) < 1.01 * max(sizes) < sum(sizes) / 4


@pytest.mark.parametrize(
    "files, fetched",
    [
        (["model.safetensors", "pytorch_model.bin"], "model.safetensors"),
        (["pytorch_model.bin", "inputs_stats.pth"], "pytorch_model.bin"),
    ],
)
def test_a_hub_model_downloads_one_format(tmp_path, monkeypatch, files, fetched):
    snapshot = tmp_path / "snapshots" / "abc"
    snapshot.mkdir(parents=True)

    def download(repository, allow_patterns, **_):
        for name in {"config.json", *set(files) & set(allow_patterns)}:
            (snapshot / name).write_text("{}")
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert Checkpoint.open("some/model").fetch_weights() == [snapshot / fetched]
    assert {path.name for path in snapshot.iterdir()} == {"config.json", fetched}


def test_the_weights_come_from_the_commit_that_the_revision_meant(tmp_path, monkeypatch):
    snapshot, asked = tmp_path / "snapshots" / "abc", []
    snapshot.mkdir(parents=True)

    def download(repository, revision, allow_patterns, **_):
        asked.append(revision)
        for name in {"config.json", *{"model.safetensors"} & set(allow_patterns)}:
            (snapshot / name).write_text("{}")
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    Checkpoint.open("some/model", "a-branch").fetch_weights()
    assert asked == ["a-branch", "abc"]
    with pytest.raises(FatalError, match="--revision is for a hub model"):
        Checkpoint.open(str(snapshot), "a-branch")


def test_paths_that_are_not_checkpoints(tmp_path):
    with pytest.raises(FatalError, match="has no config"):
        Checkpoint.open(str(tmp_path))
    with pytest.raises(FatalError, match="is not a folder"):
        Checkpoint.open(str(tmp_path / "absent"))


def test_a_fine_tune_is_another_model(tiny, folder):
    rewrite(folder, lambda tensors: {name: tensor + 0.01 for name, tensor in tensors.items()})
    base, tuned = (Checkpoint.open(str(path)) for path in (tiny, folder))
    assert "different weights" in base.identity(weights=True).conflict(tuned.identity(weights=True))
    assert base.identity(weights=False).conflict(tuned.identity(weights=True)) is None
