"""Gated DeltaNet: a short causal convolution, the gated delta rule, and a gated RMSNorm."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from chiasm_kernels.recurrent import (
    CHUNK_TOKENS,
    FADE_WORDS,
    LOGGED_GATES,
    NO_STATE,
    DeltaNetWeights,
    StateCache,
    StateMetadata,
    history_start,
)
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
    value head's b (beta's logit), then each one's a (see `DeltaNetWeights.rates`). `rule` is for
    prefill.
    """
    heads, channels, blocks = weights.value_heads, weights.conv.shape[1], metadata.blocks
    own = _channels_by_head(weights)
    taps, out = weights.conv[:, own].float(), qkvz.new_zeros(len(qkvz), heads * weights.value_size)

    def entries(rows: slice) -> Tensor:
        b_and_a = gates[rows, : 2 * heads].unflatten(1, (2, heads)).mT
        return torch.cat([qkvz[rows][:, own], b_and_a], 2)

    def emit(rows: slice, result: Tensor) -> None:
        out[rows] = result.transpose(0, 1).flatten(1) * F.silu(qkvz[rows, channels:].float())

    def save(target: int, state: Tensor, history: Tensor) -> None:
        at, matrix, inputs = _record(weights, cache, blocks, target)
        cache.matrices[..., matrix][at] = state.flatten(1)
        cache.matrices[..., matrix.stop : matrix.stop + weights.value_size][at] = 0
        cache.histories[..., inputs][at] = history.transpose(0, 1).flatten(1)

    # One token at a time, so that its result is the same bit for bit, alone or among others.
    for (first, known, source, target), (drafted, replayed, log, _) in zip(
        metadata.decodes.tolist(), metadata.drafts.tolist(), strict=True
    ):
        if not known:
            continue
        state, history = load_state(weights, cache, blocks, source)
        for index in range(replayed):
            at, entry = _log_entry(weights, cache, blocks, log, index)
            logged = cache.logs[..., entry][at][None]
            _, history = _advance(logged, state, history, taps, weights, delta_rule)
        for index in range(known + drafted):
            new = entries(row := slice(first + index, first + index + 1))
            result, history = _advance(new, state, history, taps, weights, delta_rule)
            emit(row, result)
            if index == known - 1:
                save(target, state, history)
            elif index >= known:
                at, entry = _log_entry(weights, cache, blocks, log, index - known)
                cache.logs[..., entry][at] = new[0]

    segments = [(slice(start, stop), to) for _, start, stop, to in metadata.segments.tolist()]
    for first, end, source, _ in metadata.sequences.tolist():
        if not end:
            continue
        state, history = load_state(weights, cache, blocks, source)
        for rows, target in segments[first:end]:
            # In pieces of one size, since the last bits of a CPU's results depend on their length.
            for start in range(rows.start, rows.stop, CHUNK_TOKENS):
                piece = slice(start, min(start + CHUNK_TOKENS, rows.stop))
                result, history = _advance(entries(piece), state, history, taps, weights, rule)
                emit(piece, result)
            save(target, state, history)
    return out


def _advance(
    entries: Tensor,
    state: Tensor,
    history: Tensor,
    taps: Tensor,
    weights: DeltaNetWeights,
    rule: DeltaRule,
) -> tuple[Tensor, Tensor]:
    """Takes `entries` [tokens, heads, query + key + value + b + a] into the state, in place.

    Returns the normalised results [heads, tokens, value_size], and the new history.
    """
    inputs, tokens = torch.cat([history, entries[..., :-2]]), len(entries)
    mixed = sum(inputs[tap : tap + tokens] * taps[tap] for tap in range(len(taps)))
    sizes = [weights.key_size] * 2 + [weights.value_size]
    q, k, v = F.silu(torch.as_tensor(mixed)).transpose(0, 1).split_with_sizes(sizes, -1)
    q, k = _unit(q) * weights.key_size**-0.5, _unit(k)
    b, a = entries[..., -2:].permute(2, 1, 0).float().contiguous()
    decay = weights.rates[:, None] * F.softplus(a + weights.dt_bias[:, None])
    result = rms_norm(rule(q, k, v, b.sigmoid(), decay, state), weights.eps) * weights.norm
    return result, inputs[tokens:]


def load_state(
    weights: DeltaNetWeights, cache: StateCache, blocks: Tensor, table: int
) -> tuple[Tensor, Tensor]:
    """The matrices [heads, key_size, value_size] and inputs [width - 1, heads, channels]."""
    heads, key_size, value_size = weights.value_heads, weights.key_size, weights.value_size
    shape = heads, len(weights.conv) - 1, 2 * key_size + value_size
    if table == NO_STATE:
        history = weights.conv.new_zeros(shape)
        return cache.matrices.new_zeros(heads, key_size, value_size), history.transpose(0, 1)
    at, matrix, inputs = _record(weights, cache, blocks, table)
    state = cache.matrices[..., matrix][at].view(heads, key_size, value_size)
    deferred = cache.matrices[..., matrix.stop : history_start(key_size, value_size)][at]
    updates = deferred[:, value_size:].unflatten(1, (-1, key_size + value_size + FADE_WORDS))
    for update in updates.unbind(1)[: int(deferred[0, 0])]:
        key, change, fade = update.tensor_split([key_size, key_size + value_size], 1)
        state = fade[:, :1, None] * state + key[:, :, None] * change[:, None]
    return state, cache.histories[..., inputs][at].view(shape).transpose(0, 1)


def _record(
    weights: DeltaNetWeights, cache: StateCache, blocks: Tensor, table: int
) -> tuple[tuple[Tensor, Tensor], slice, slice]:
    """Each head's (block, record), and where a record has its matrix and its inputs."""
    matrix = weights.key_size * weights.value_size
    start = history_start(weights.key_size, weights.value_size) * 4 // cache.histories.itemsize
    inputs = (len(weights.conv) - 1) * (2 * weights.key_size + weights.value_size)
    at = _places(weights, cache.first_record, cache.matrices.shape[1], blocks[table:])
    return at, slice(matrix), slice(start, start + inputs)


def _log_entry(
    weights: DeltaNetWeights, cache: StateCache, blocks: Tensor, table: int, index: int
) -> tuple[tuple[Tensor, Tensor], slice]:
    """Each head's (block, record) in a draft log, and where a record has this token's entry."""
    inputs = 2 * weights.key_size + weights.value_size
    start = index * (inputs + LOGGED_GATES)
    at = _places(weights, cache.first_record, cache.logs.shape[1], blocks[table:])
    return at, slice(start, start + inputs + 2)


def _places(
    weights: DeltaNetWeights, first_record: int, per_block: int, blocks: Tensor
) -> tuple[Tensor, Tensor]:
    records = first_record + torch.arange(weights.value_heads, device=blocks.device)
    return blocks[records // per_block].long(), records % per_block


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
