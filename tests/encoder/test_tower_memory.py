"""The published towers on the meta device, whose tensors have sizes and no values.

So a forward pass that reads a value on the host, which a CUDA graph cannot do, fails here too.
"""

import dataclasses
import json
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from chiasm.core.generation import ImageLimits
from chiasm.models import describe
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.vision import vision_shapes
from chiasm.planning.encoder_memory import CHUNK_ROWS, PICTURE_BYTES, workspace_bytes
from chiasm_encoder.tower import load_tower
from chiasm_kernels import Kernels, reference

_TEXT = {"hidden_size": 4096, "num_hidden_layers": 1, "intermediate_size": 1, "vocab_size": 1}
_TEXT |= {"num_attention_heads": 32, "rope_scaling": {"mrope_section": [16, 24, 24]}}
TOWERS = {
    "Qwen3VL": {"depth": 3, "deepstack_visual_indexes": [0, 1, 2]},
    "Qwen2_5_VL": {"depth": 2, "hidden_size": 1280, "fullatt_block_indexes": [1]},
}


class PeakBytes(TorchDispatchMode):
    """Adds up the storages that operations return, for as long as they live."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = {}, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if torch.is_tensor(tensor) and id(storage := tensor.untyped_storage()) not in self.live:
                self.live[id(storage)] = storage.nbytes()
                weakref.finalize(storage, self.live.pop, id(storage))
        self.peak = max(self.peak, sum(self.live.values()))
        return result


@pytest.mark.parametrize("name", TOWERS)
def test_the_largest_picture_and_one_between_its_steps_fit_the_plan(name, tmp_path):
    config = {"architectures": [f"{name}ForConditionalGeneration"], "text_config": _TEXT}
    (tmp_path / "config.json").write_text(json.dumps(config | {"vision_config": TOWERS[name]}))
    spec = describe(Checkpoint.open(str(tmp_path)))
    vision, like = spec.vision, {"device": torch.device("meta"), "dtype": torch.bfloat16}
    shapes, kernels = vision_shapes(vision, 4096), Kernels()
    weights = SimpleNamespace(read=lambda name: torch.empty(shapes[name], **like), **like)
    # As the GPU's kernels do, these allocate no fp32 copies.
    own = {
        "add_norm": lambda x, update, weight, *_, **__: weight.new_empty(x.shape),
        "gated_linear": lambda x, weight, bias: (x @ weight.T).chunk(2, 1)[0].clone(),
    }
    kernels.for_weights = lambda name, *_: own.get(name) or getattr(reference, name)
    kernels.rotate_heads = lambda qkv, angles: None
    kernels.varlen_attention = lambda q, k, v, table: q.new_empty(len(q), vision.hidden)
    tower = load_tower(vision, 4096, weights, kernels)
    tower.layout = dataclasses.replace(tower.layout, chunk_rows=CHUNK_ROWS)

    def steps(rows):
        return tower.forward([x.to("meta") for x in tower.pack(tower.grey_tiles(rows), rows)])

    rows = vision.tiler.plan(5000, 5000, ImageLimits(max_pixels=1 << 24)).rows
    with PeakBytes() as memory:
        for step, _ in enumerate(steps(rows)):
            if step == 12:  # in the second layer
                list(steps(CHUNK_ROWS))
    planned = workspace_bytes(spec, itemsize=2) - PICTURE_BYTES
    assert planned / 2 < memory.peak < planned
