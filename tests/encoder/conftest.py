"""Small Qwen checkpoints, each with transformers' own tower as its oracle."""

import asyncio
import contextlib
import copy
import functools
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import transformers as tf

from chiasm.device.weights import Weights
from chiasm.models import describe
from chiasm.models.adapters import open_adapters
from chiasm.models.checkpoint import Checkpoint
from chiasm.options import ComputeOptions, EncoderOptions
from chiasm_encoder import service
from chiasm_encoder.tower import load_tower
from chiasm_encoder.tower.selection import select_tower_kernels

_QWEN3 = {"hidden_size": 144, "intermediate_size": 208, "num_position_embeddings": 36}
# The config class, and the tower. Heads are as wide as the published ones: 80 or 72.
_TOWERS = {
    "qwen2": ("Qwen2VLConfig", {"embed_dim": 160, "mlp_ratio": 2, "hidden_size": 64}),
    "qwen2.5": (
        "Qwen2_5_VLConfig",
        {"hidden_size": 160, "intermediate_size": 212, "fullatt_block_indexes": [1]},
    ),
    "qwen3": ("Qwen3VLConfig", _QWEN3 | {"deepstack_visual_indexes": [0, 1]}),
    "qwen3.5": ("Qwen3_5Config", _QWEN3),
}


@dataclass
class Qwen:
    folder: Path
    oracle: torch.nn.Module
    processor: tf.Qwen2VLImageProcessor

    @property
    def checkpoint(self):
        return Checkpoint.open(str(self.folder))

    @functools.cached_property
    def spec(self):
        return describe(self.checkpoint)

    def tower(self, device="cpu", dtype=torch.float32):
        spec, device = self.spec, torch.device(device)
        kernels = select_tower_kernels(spec.vision, device, dtype)
        weights = Weights(self.checkpoint, spec, device, dtype)
        tower = load_tower(spec.vision, spec.decoder.hidden, weights, kernels)
        assert not kernels.fallbacks
        return tower

    @contextlib.asynccontextmanager
    async def encoder(self, device="cpu", dtype="float32", adapters=None, **options):
        compute, own = ComputeOptions(device=device, dtype=dtype), EncoderOptions(**options)
        self.loaded = service.load(
            self.checkpoint, self.spec, compute, own, open_adapters(adapters or {})
        )
        encoder = self.loaded.encoder
        batching = asyncio.ensure_future(encoder.batcher.run())
        try:
            yield encoder
        finally:
            batching.cancel()
            encoder.files.workers.close()

    @torch.inference_mode()
    def features(self, picture, device="cpu", dtype=torch.float32, **options):
        """transformers' features: the main ones, then each DeepStack level's."""
        inputs = self.processor(picture, return_tensors="pt", **options).to(device)
        oracle = copy.deepcopy(self.oracle).to(device)
        for parameter in oracle.parameters():  # the rotary frequencies stay in float32
            parameter.data = parameter.data.to(dtype)
        output = oracle(inputs["pixel_values"], grid_thw=inputs["image_grid_thw"])
        levels = [output.pooler_output, *(getattr(output, "deepstack_features", None) or [])]
        return torch.cat(levels, 1).float().cpu().numpy()


@pytest.fixture(scope="session")
def write_qwen(tmp_path_factory):
    """Takes a generation, and any sizes of its tower that are to differ from the small ones."""

    @functools.cache
    def write(name, columns=64, **sizes):
        kind, tower = _TOWERS[name]
        tower = {"depth": 3, "num_heads": 2, "out_hidden_size": columns} | tower | sizes
        rope = {"rope_type": "default", "rope_theta": 1e3, "mrope_section": [4, 6, 6]}
        text = {"num_hidden_layers": 1, "hidden_size": columns, "intermediate_size": 64}
        text |= {"num_attention_heads": columns // 32, "num_key_value_heads": 1, "vocab_size": 64}
        text |= {"rope_parameters": rope, "bos_token_id": 0, "eos_token_id": 1}
        if name == "qwen3":
            text |= {"head_dim": 32}
        elif name == "qwen3.5":
            text |= {"head_dim": 128, "layer_types": ["full_attention"]}
            rope["partial_rotary_factor"] = 0.25
        config = getattr(tf, kind)(vision_config=tower, text_config=text)
        torch.manual_seed(0)
        model = tf.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
        # The usual initialisation leaves biases at 0 and attention flat, which would hide mistakes.
        with torch.no_grad():
            for role, parameter in model.model.visual.named_parameters():
                if parameter.ndim == 1:
                    parameter.add_(torch.randn_like(parameter), alpha=0.2)
                else:
                    parameter.normal_(0, 0.5 if "pos" in role else parameter[0].numel() ** -0.5)
        folder = tmp_path_factory.mktemp(name)
        model.save_pretrained(folder)
        processor = tf.Qwen2VLImageProcessor(
            patch_size=config.vision_config.patch_size,
            size={"shortest_edge": 28 * 28, "longest_edge": 1 << 24},
        )
        processor.save_pretrained(folder)
        return Qwen(folder, model.model.visual, processor)

    return write


@pytest.fixture(params=list(_TOWERS))
def qwen(request, write_qwen):
    return write_qwen(request.param)
