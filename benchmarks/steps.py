"""Times single engine steps and tower batches on a GPU, and lists their slowest kernels.

python -m benchmarks.steps MODEL [--fp8]
"""

import sys
from array import array
from functools import partial

import torch

from benchmarks.timing import kernel_table, replay_ms
from chiasm.device.hardware import open_device
from chiasm.device.weights import Weights
from chiasm.models import describe
from chiasm.models.checkpoint import Checkpoint
from chiasm.planning.sharding import split_decoder
from chiasm_encoder.runner import TowerRunner
from chiasm_encoder.tower import Tower
from chiasm_kernels import BLOCK_TOKENS, Kernels, Probes, select_kernels
from chiasm_llm.rank.distributed.group import Group
from chiasm_llm.rank.inputs import Header, Packer
from chiasm_llm.rank.model.loader import load_decoder
from chiasm_llm.rank.runner import ModelRunner
from chiasm_llm.scheduling.budget import step_budget
from chiasm_llm.scheduling.step import Chunk, Step

# Each step is a list of (tokens cached, tokens new).
STEPS = {
    "1 decode at 2400": [(2400, 1)],
    "32 decodes at 500": [(500, 1)] * 32,
    "64 decodes at 2400": [(2400, 1)] * 64,
    "128 decodes at 660": [(660, 1)] * 128,
    "46 tokens after 2312": [(2312, 46)],
    "prefill of 2358": [(0, 2358)],
    "64 decodes and 960 of prefill": [(2400, 1)] * 64 + [(700, 960)],
}
BLOCKS = 2600


def step_of(spans):
    step, used = Step({}), 0
    for start, count in spans:
        blocks = array("i", range(used, used + -(-(start + count) // BLOCK_TOKENS)))
        tokens = array("i", torch.randint(1000, (count,)).tolist())
        step.chunks.append(Chunk(None, start, count, 0, blocks, tokens, True))
        used += len(blocks)
    return step


def report(name, work):
    print(f"{name}: {replay_ms(work):.2f} ms\n{kernel_table(work)}", flush=True)


@torch.inference_mode()
def main(model, fp8):
    checkpoint, device = Checkpoint.open(model), open_device("cuda:0")
    spec = describe(checkpoint)
    weights = Weights(checkpoint, spec, device, torch.bfloat16)
    kernels = select_kernels(list(vars(Kernels())), Probes(device, torch.bfloat16))
    shards, group = split_decoder(spec.decoder, 1), Group(0, ["cuda:0"], "")
    decoder = load_decoder(spec.decoder, weights, shards, group, kernels, fp8=fp8)
    packer = Packer(step_budget(256, on_gpu=True), spec.decoder.kv_heads, bucketed=True)
    runner = ModelRunner(decoder, packer, BLOCKS, lambda: None)
    runner.cache.normal_()  # zeros would multiply faster than real keys do
    for name, spans in STEPS.items():
        plan = packer.pack(step_of(spans))
        runner.warm_up([Header.of(plan).shape], capture=True)
        report(name, partial(runner.forward, plan))

    tower = TowerRunner(Tower(spec.vision, spec.decoder.hidden, weights, kernels), graphs=True)
    tiles = list(torch.randint_like(tower.blank.expand(tower.max_tiles, -1, -1, -1), 256))
    for count in range(1, len(tiles)):
        print(f"{count} tiles: {replay_ms(partial(tower.launch, tiles[:count])):.2f} ms")
    report(f"{len(tiles)} tiles", partial(tower.launch, tiles))


if __name__ == "__main__":
    main(sys.argv[1], "--fp8" in sys.argv)
