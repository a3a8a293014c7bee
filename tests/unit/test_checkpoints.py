"""Checkpoints that must load, and those that must be refused by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from chiasm.checkpoint import Checkpoint
from chiasm.errors import FatalError
from chiasm.models import describe
from chiasm.weights import Weights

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


@pytest.mark.parametrize(
    "section, change, message",
    [
        (None, {"architectures": ["MambaForCausalLM"]}, "the architecture MambaForCausalLM"),
        (None, {"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ("text_config", {"model_type": "qwen3_moe"}, "qwen3_moe"),
        ("text_config", {"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ("text_config", {"hidden_size": "wide"}, "bad value"),
    ],
)
def test_unsupported_configs(folder, section, change, message):
    config = json.loads((folder / "config.json").read_text())
    (config[section] if section else config).update(change)
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(FatalError, match=message):
        describe(Checkpoint.open(str(folder)))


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
