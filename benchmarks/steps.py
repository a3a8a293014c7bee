"""Times single engine steps and tower batches on a GPU, and lists their slowest kernels.

python -m benchmarks.steps MODEL [--fp8]
"""

import itertools
import sys
from array import array
from functools import partial
from unittest import mock

import torch

from benchmarks.timing import kernel_table, replay_ms
from chiasm.device.hardware import open_device
from chiasm.device.weights import Weights
from chiasm.models import describe
from chiasm.models.checkpoint import Checkpoint
from chiasm.options import LlmOptions
from chiasm.planning.cache import MAX_DRAFT_TOKENS
from chiasm_encoder.runner import TowerRunner
from chiasm_encoder.tower import load_tower
from chiasm_encoder.tower.selection import select_tower_kernels
from chiasm_kernels import BLOCK_TOKENS, triton_ops
from chiasm_kernels.recurrent import DEFERRED_UPDATES
from chiasm_llm.rank.builder import RunnerBuilder
from chiasm_llm.rank.distributed.group import Group
from chiasm_llm.rank.inputs import StepHeader
from chiasm_llm.scheduling.budget import step_budget
from chiasm_llm.scheduling.step import Chunk, Draft, StatePlan, Step

# Each step is a list of (tokens cached, tokens new). Up to 16 new ones are a token and its draft,
# and as long a draft is replayed.
STEPS = {
    "1 decode at 2400": [(2400, 1)],
    "32 decodes at 2400": [(2400, 1)] * 32,
    "128 decodes at 660": [(660, 1)] * 128,
    "8 decodes at 14000": [(14000, 1)] * 8,
    "1 draft of 9 at 2400": [(2400, 10)],
    "32 drafts of 9 at 2400": [(2400, 10)] * 32,
    "46 tokens after 1400": [(1400, 46)],
    "prefill of 1453": [(0, 1453)],
    "prefill of 4096 after 6144": [(6144, 4096)],
    "64 decodes and 1984 of prefill": [(1500, 1)] * 64 + [(0, 1453), (0, 531)],
}
# For keys and values. Recurrent states come on top.
KV_BLOCKS = 2000
# The feature rows of a 1600×900 photo, and of an A4 page at 150 dpi, under Qwen3.5.
TOWER_ROWS = (1400, 2145)


def step_of(spans, packer, vocab):
    step, numbers = Step({}), itertools.count()

    def take(count):
        return array("i", itertools.islice(numbers, count))

    for start, count in spans:
        blocks, state = take(-(-(start + count) // BLOCK_TOKENS)), take(packer.state_blocks)
        tokens = array("i", torch.randint(vocab, (count,)).tolist())
        chunk = Chunk(None, start, count, 0, blocks, tokens, True, count <= 1 + MAX_DRAFT_TOKENS)
        if chunk.decoding and count > 1:
            chunk.draft = Draft("prediction", list(tokens[1:]))
        if packer.state_blocks:
            log = take(packer.log_blocks) if chunk.draft else ()
            chunk.state = StatePlan(state, state, [], log, chunk.drafted)
        step.chunks.append(chunk)
    return step


def report(name, work):
    """A recurrent state is written once in so many steps."""
    steps = DEFERRED_UPDATES + 1
    mean_ms = replay_ms(lambda: [work() for _ in range(steps)], repeats=3) / steps
    print(f"{name}: {mean_ms:.2f} ms\n{kernel_table(work)}", flush=True)


def experts_touched(work):
    """The mean over the layers. Random weights may route unevenly, which would flatter a step."""
    counts, product = [], triton_ops.mixture.matmul

    def counting(*arguments, routes, **options):
        counts.append(int((routes.experts.unique() >= 0).sum()))
        return product(*arguments, routes=routes, **options)

    with mock.patch.object(triton_ops.mixture, "matmul", counting):
        work()
    return sum(counts) / len(counts)


@torch.inference_mode()
def main(model, fp8):
    checkpoint, device = Checkpoint.open(model), open_device("cuda:0")
    spec = describe(checkpoint)
    options = LlmOptions(quantization="fp8", kv_cache_dtype="fp8") if fp8 else LlmOptions()
    build = RunnerBuilder(
        checkpoint, spec, options, Group(0, ["cuda:0"], ""), device, torch.bfloat16
    )
    decoder, budget = build.load(), step_budget(256, on_gpu=True, draft_tokens=MAX_DRAFT_TOKENS)
    packer = build.packer(decoder, budget, bucketed=True)
    blocks = KV_BLOCKS + max(map(len, STEPS.values())) * (packer.state_blocks + packer.log_blocks)
    runner = build.runner(decoder, packer, blocks)
    for name, spans in STEPS.items():
        runner.cache.pool.normal_(0, 0.1)  # zeros would multiply faster than real keys do
        plan = packer.pack(step_of(spans, packer, spec.decoder.vocab))
        if spec.decoder.experts:
            name += f", {experts_touched(partial(runner.forward, plan)):.0f} experts a layer"
        runner.warm_up([StepHeader.of(plan).shape], capture=True)
        report(name, partial(runner.forward, plan))

    weights = Weights(checkpoint, spec, device, torch.bfloat16)
    kernels = select_tower_kernels(spec.vision, device, torch.bfloat16)
    tower = load_tower(spec.vision, spec.decoder.hidden, weights, kernels, fp8=fp8)
    batches = TowerRunner(tower, bucketed=True, graphs=True)
    for rows in TOWER_ROWS:
        rows = min(tower.buckets, key=lambda bucket: abs(bucket - rows))
        tiles = [torch.randint_like(tile, 256) for tile in tower.grey_tiles(rows)]
        report(f"tower, {rows} feature rows", partial(batches.launch, tiles))


if __name__ == "__main__":
    main(sys.argv[1], "--fp8" in sys.argv)
