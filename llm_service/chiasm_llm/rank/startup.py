"""Takes a rank from nothing to its loop."""

import logging
from pathlib import Path
from typing import NoReturn

import torch

from chiasm.checkpoint import Checkpoint
from chiasm.errors import FatalError
from chiasm.hardware import choose_dtype, free_bytes, open_device, out_of_memory
from chiasm.models import ModelSpec, describe
from chiasm.options import LlmOptions
from chiasm.placement import place
from chiasm.process import freeze_heap
from chiasm.weights import Weights
from chiasm_kernels import BLOCK_TOKENS, Probes, select_kernels
from chiasm_llm.arena import map_arena
from chiasm_llm.messages import RankConfig, Ready
from chiasm_llm.rank.decoder import Decoder
from chiasm_llm.rank.engine import Engine, follow
from chiasm_llm.rank.features import FeatureReader
from chiasm_llm.rank.group import Group
from chiasm_llm.rank.inputs import Packer
from chiasm_llm.rank.link import Link
from chiasm_llm.rank.loader import load_decoder
from chiasm_llm.rank.memory import cache_blocks, longest_request
from chiasm_llm.rank.runner import Runner
from chiasm_llm.rank.sampler import Sampler
from chiasm_llm.rank.sharding import split_decoder
from chiasm_llm.scheduling.blocks import BlockPool
from chiasm_llm.scheduling.budget import step_budget
from chiasm_llm.scheduling.pages import PagePool
from chiasm_llm.scheduling.scheduler import Scheduler

log = logging.getLogger(__name__)

_KERNELS = (
    "add_norm",
    "decode_attention",
    "embed",
    "gated_linear",
    "linear",
    "logits",
    "prefill_attention",
    "rope_and_store",
    "sample",
)
_SMALLER = "Raise --tp, or free that device's memory."


@torch.inference_mode()
def run_rank(config: RankConfig, link: Link) -> NoReturn:
    checkpoint, options = Checkpoint(config.model, Path(config.folder)), config.llm
    spec = describe(checkpoint)
    choice = config.compute.device
    devices = place(choice, options.tp, 0 if choice == "cpu" else torch.cuda.device_count())
    device = open_device(devices[config.rank], processes=options.tp)
    group = Group(config.rank, devices, config.rendezvous)
    on_gpu, sharers = device.type == "cuda", devices.count(devices[config.rank])
    budget = step_budget(options.max_batch_size, on_gpu=on_gpu)
    try:
        dtype = choose_dtype(config.compute.dtype, device)
        decoder = _load(checkpoint, spec, group, device, dtype, sharers)
        graphs = on_gpu and not config.compute.eager_mode and decoder.kernels.decoder_is_capturable
        graphs = bool(group.least(graphs))
        packer = Packer(budget, max(len(s.kv_heads) for s in decoder.shards), bucketed=graphs)
        blocks = _size_cache(decoder, packer, options, link, sharers)
        runner = Runner(decoder, packer, blocks, link.advance)
        if on_gpu:
            runner.warm_up(packer.shapes(), capture=graphs)
    except torch.OutOfMemoryError:
        raise out_of_memory("The language model", device, _SMALLER) from None
    freeze_heap()
    if config.rank:
        follow(runner, group)

    arena = map_arena(spec, config.arena_fd)
    scheduler = Scheduler(
        budget,
        BlockPool(blocks),
        PagePool(*arena.shape[:2]),
        BLOCK_TOKENS,
        prefix_caching=options.prefix_caching,
        rope_switch=spec.decoder.rope_switch,
    )
    sampler = Sampler(checkpoint, spec.decoder.vocab, decoder.kernels)
    engine = Engine(scheduler, runner, FeatureReader(arena, device), sampler, group, link)
    log.info(
        "the KV cache holds %d tokens; CUDA graphs are %s",
        blocks * BLOCK_TOKENS,
        "on" if graphs else "off",
    )
    limit, reason = longest_request(options, blocks, spec.decoder.max_positions)
    link.send(Ready(limit, reason, str(dtype).removeprefix("torch.")))
    engine.run(overlap=on_gpu and not config.compute.eager_mode)


def _load(
    checkpoint: Checkpoint,
    model: ModelSpec,
    group: Group,
    device: torch.device,
    dtype: torch.dtype,
    sharers: int,
) -> Decoder:
    spec = model.decoder
    shards = split_decoder(spec, group.size)
    shard = shards[group.rank]
    needed, free = shard.parameters(spec) * dtype.itemsize, free_bytes(device) // sharers
    group.least(0)  # every rank has measured before any loads
    if needed > free:
        raise FatalError(
            f"The weights do not fit on {device}: rank {group.rank} needs {needed / 2**30:.1f} GiB "
            f"and has {free / 2**30:.1f}. {_SMALLER}"
        )
    log.info("loading the language model on %s in %s", device, str(dtype).removeprefix("torch."))
    sizes = spec.hidden, len(shard.mlp), len(shard.heads), len(shard.kv_heads), spec.head_size
    kernels = select_kernels(_KERNELS, Probes(device, dtype, *sizes, spec.vocab))
    return load_decoder(spec, Weights(checkpoint, model, device, dtype), shards, group, kernels)


def _size_cache(
    decoder: Decoder, packer: Packer, options: LlmOptions, link: Link, sharers: int
) -> int:
    spec, device, group = decoder.spec, decoder.embedding.device, decoder.group
    working_bytes = 0
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        Runner(decoder, packer, 1, link.advance).warm_up(packer.shapes()[:1], capture=False)
        # Once in the graphs' pool and once outside it, where log-probabilities are computed too.
        working_bytes = 2 * (torch.cuda.max_memory_allocated() - before)
        torch.cuda.empty_cache()
    while group.rank == 0 and not link.receive(None):
        pass  # until Start
    group.least(0)
    spare_bytes = free_bytes(device) // sharers - working_bytes
    per_head = 2 * spec.layers * spec.head_size * decoder.embedding.itemsize
    token_bytes = per_head * len(decoder.shard.kv_heads)
    return group.least(cache_blocks(options, spare_bytes, token_bytes, str(device)))
