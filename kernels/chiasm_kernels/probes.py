"""Runs each operation on fixed random inputs, so that two implementations can be compared."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from chiasm_kernels.attention_metadata import (
    BLOCK_TOKENS,
    AttentionMetadata,
    decode_wave,
    plan_attention,
    plan_varlen,
)
from chiasm_kernels.experts import ExpertWeights
from chiasm_kernels.lora import LoraWeights
from chiasm_kernels.quantized import GROUP, Fp8Weight, Int4Weight
from chiasm_kernels.recurrent import (
    DEFERRED_UPDATES,
    LOGGED_GATES,
    Decoding,
    DeltaNetWeights,
    StateCache,
    StateWork,
    history_start,
    plan_states,
)
from chiasm_kernels.reference.delta_net import load_state

Operation = Callable[..., Tensor]
# A key this much larger than the others makes an attention kernel start again.
_OUTLIER = 64


@dataclass(frozen=True)
class Probes:
    """Test inputs for each operation, at given sizes.

    Each method takes an implementation of its namesake, and returns everything that it wrote.
    A model's own sizes give the very kernels that will serve it.
    """

    device: torch.device
    dtype: torch.dtype
    hidden: int = 320
    mlp: int = 200
    heads: int = 6
    kv_heads: int = 2
    head_size: int = 64
    vocab: int = 1000
    resize_filter: str = "bicubic"
    # Of attention: the channels that RoPE turns (0 is all), and its options.
    rotary_size: int = 0
    mrope: bool = False
    qk_norm: bool = False
    norm_offset: float = 0.0
    fp8_cache: bool = False
    # Whether a row's result must be the same bit for bit in any batch.
    invariant: bool = False
    # Of DeltaNet: key heads, value heads, key size, value size and the convolution's width.
    deltanet_sizes: tuple[int, int, int, int, int] = (2, 4, 64, 32, 4)
    # The bytes of a state's record, a draft log's and a cache block, which by default holds three.
    state_bytes: tuple[int, int, int] | None = None

    def embed(self, operation: Operation) -> list[Tensor]:
        out = self._normal(0, 7, self.hidden).float()
        tokens, sampled = self._ints(16, 47, 15, 48, -1, -2, 2**31 - 1), self._ints(20, -1)
        operation(out, tokens, sampled, self._normal(1, 32, self.hidden), 16)
        return [out]

    def add_norm(self, operation: Operation) -> list[Tensor]:
        residual = self._normal(0, 3, self.hidden).float() + 0.5
        update, (weight, scale, bias) = self._normal(1, 3, self.hidden), self._vectors()
        return [
            operation(residual, update, weight, 1e-6, offset=self.norm_offset),
            operation(residual, None, weight, 1e-6, offset=self.norm_offset),
            operation(residual, update, weight, 1e-6, scale=scale, bias=bias, center=True),
            residual,
        ]

    def silu_mul(self, operation: Operation) -> list[Tensor]:
        return [operation(3 * self._normal(0, 3, 2 * self.mlp))]

    def sigmoid_mul(self, operation: Operation) -> list[Tensor]:
        width = self.heads * self.head_size
        return [operation(self._normal(0, 3, width), self._normal(1, 3, 2 * width)[:, width:])]

    def linear(self, operation: Operation) -> list[Tensor]:
        return [operation(*self._product(1, 33), self._normal(2, 33))]

    def activated_linear(self, operation: Operation) -> list[Tensor]:
        arguments = *self._product(5, 40), self._normal(2, 40)
        return [operation(*arguments, name) for name in ("gelu", "gelu_tanh", "quick_gelu")]

    def gated_linear(self, operation: Operation) -> list[Tensor]:
        sizes = [(1, 66), (3, 66), (100, 272), (520, 272)]
        if self.device.type == "cuda":
            sizes.append((1100, 4096))  # more blocks than the GPU runs at once
        biased = [operation(*self._product(rows, 66), self._normal(2, 66)) for rows in (1, 3)]
        return biased + [operation(*self._product(*size)) for size in sizes]

    def w8a8_linear(self, operation: Operation) -> list[Tensor]:
        results = []
        for tokens, grouped in ((3, False), (3, True), (130, True)):
            x, weight = self._product(tokens, 64)
            rounded, bias = Fp8Weight.quantize(weight, grouped=grouped), self._normal(2, 64)
            results += [operation(x, rounded, bias), operation(x, rounded, gated=True)]
            pairs = torch.cat([x, x.flip(1)], 1)
            results.append(operation(pairs, rounded, input_activation="swiglu"))
            for name in ("gelu", "gelu_tanh", "quick_gelu"):
                results.append(operation(x, rounded, input_activation=name))
        return results

    def quantized_linear(self, operation: Operation) -> list[Tensor]:
        _, plain = self._product(1, 66)
        cases: list[tuple[Fp8Weight | Int4Weight, tuple[int, ...]]] = [
            (self.int4_weight(66, self.hidden, GROUP), (1, 100, 300)),
            (self.int4_weight(66, self.hidden, 32), (20,)),
            (Fp8Weight.quantize(plain), (1, 20)),
            (Fp8Weight.quantize(plain, grouped=True), (1, 20)),
        ]
        results = []
        for weight, batches in cases:
            for tokens in batches:
                x, bias = self._normal(0, tokens, weight.shape[1]), self._normal(3, 66)
                results += [operation(x, weight, bias), operation(x, weight, gated=True)]
        return results

    def experts(self, operation: Operation) -> list[Tensor]:
        gate_up = self._normal(1, 4, 96, self.hidden) * self.hidden**-0.5
        down = self._normal(2, 4, self.hidden, 48) / 7
        weights = ExpertWeights(gate_up, down, first=1, total=6, per_token=3, normalize=True)
        return self.run_experts(operation, weights, (1, 40))

    def run_experts(
        self,
        operation: Operation,
        weights: ExpertWeights,
        batches: tuple[int, ...],
        *,
        shared: bool = True,
    ) -> list[Tensor]:
        """The last of several tokens is padding. The first one chooses an expert that is held."""
        results = []
        for tokens in batches:
            x, slots = self._normal(0, tokens, self.hidden), self._ints(*range(tokens))
            columns = weights.total + shared + -(weights.total + shared) % 32
            logits = random_normal(3, (tokens, columns), self.device, torch.float32)
            logits[0, weights.first] = 5
            slots[1:][-1:] = -1
            added = self._normal(4, tokens, self.hidden) / 16 if shared else None
            results.append(operation(x, logits, weights, added, slots))
        return results

    def add_lora(self, operation: Operation) -> list[Tensor]:
        a, b = self._normal(0, 5, 32, self.hidden), self._normal(0, 5, 16, 160)
        joined = LoraWeights.of(a, b, ((0, 136, 1), (144, 160, 0)))
        gated = LoraWeights.of(a, b, ((0, 80, 0), (80, 160, 1)), gated=True)
        return self.run_lora(operation, joined, (1, 40)) + self.run_lora(operation, gated, (40,))

    def run_lora(
        self, operation: Operation, like: LoraWeights, batches: tuple[int, ...]
    ) -> list[Tensor]:
        """With random factors of the same sizes, since real ones may change too little to tell."""
        (adapters, _, inputs), outputs = like.a.shape, like.b.shape[2]
        a, b = self._normal(1, *like.a.shape) * inputs**-0.5, self._normal(2, *like.b.shape)
        unchanged = torch.ones(outputs, dtype=torch.bool, device=self.device)
        for start, stop, _ in like.runs:
            unchanged[start:stop] = False
        weights = replace(like, a=a, b=b.masked_fill(unchanged, 0) * like.rank**-0.5)
        results = []
        for tokens in batches:
            ids = self._ints(*((adapters + row // 3) % (adapters + 1) for row in range(tokens)))
            x, y = self._normal(3, tokens, inputs), self._normal(4, tokens, outputs)
            results.append(operation(x, y, weights, ids))
        return results

    def deltanet(self, operation: Operation) -> list[Tensor]:
        weights, cache, (a, b, c, d, e, f, log) = self.deltanet_layer(7)
        plain = Decoding()
        results: list[Tensor] = []
        # Later steps resume from what earlier ones saved, in place and into other blocks.
        steps: list[list[StateWork]] = [
            [(None, [(1, a)], Decoding(3, 0, log)), (None, [(2, b), (135, c), (135, d)], None)],
            [
                (a, [(2, a)], Decoding(2, 2, log)),
                (b, [(1, e)], plain),
                (c, [(2, c)], None),
                (d, [(1, f), (70, d)], None),
            ],
            [(a, [(1, a)], Decoding(0, 1, log)), (c, [(1, c)], None)],
        ]
        # Updates are deferred until there is no room, and then met by prefill and by a draft.
        for _ in range(DEFERRED_UPDATES + 3):
            steps.append([(a, [(1, a)], plain), (c, [(1, c)], plain)])
        steps.append(
            [(a, [(1, a)], Decoding(1, 0, log)), (e, [(1, e)], plain), (c, [(3, c)], None)]
        )
        for step in steps:
            rows = [saves[-1][0] + (how or plain).drafted for _, saves, how in step]
            metadata = plan_states(step, array("i")).to(self.device)
            out = operation(*self.deltanet_inputs(weights, sum(rows)), weights, cache, metadata)
            results += filter(len, out.tensor_split([sum(rows[: len(metadata.decodes)])]))
        for state in (a, b, c, d, e, f):
            results += load_state(weights, cache, self._ints(*state), 0)
        return results

    def deltanet_layer(self, states: int) -> tuple[DeltaNetWeights, StateCache, list[range]]:
        """A layer, its cache full of NaN, and the blocks of so many states or draft logs."""
        key_heads, heads, key_size, value_size, width = self.deltanet_sizes
        weights = DeltaNetWeights(
            key_heads,
            key_size,
            conv=self._normal(1, width, 2 * key_heads * key_size + heads * value_size) / 2,
            rates=-torch.logspace(-3, 0, heads, device=self.device),
            dt_bias=self._normal(2, heads).float(),
            norm=self._normal(3, value_size),
            eps=1e-6,
        )
        inputs, itemsize = 2 * key_size + value_size, self.dtype.itemsize
        record = 4 * history_start(key_size, value_size) + (width - 1) * inputs * itemsize
        log = 4 * (inputs + LOGGED_GATES) * itemsize
        record, log, block = self.state_bytes or (record, log, 3 * record + 64)
        total = states * -(-(heads + 1) // (block // max(record, log)))
        pool = torch.full((total, block // itemsize), torch.nan, device=self.device)
        cache = StateCache.of(pool.to(self.dtype), record, first_record=1, log_bytes=log)
        return weights, cache, [range(n, total, states) for n in range(states)]

    def deltanet_inputs(self, weights: DeltaNetWeights, tokens: int) -> tuple[Tensor, Tensor]:
        heads = weights.value_heads
        qkvz = self._normal(4, tokens, weights.conv.shape[1] + heads * weights.value_size)
        return qkvz, self._normal(5, tokens, 2 * heads + -2 * heads % 16)

    def logits(self, operation: Operation) -> list[Tensor]:
        return [operation(*self._product(rows, 33)) for rows in (1, 3)]

    def rope_and_store(self, operation: Operation) -> list[Tensor]:
        qkv = self._normal(0, 4, self.heads + 2 * self.kv_heads, self.head_size)
        keys, values = self._cache(1, 3), self._cache(2, 3)
        positions, slots = self._ints(0, 49, 7, 0), self._ints(130, 3, 64, -1)
        angles = self._normal(3, 50, self.rotary_size or self.head_size).float()
        gains = self._normal(4, 2, self.head_size).float() if self.qk_norm else None
        axes = self._ints(*range(angles.shape[1] // 2)) % 3 if self.mrope else None
        if self.mrope:
            positions = torch.stack([positions, positions.flip(0), positions // 2], 1)
        return [
            operation(qkv, positions, slots, angles, keys, values, gains, 1e-6, axes),
            keys,
            values,
        ]

    def rotate_heads(self, operation: Operation) -> list[Tensor]:
        qkv = self._normal(0, 5, 3, self.heads, self.head_size)
        operation(qkv, self._normal(1, 5, self.head_size).float())
        return [qkv]

    def varlen_attention(self, operation: Operation) -> list[Tensor]:
        """The rows after the last segment are padding, whose NaN must reach nothing."""
        qkv = self._normal(0, 224, 3, self.heads, self.head_size)
        qkv[218:] = torch.nan
        qkv[70, 1, 0] *= _OUTLIER
        return [
            operation(
                *qkv.unbind(1), self._ints(*plan_varlen([4, 64, 150]), 0, 0, 0, 0).view(-1, 4)
            )
        ]

    def decode_attention(self, operation: Operation) -> list[Tensor]:
        spans = [(0, 1), (63, 1), (200, 1)]
        batches = spans, spans + [(1, 1)] * 6, [(0, 3), (123, 11), (200, 1)], [(70, 2)]
        return [self._attention(operation, batch, decoding=True) for batch in batches]

    def prefill_attention(self, operation: Operation) -> list[Tensor]:
        return [self._attention(operation, [(0, 5), (70, 150), (64, 1)], decoding=False)]

    def tile_attention(self, operation: Operation) -> list[Tensor]:
        tiles = [self._normal(0, 2, n, 3, 2, 64) for n in (257, 193, 64)]
        tiles[0][0, 9, 1] *= _OUTLIER
        return [operation(*qkv.unbind(2)) for qkv in tiles]

    def sample(self, operation: Operation) -> list[Tensor]:
        logits = (2 * self._normal(0, 6, self.vocab + 3).float())[:, : self.vocab]
        logits[5, -1] = torch.nan
        settings = [(0, 0, 1, 0), (1, 0, 1, 0), (2, 5, 1, 0), (0.7, 40, 0.8, 0), (3, 0, 1, 0.3)]
        settings_tensor = torch.tensor([*settings, settings[1]], device=self.device)
        return [operation(logits, settings_tensor, self._ints(*range(-6, 6)).view(6, 2))]

    def rule_out(self, operation: Operation) -> list[Tensor]:
        logits = self._normal(0, 3, self.vocab + 3).float()
        # Any bits will do.
        masks = random_normal(1, (2, self.vocab // 32 + 1), self.device, torch.float32)
        operation(logits[:, : self.vocab], self._ints(2, 0), masks.view(torch.int32), -8.0)
        return [logits]

    def logsumexp(self, operation: Operation) -> list[Tensor]:
        return [operation((4 * self._normal(0, 3, self.vocab + 3).float())[:, : self.vocab])]

    def resize(self, operation: Operation) -> list[Tensor]:
        image = (128 + 60 * self._normal(0, 37, 90, 3)).clamp(0, 255).to(torch.uint8)
        return [operation(image, 28, 56, self.resize_filter)]

    def int4_weight(self, outputs: int, inputs: int, group_size: int) -> Int4Weight:
        groups = -(-inputs // group_size)
        levels, zeros = (
            (8 + 4 * self._normal(1, outputs, width)).clamp(0, 15).int()
            for width in (groups * group_size, groups)
        )
        return Int4Weight.pack(levels, zeros, self._normal(2, outputs, groups) * inputs**-0.5 / 4)

    def _attention(
        self, operation: Operation, spans: list[tuple[int, int]], *, decoding: bool
    ) -> Tensor:
        keys, values = self._cache(1, 4 * len(spans)), self._cache(2, 4 * len(spans))
        if not decoding:
            keys[:, 0, 3] = (keys[:, 0, 3].float() * _OUTLIER).to(keys.dtype)
        metadata = self._metadata(spans, decoding, keys, values)
        tokens = sum(count for _, count in spans)
        q = self._normal(0, tokens, self.heads + 2 * self.kv_heads, self.head_size)[:, : self.heads]
        out = q.new_full(q.shape, torch.nan)
        operation(q, keys, values, metadata, out)
        return out

    def _metadata(
        self, spans: list[tuple[int, int]], decoding: bool, *caches: Tensor
    ) -> AttentionMetadata:
        """Interleaves the sequences' blocks, and leaves NaN behind each one's last token."""
        sequences = []
        for index, (start, count) in enumerate(spans):
            blocks = list(range(index, len(caches[0]), len(spans)))[::-1]
            last, offset = divmod(start + count, BLOCK_TOKENS)
            for cache in caches:
                cache[blocks[last], :, offset:] = torch.nan
            sequences.append((start, count, blocks, decoding))
        wave = None if self.invariant else decode_wave(self.device, self.kv_heads, self.head_size)
        return plan_attention(sequences, wave).to(self.device)

    def _cache(self, seed: int, blocks: int) -> Tensor:
        """With gaps between its blocks, where other layers would be."""
        cache = self._normal(seed, blocks, 2, self.kv_heads, BLOCK_TOKENS, self.head_size)
        return cache.to(torch.float8_e4m3fn if self.fp8_cache else self.dtype)[:, 1]

    def _vectors(self) -> list[Tensor]:
        return [self._normal(seed, self.hidden) for seed in (2, 3, 4)]

    def _product(self, rows: int, outputs: int) -> tuple[Tensor, Tensor]:
        weight = self._normal(1, outputs, self.hidden) * self.hidden**-0.5
        return self._normal(0, rows, self.hidden), weight

    def _normal(self, seed: int, *shape: int) -> Tensor:
        return random_normal(seed, shape, self.device, self.dtype)

    def _ints(self, *values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self.device)


def random_normal(
    seed: int, shape: tuple[int, ...], device: torch.device, dtype: torch.dtype
) -> Tensor:
    generator = torch.Generator(device).manual_seed(seed)
    return torch.randn(shape, generator=generator, device=device).to(dtype)


def disagreement(actual: list[Tensor], expected: list[Tensor], dtype: torch.dtype) -> str | None:
    """How two results differ, if by more than rounding in `dtype` explains."""
    for a, e in zip(actual, expected, strict=True):
        if a.shape != e.shape or a.dtype != e.dtype:
            return f"{a.dtype} {list(a.shape)} in place of {e.dtype} {list(e.shape)}"
        difference = a.double() - e.double()
        if a.is_floating_point():
            error = float(difference.norm() / e.double().norm())
            limit = max(2 * torch.finfo(dtype).eps, 1e-5)
        else:
            # A pixel that falls between two levels may round either way.
            error, limit = float(difference.abs().max()), int(a.dtype == torch.uint8)
        if not error <= limit:
            return f"an error of {error:.2g} where {limit:.2g} is allowed"
    return None
