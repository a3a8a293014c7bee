"""Loads a rank's slice of the model, and gives it a cache of the memory that is left."""

import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from chiasm.core.errors import FatalError
from chiasm.device.adapters import AdapterWeights
from chiasm.device.hardware import free_bytes
from chiasm.device.weights import Weights
from chiasm.models import ModelSpec, mtp
from chiasm.models.adapters import Adapters
from chiasm.models.checkpoint import Checkpoint
from chiasm.options import LlmOptions
from chiasm.planning.cache import CacheLayout, cache_specs
from chiasm.planning.encoder_memory import PROCESS_BYTES, encoder_bytes
from chiasm.planning.memory import plan_memory, working_bytes
from chiasm_kernels import BLOCK_TOKENS
from chiasm_kernels.attention_metadata import decode_wave
from chiasm_llm.rank.cache import Cache
from chiasm_llm.rank.distributed.group import Group
from chiasm_llm.rank.inputs import Packer
from chiasm_llm.rank.memory import beyond_utilization, cache_blocks
from chiasm_llm.rank.model.decoder import Decoder
from chiasm_llm.rank.model.loader import decoder_kernels, load_decoder
from chiasm_llm.rank.runner import ModelRunner
from chiasm_llm.scheduling.budget import Budget

log = logging.getLogger(__name__)

MAKE_ROOM = "Raise --tp, or free that device's memory."


