"""Takes a rank from nothing to its loop."""

import logging
import sys
from pathlib import Path
from typing import NoReturn

import torch

from chiasm.core.errors import FatalError
from chiasm.device.hardware import choose_dtype, free_bytes, open_device, out_of_memory
from chiasm.device.weights import Weights
from chiasm.models import ModelSpec, describe
from chiasm.models.checkpoint import Checkpoint
from chiasm.options import LlmOptions
from chiasm.planning.memory import plan_memory, token_bytes
from chiasm.planning.placement import place
from chiasm.runtime import heap
from chiasm_kernels import BLOCK_TOKENS, Probes, select_kernels
from chiasm_llm.arena import map_arena
from chiasm_llm.messages import RankConfig, Ready
from chiasm_llm.rank.distributed.group import Group
from chiasm_llm.rank.distributed.rendezvous import meet
from chiasm_llm.rank.engine import Engine, follow
from chiasm_llm.rank.features import FeatureReader
from chiasm_llm.rank.inputs import Packer
from chiasm_llm.rank.link import Link
from chiasm_llm.rank.memory import cache_blocks, longest_request
from chiasm_llm.rank.model.decoder import Decoder
from chiasm_llm.rank.model.loader import load_decoder
from chiasm_llm.rank.runner import ModelRunner
from chiasm_llm.rank.sampling.sampler import Sampler
from chiasm_llm.scheduling.blocks import BlockPool
from chiasm_llm.scheduling.budget import step_budget
from chiasm_llm.scheduling.pages import PagePool
from chiasm_llm.scheduling.scheduler import Scheduler

log = logging.getLogger(__name__)

_KERNELS = (
    "add_norm",
    "decode_attention",
    "embed",
    "logits",
    "prefill_attention",
    "rope_and_store",
    "sample",
)
_PLAIN_LINEARS = ["gated_linear", "linear"]
_SMALLER = "Raise --tp, or free that device's memory."


@torch.inference_mode()
def run_rank(config: RankConfig, link: Link) -> NoReturn:
    checkpoint, options = Checkpoint(config.model, Path(config.folder)), config.llm
    spec = describe(checkpoint)
    choice, own_ranks = config.compute.device, config.nodes.own_ranks(options.tp)
    devices = place(choice, len(own_ranks), 0 if choice == "cpu" else torch.cuda.device_count())
    name = devices[own_ranks.index(config.rank)]
    device = open_device(name, processes=len(devices))
    group = meet(config, devices, device, link)
    on_gpu, sharers = device.type == "cuda", devices.count(name)
    budget = step_budget(options.max_batch_size, on_gpu=on_gpu)
    try:
        dtype = choose_dtype(config.compute.dtype, device)
        # Several ranks split the MLP by what the encoder has left. One can load meanwhile.
        if group.size > 1:
            _await_start(group, link)
        decoder = _load(checkpoint, spec, options, group, device, dtype, sharers)
        graphs = on_gpu and not config.compute.eager_mode and decoder.kernels.decoder_is_capturable
        graphs = bool(group.least(graphs))
        packer = Packer(budget, max(len(s.kv_heads) for s in decoder.shards), bucketed=graphs)
        blocks = _size_cache(decoder, packer, options, link, sharers)
        runner = ModelRunner(decoder, packer, blocks, link.advance)
        if on_gpu:
            runner.warm_up(packer.shapes(), capture=graphs)
    except torch.OutOfMemoryError:
        raise out_of_memory("The language model", device, _SMALLER) from None
    heap.freeze()
    if config.rank:
        follow(runner, group)

    arena = map_arena(spec, config.arena_fd)
    scheduler = Scheduler(
        budget,
        BlockPool(blocks),
        PagePool(*arena.shape[:2]),
        BLOCK_TOKENS,
        prefix_caching=options.prefix_caching,
        rope_switch=spec.decoder.rope.switch,
    )
    sampler = Sampler(checkpoint, spec.decoder.vocab, decoder.kernels)
    engine = Engine(scheduler, runner, FeatureReader(arena, device), sampler, group, link)
    log.info(
        "the KV cache holds %d tokens; CUDA graphs are %s",
        blocks * BLOCK_TOKENS,
        "on" if graphs else "off",
    )
    limit, reason = longest_request(options, blocks, spec.decoder.max_positions)
    link.send(Ready(limit, reason, str(options.quantization or dtype).removeprefix("torch.")))
    engine.run(overlap=on_gpu and not config.compute.eager_mode)


