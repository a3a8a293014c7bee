"""Takes a rank from nothing to its loop."""

import logging
from pathlib import Path
from typing import NoReturn

import torch

from chiasm.device.hardware import choose_dtype, open_device, out_of_memory, require_kernels
from chiasm.models import describe
from chiasm.models.adapters import open_adapters
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.mtp import with_mtp
from chiasm.planning.placement import place
from chiasm.runtime import heap
from chiasm_kernels import BLOCK_TOKENS
from chiasm_llm.arena import map_arena
from chiasm_llm.messages import RankConfig, Ready
from chiasm_llm.rank.builder import MAKE_ROOM, RunnerBuilder
from chiasm_llm.rank.distributed.group import Group
from chiasm_llm.rank.distributed.rendezvous import join_group
from chiasm_llm.rank.engine import Engine, follow
from chiasm_llm.rank.features import FeatureReader
from chiasm_llm.rank.link import Link
from chiasm_llm.rank.memory import longest_request
from chiasm_llm.rank.mtp import MtpDrafts
from chiasm_llm.rank.sampling.sampler import Sampler
from chiasm_llm.scheduling.blocks import BlockPool
from chiasm_llm.scheduling.budget import step_budget
from chiasm_llm.scheduling.pages import PagePool
from chiasm_llm.scheduling.scheduler import Scheduler
from chiasm_llm.speculation.costs import StepCosts
from chiasm_llm.speculation.lookup import Ngrams, Prediction
from chiasm_llm.speculation.sources import Source
from chiasm_llm.speculation.speculator import Speculator

log = logging.getLogger(__name__)


@torch.inference_mode()
def run_rank(config: RankConfig, link: Link) -> NoReturn:
    checkpoint, options = Checkpoint(config.model, Path(config.folder)), config.llm
    spec = with_mtp(describe(checkpoint)) if options.drafts_from("mtp") else describe(checkpoint)
    choice, own_ranks = config.compute.device, config.nodes.own_ranks(options.tp)
    devices = place(choice, len(own_ranks), 0 if choice == "cpu" else torch.cuda.device_count())
    name = devices[own_ranks.index(config.rank)]
    device = open_device(name, processes=len(devices))
    group = join_group(config, devices, device, link)
    on_gpu, sharers = device.type == "cuda", devices.count(name)
    draft_tokens = options.max_draft_tokens if options.speculation else 0
    budget = step_budget(
        options.max_batch_size,
        on_gpu=on_gpu,
        draft_tokens=draft_tokens,
        invariant=config.compute.batch_invariant,
    )
    try:
        dtype = choose_dtype(config.compute.dtype, device)
        build = RunnerBuilder(
            checkpoint,
            spec,
            options,
            group,
            device,
            dtype,
            sharers,
            link.advance,
            open_adapters(config.adapters),
            config.compute.batch_invariant,
        )
        # Several ranks split the MLP by what the encoder has left. One can load meanwhile.
        if group.size > 1:
            _await_start(group, link)
        decoder = build.load()
        if config.compute.require_kernels:
            require_kernels(decoder.kernels.fallbacks)
        graphs = on_gpu and not config.compute.eager_mode and decoder.kernels.capturable
        graphs = bool(group.least(graphs))
        packer = build.packer(decoder, budget, bucketed=graphs)
        working_bytes = build.working_bytes(decoder, packer)
        # Its vocabulary takes a second to build, in which the encoder may still be starting.
        sampler = None if config.rank else Sampler(checkpoint, spec.decoder.vocab, decoder.kernels)
        if group.size == 1:
            _await_start(group, link)
        blocks = build.blocks(decoder, packer, working_bytes)
        runner = build.runner(decoder, packer, blocks)
        if on_gpu:
            runner.warm_up(packer.shapes(), capture=graphs)
    except torch.OutOfMemoryError:
        raise out_of_memory("The language model", device, MAKE_ROOM) from None
    fallbacks = group.merge(decoder.kernels.fallbacks)
    heap.freeze()
    if sampler is None:
        follow(runner, group)

    arena = map_arena(spec, config.arena_fd)
    mtp = MtpDrafts(runner, group) if decoder.mtp else None
    every: list[Source | None] = [Prediction(), sampler.grammars, Ngrams(), mtp]
    sources = [source for source in every if source and options.drafts_from(source.name)]
    costs = StepCosts.of(on_gpu=on_gpu, has_experts=spec.decoder.experts is not None)
    scheduler = Scheduler(
        budget,
        BlockPool(blocks),
        PagePool(*arena.shape[:2]),
        BLOCK_TOKENS,
        prefix_caching=options.prefix_caching,
        rope_switch=spec.decoder.rope.switch,
        state_blocks=packer.state_blocks,
        log_blocks=packer.log_blocks,
        drafter=Speculator(sources, draft_tokens, costs) if sources else None,
    )
    engine = Engine(scheduler, runner, FeatureReader(arena, device), sampler, group, link, mtp)
    log.info(
        "the KV cache holds %d tokens; CUDA graphs are %s",
        blocks * BLOCK_TOKENS,
        "on" if graphs else "off",
    )
    limit, reason = longest_request(
        options, blocks - packer.state_blocks, spec.decoder.max_positions
    )
    link.send(
        Ready(limit, reason, build.precision(decoder), fallbacks, options.drafts_from("prediction"))
    )
    engine.run(overlap=on_gpu and not config.compute.eager_mode)


def _await_start(group: Group, link: Link) -> None:
    """Returns once an encoder that shares a rank's GPU has taken its memory."""
    while group.rank == 0 and not link.receive(None):
        pass
    group.least(0)