@dataclass(frozen=True)
class RunnerBuilder:
    """The steps from a checkpoint to a `ModelRunner`. Every rank takes them together."""

    checkpoint: Checkpoint
    spec: ModelSpec
    options: LlmOptions
    group: Group
    device: torch.device
    dtype: torch.dtype
    # The ranks that use this device, this one included.
    sharers: int = 1
    on_progress: Callable[[], None] = lambda: None
    adapters: Adapters = field(default_factory=Adapters)
    invariant: bool = False

    def load(self) -> Decoder:
        spec, group, fp8 = self.spec.decoder, self.group, self._quantizes()
        # Every rank learns what each has free, so that all come to the same plan.
        own = free_bytes(self.device) // self.sharers
        free = [group.least(own if n == group.rank else sys.maxsize) for n in range(group.size)]
        share, itemsize = self.options.cache_max_entry_count, self.dtype.itemsize
        adapters = AdapterWeights(self.adapters, self.spec, self.device, self.dtype)
        plan = plan_memory(
            self.spec,
            free,
            itemsize=itemsize,
            fp8=fp8,
            adapter_bytes=adapters.size_bytes(tower=False),
            fp8_cache=self.options.fp8_cache,
            cache_share=share,
            # Otherwise the ranks' sums would depend on the memory that was free at the start.
            even=self.invariant,
        )
        shard, needed = plan.shards[group.rank], plan.gpus[group.rank].weight_bytes
        if needed > own:
            raise FatalError(
                f"The weights do not fit on {self.device}: rank {group.rank} needs "
                f"{needed / 2**30:.1f} GiB and has {own / 2**30:.1f}. {MAKE_ROOM}"
            )
        dtype = str(self.dtype).removeprefix("torch.")
        log.info("loading the language model on %s in %s", self.device, dtype)
        kernels = decoder_kernels(
            spec,
            shard,
            self.device,
            self.dtype,
            fp8_cache=self.options.fp8_cache,
            invariant=self.invariant,
        )
        decoder = load_decoder(
            spec,
            self._weights(),
            plan.shards,
            group,
            kernels,
            fp8=fp8,
            adapters=adapters if self.adapters else None,
        )
        if self.invariant and kernels.fallbacks:
            reasons = "; ".join(f"{name}: {why}" for name, why in kernels.fallbacks.items())
            raise FatalError(f"--batch-invariant cannot be kept on {self.device} ({reasons}).")
        if self.device.type == "cuda":
            taken = torch.cuda.memory_allocated() / 2**30
            log.info("the weights take %.2f GiB, with an MLP width of %d", taken, len(shard.mlp))
        return decoder

    def precision(self, decoder: Decoder) -> str:
        """The coarsest type that activations are rounded to, which bounds how answers may vary."""
        stored = self.spec.decoder.quantization
        has_fp8 = self._quantizes() or (stored is not None and stored.has_fp8)
        rounded = self.options.fp8_cache or (has_fp8 and decoder.kernels.fp8_products)
        return "fp8" if rounded else str(self.dtype).removeprefix("torch.")

    def packer(self, decoder: Decoder, budget: Budget, *, bucketed: bool) -> Packer:
        """All ranks run the same plans, so these suit the rank that needs the most."""
        spec, kv_heads = decoder.spec, len(decoder.shard.kv_heads)
        wave = self.group.least(decode_wave(self.device, kv_heads, spec.head_size))
        return Packer(
            budget,
            wave=None if self.invariant else wave,
            mrope=bool(spec.rope.mrope_section),
            state_blocks=-self.group.least(-self._layout(decoder).state_blocks),
            log_blocks=-self.group.least(-self._layout(decoder).log_blocks),
            bucketed=bucketed,
            adapters=decoder.adapters is not None,
        )

    def working_bytes(self, decoder: Decoder, packer: Packer) -> int:
        """What steps need beside the cache, measured on the largest."""
        if self.device.type != "cuda":
            return 0
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        self.runner(decoder, packer, 1).warm_up(packer.shapes()[:1], capture=False)
        peak = torch.cuda.max_memory_allocated() - before
        torch.cuda.empty_cache()
        return working_bytes(peak, decoder.spec.vocab, self.options.max_batch_size)

    def blocks(self, decoder: Decoder, packer: Packer, working_bytes: int) -> int:
        """Call it once everything else on the device has taken its memory."""
        self.group.least(0)
        spare_bytes = free_bytes(self.device) // self.sharers - working_bytes
        layout, name = self._layout(decoder), str(self.device)
        return self.group.least(
            cache_blocks(
                self.options, spare_bytes, layout, packer.state_blocks, name, self._unshared_bytes()
            )
        )

    def runner(self, decoder: Decoder, packer: Packer, blocks: int) -> ModelRunner:
        cache = Cache(self._layout(decoder), blocks, decoder.embedding)
        levels = self.spec.feature_width // decoder.spec.hidden - 1
        return ModelRunner(decoder, packer, cache, levels, self.on_progress)

    def _weights(self) -> Weights:
        try:
            return Weights(self.checkpoint, self.spec, self.device, self.dtype)
        except FatalError as error:
            if self.spec.decoder.mtp and f" {mtp.PREFIX}" in str(error):
                remedy = "To serve it without an MTP layer, take mtp out of --draft-sources."
                raise FatalError(f"{error} {remedy}") from None
            raise

    def _unshared_bytes(self) -> int:
        """This rank's part of what --gpu-memory-utilization leaves untouched."""
        if self.device.type != "cuda":
            return 0
        free, total = torch.cuda.mem_get_info(self.device)
        ranks = self.sharers * (torch.cuda.memory_reserved(self.device) + PROCESS_BYTES)
        # Memory that the ranks do not hold is taken for our encoder's, up to the size of one.
        foreign = max(0, total - free - ranks - encoder_bytes(self.spec, self.dtype.itemsize))
        return beyond_utilization(self.options, total, foreign) // self.sharers

    def _layout(self, decoder: Decoder) -> CacheLayout:
        return CacheLayout(
            cache_specs(
                decoder.spec, decoder.shard, self.dtype.itemsize, fp8=self.options.fp8_cache
            ),
            BLOCK_TOKENS,
        )

    def _quantizes(self) -> bool:
        """Whether matrices are rounded to FP8 while they load."""
        stored = self.spec.decoder.quantization
        if self.options.quantization and stored and not stored.has_fp8:
            raise FatalError(
                f"--quantization fp8 cannot be used: {self.checkpoint.name} is already quantised, "
                "to 4 bits."
            )
        return self.options.quantization is not None and stored is None
