"""What the decode and prefill kernels share: sizes, addresses and gates."""

from dataclasses import dataclass

import triton
import triton.language as tl

from chiasm_kernels.recurrent import (
    CHUNK_TOKENS,
    DEFERRED_UPDATES,
    FADE_WORDS,
    DeltaNetWeights,
    StateCache,
    history_start,
)


@dataclass(frozen=True)
class Layout:
    """The sizes that the kernels are compiled for."""

    heads: int
    key_heads: int
    key_size: int
    value_size: int
    # Of the convolution: all channels, its taps, and the channels that one record keeps.
    channels: int
    width: int
    padded_width: int
    history: int
    # Records in a block, fp32 words in a record, and convolution inputs in a word.
    per_block: int
    record_words: int
    per_word: int
    # In words: where a record has its convolution inputs, and the size of a deferred update.
    history_start: int
    update_words: int
    # Of the products that invert a chunk. Its entries are near 1, where fp16 is finer than bf16.
    solve_type: tl.dtype
    deferred: int = DEFERRED_UPDATES
    chunk: int = CHUNK_TOKENS
    chunk_bits: int = CHUNK_TOKENS.bit_length() - 1

    def __post_init__(self) -> None:
        """Triton takes an attribute for a constant only if it is marked as one."""
        vars(self).update({name: tl.constexpr(value) for name, value in vars(self).items()})


@triton.jit
def locate_record(matrices, histories, blocks, table, record, block_words, L: tl.constexpr):
    """A record's matrix and convolution inputs. With a negative `table`, they must not be read."""
    block = tl.load(blocks + table + record // L.per_block, table >= 0, 0).to(tl.int64)
    at = block * block_words + record % L.per_block * L.record_words
    return matrices + at, histories + (at + L.history_start) * L.per_word


@triton.jit
def locate_counts(matrix, L: tl.constexpr):
    """For each column, how many updates a record has deferred."""
    return matrix + L.key_size * L.value_size


@triton.jit
def locate_update(matrix, index, L: tl.constexpr):
    """A deferred update's key, change and fade."""
    key = locate_counts(matrix, L) + L.value_size + index * L.update_words
    return key, key + L.key_size, key + L.key_size + L.value_size


@triton.jit
def head_part(head, PART: tl.constexpr, L: tl.constexpr):
    """A value head's query (0), key (1) or value (2): its channels, and its places in a record."""
    if PART < 2:
        within = tl.arange(0, L.key_size)
        first = (PART * L.key_heads + head // (L.heads // L.key_heads)) * L.key_size
    else:
        within = tl.arange(0, L.value_size)
        first = 2 * L.key_heads * L.key_size + head * L.value_size
    return within + first, within + PART * L.key_size


@triton.jit
def load_gates(gates, rates, dt_bias, head, inside, L: tl.constexpr):
    """Beta and the log decay. Both are 0 outside, which leaves the state as it is."""
    b, a = tl.load(gates + head, inside, 0.0), tl.load(gates + L.heads + head, inside, 0.0)
    beta, decay = activate_gates(b, a, tl.load(rates + head), tl.load(dt_bias + head))
    return tl.where(inside, beta, 0.0), tl.where(inside, decay, 0.0)


@triton.jit
def activate_gates(b, a, rate, dt_bias):
    a = a.to(tl.float32) + dt_bias
    # Softplus. The series keeps small values, which 1 + exp(a) would round away.
    small = tl.exp(-tl.abs(a))
    series = small * (1.0 - small * (0.5 - small / 3.0))
    softplus = tl.maximum(a, 0.0) + tl.where(small < 0.01, series, tl.log(1.0 + small))
    return tl.sigmoid(b.to(tl.float32)), rate * softplus


@triton.jit
def silu(x):
    return x * tl.sigmoid(x)


def layout_of(weights: DeltaNetWeights, cache: StateCache) -> Layout:
    (width, channels), (_, per_block, record_words) = weights.conv.shape, cache.matrices.shape
    return Layout(
        heads=weights.value_heads,
        key_heads=weights.key_heads,
        key_size=weights.key_size,
        value_size=weights.value_size,
        channels=channels,
        width=width,
        padded_width=triton.next_power_of_2(width),
        history=2 * weights.key_size + weights.value_size,
        per_block=per_block,
        record_words=record_words,
        per_word=4 // cache.histories.itemsize,
        history_start=history_start(weights.key_size, weights.value_size),
        update_words=weights.key_size + weights.value_size + FADE_WORDS,
        solve_type=tl.float16 if cache.histories.itemsize == 2 else tl.float32,
    )