def _await_start(group: Group, link: Link) -> None:
    """Returns once an encoder that shares a rank's card has taken its memory."""
    while group.rank == 0 and not link.receive(None):
        pass
    group.least(0)


def _load(
    checkpoint: Checkpoint,
    model: ModelSpec,
    options: LlmOptions,
    group: Group,
    device: torch.device,
    dtype: torch.dtype,
    sharers: int,
) -> Decoder:
    spec, fp8 = model.decoder, options.quantization is not None
    if fp8:
        _check_fp8(checkpoint, model, device, dtype)
    # Every rank learns what each has free, so that all come to the same plan.
    own = free_bytes(device) // sharers
    free = [group.least(own if rank == group.rank else sys.maxsize) for rank in range(group.size)]
    share = options.cache_max_entry_count
    plan = plan_memory(model, free, itemsize=dtype.itemsize, fp8=fp8, cache_share=share)
    shard, needed = plan.shards[group.rank], plan.gpus[group.rank].weight_bytes
    if needed > own:
        raise FatalError(
            f"The weights do not fit on {device}: rank {group.rank} needs {needed / 2**30:.1f} GiB "
            f"and has {own / 2**30:.1f}. {_SMALLER}"
        )
    log.info("loading the language model on %s in %s", device, str(dtype).removeprefix("torch."))
    sizes = spec.hidden, len(shard.mlp), len(shard.heads), len(shard.kv_heads), spec.head_size
    linears = ["packed_linear"] if spec.awq else ["fp8_linear"] if fp8 else _PLAIN_LINEARS
    kernels = select_kernels([*_KERNELS, *linears], Probes(device, dtype, *sizes, spec.vocab))
    weights = Weights(checkpoint, model, device, dtype)
    decoder = load_decoder(spec, weights, plan.shards, group, kernels, fp8=fp8)
    if device.type == "cuda":
        taken = torch.cuda.memory_allocated() / 2**30
        log.info("the weights take %.2f GiB, with an MLP width of %d", taken, len(shard.mlp))
    return decoder


def _check_fp8(
    checkpoint: Checkpoint, model: ModelSpec, device: torch.device, dtype: torch.dtype
) -> None:
    if model.decoder.awq:
        problem = f"{checkpoint.name} is already quantised, with AWQ"
    elif device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        problem = f"{torch.cuda.get_device_name(device)} is below compute capability 8.9"
    elif device.type == "cuda" and dtype == torch.float32:
        problem = "on a GPU it needs a 16-bit --dtype"
    else:
        return
    raise FatalError(f"--quantization fp8 cannot be used: {problem}.")


def _size_cache(
    decoder: Decoder, packer: Packer, options: LlmOptions, link: Link, sharers: int
) -> int:
    spec, device, group = decoder.spec, decoder.embedding.device, decoder.group
    working_bytes = 0
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        ModelRunner(decoder, packer, 1, link.advance).warm_up(packer.shapes()[:1], capture=False)
        # Once in the graphs' pool and once outside it, where log-probabilities are computed too.
        working_bytes = 2 * (torch.cuda.max_memory_allocated() - before)
        torch.cuda.empty_cache()
    if group.size == 1:
        _await_start(group, link)
    group.least(0)
    spare_bytes = free_bytes(device) // sharers - working_bytes
    per_token = token_bytes(spec, decoder.shard, decoder.embedding.itemsize)
    return group.least(cache_blocks(options, spare_bytes, per_token, str(device)))
