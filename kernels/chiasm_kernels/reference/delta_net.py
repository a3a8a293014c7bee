"""Gated DeltaNet: a short causal convolution, the gated delta rule, and a gated RMSNorm."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_kernels.recurrent import NO_STATE, DeltaNetWeights, StateCache, StateMetadata
from chiasm_kernels.reference.pointwise import rms_norm

# Takes q, k, v [heads, tokens, size], beta and the log decay [heads, tokens], and the state, which
# it updates in place. Returns [heads, tokens, value_size].
DeltaRule = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor], Tensor]


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, decay: Tensor, state: Tensor
) -> Tensor:
    """Token by token, the state fades and then moves towards mapping the key to the value."""
    out = torch.empty_like(v)
    for t in range(v.shape[1]):
        state *= decay[:, t, None, None].exp()
        key = k[:, t, None]
        state += key.mT * (beta[:, t, None, None] * (v[:, t, None] - key @ state))
        out[:, t, None] = q[:, t, None] @ state
    return out


def deltanet(
    qkvz: Tensor,
    gates: Tensor,
    weights: DeltaNetWeights,
    cache: StateCache,
    metadata: StateMetadata,
    rule: DeltaRule = delta_rule,
) -> Tensor:
    """Returns [n, value_heads * value_size], and writes the states that `metadata` names.

    A row of `qkvz` is the convolution's channels, then the output gate. A row of `gates` is each
    value head's b (beta's logit), then each one's a (see `DeltaNetWeights.rates`).
    """
    heads, (width, channels) = weights.value_heads, weights.conv.shape
    own, sizes = _channels_by_head(weights), [weights.key_size] * 2 + [weights.value_size]
    taps = weights.conv[:, own].float()
    out = qkvz.new_zeros(len(qkvz), heads * weights.value_size)
    for source, segments in _sequences(metadata):
        state, history = load_state(weights, cache, metadata.blocks, source)
        for rows, target in segments:
            inputs, tokens = torch.cat([history, qkvz[rows][:, own]]), rows.stop - rows.start
            mixed = sum(inputs[tap : tap + tokens] * taps[tap] for tap in range(width))
            q, k, v = F.silu(torch.as_tensor(mixed)).transpose(0, 1).split_with_sizes(sizes, -1)
            q, k = _unit(q) * weights.key_size**-0.5, _unit(k)
            b, a = gates[rows, : 2 * heads].float().T.chunk(2)
            decay = weights.rates[:, None] * F.softplus(a + weights.dt_bias[:, None])
            result = rms_norm(rule(q, k, v, b.sigmoid(), decay, state), weights.eps) * weights.norm
            out[rows] = result.transpose(0, 1).flatten(1) * F.silu(qkvz[rows, channels:].float())
            history = inputs[tokens:]
            at, matrix, inputs_at = _record(weights, cache, metadata.blocks, target)
            cache.matrices[..., matrix][at] = state.flatten(1)
            cache.histories[..., inputs_at][at] = history.transpose(0, 1).flatten(1)
    return out


def load_state(
    weights: DeltaNetWeights, cache: StateCache, blocks: Tensor, table: int
) -> tuple[Tensor, Tensor]:
    """The matrices [heads, key_size, value_size] and inputs [width - 1, heads, channels]."""
    heads, key_size, value_size = weights.value_heads, weights.key_size, weights.value_size
    shape = heads, len(weights.conv) - 1, 2 * key_size + value_size
    if table == NO_STATE:
        state, history = (
            cache.matrices.new_zeros(heads, key_size * value_size),
            weights.conv.new_zeros(shape),
        )
    else:
        at, matrix, inputs = _record(weights, cache, blocks, table)
        state, history = cache.matrices[..., matrix][at], cache.histories[..., inputs][at]
    return state.view(heads, key_size, value_size), history.view(shape).transpose(0, 1)


def _record(
    weights: DeltaNetWeights, cache: StateCache, blocks: Tensor, table: int
) -> tuple[tuple[Tensor, Tensor], slice, slice]:
    """Each head's (block, record), and where a record has its matrix and its inputs."""
    records = cache.first_record + torch.arange(weights.value_heads, device=blocks.device)
    per_block, matrix = cache.matrices.shape[1], weights.key_size * weights.value_size
    start = matrix * 4 // cache.histories.itemsize
    inputs = (len(weights.conv) - 1) * (2 * weights.key_size + weights.value_size)
    at = blocks[table + records // per_block].long(), records % per_block
    return at, slice(matrix), slice(start, start + inputs)


def _sequences(metadata: StateMetadata) -> Iterator[tuple[int, list[tuple[slice, int]]]]:
    """Each sequence's source, and the batch rows and target of each of its segments."""
    for row, (real, source, target, _) in enumerate(metadata.decodes.tolist()):
        if real:
            yield source, [(slice(row, row + 1), target)]
    segments = [(slice(start, stop), to) for _, start, stop, to in metadata.segments.tolist()]
    for first, end, source, _ in metadata.sequences.tolist():
        if end:
            yield source, segments[first:end]


def _channels_by_head(weights: DeltaNetWeights) -> Tensor:
    """[value_heads, query + key + value]: the convolution's channels that each head reads."""
    heads, keys = weights.value_heads, weights.key_heads * weights.key_size
    channels = torch.arange(weights.conv.shape[1], device=weights.conv.device)
    q, k = (
        channels[: 2 * keys]
        .view(2, weights.key_heads, -1)
        .repeat_interleave(heads // weights.key_heads, 1)
    )
    return torch.cat([q, k, channels[2 * keys :].view(heads, -1)], 1)


def _unit(x: Tensor) -> Tensor:
    return x * x.square().sum(-1, keepdim=True).add_(1e-6).rsqrt_()
