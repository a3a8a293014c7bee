"""What each operation computes, in plain PyTorch. Norms, softmax and the residual are fp32."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from chiasm_kernels.attention_metadata import BLOCK_TOKENS, AttentionMetadata
from chiasm_kernels.fp8 import restore_rows, round_rows
from chiasm_kernels.packing import Packed

FILTER_SUPPORT = {"bilinear": 1.0, "bicubic": 2.0, "lanczos": 3.0}
# Pillow's weights are fixed-point numbers with this for 1, which decides how ties round.
RESIZE_ONE = 1 << 22
_ATTENTION_BACKENDS = [
    SDPBackend.CUDNN_ATTENTION,
    SDPBackend.FLASH_ATTENTION,
    SDPBackend.EFFICIENT_ATTENTION,
    SDPBackend.MATH,
]


def embed(out: Tensor, tokens: Tensor, draws: Tensor, table: Tensor, first_id: int) -> None:
    """Fills fp32 `out` from a `table` of the ids from `first_id`, and with zeros for other ids.

    A negative token -1 - n stands for `draws[n]`.
    """
    rows = torch.where(tokens < 0, draws[(-1 - tokens).clamp_(min=0)], tokens) - first_id
    held = (rows >= 0) & (rows < len(table))
    out.copy_(table[rows * held]).masked_fill_(~held[:, None], 0)


def add_norm(
    residual: Tensor,
    update: Tensor | None,
    weight: Tensor,
    eps: float,
    *,
    scale: Tensor | None = None,
    bias: Tensor | None = None,
    center: bool = False,
) -> Tensor:
    """Adds `update * scale` to the fp32 `residual` [n, width] in place, and returns its norm.

    That is RMSNorm, or LayerNorm with `center`, in the dtype of `weight`.
    """
    if update is not None:
        residual += update if scale is None else update.float() * scale
    width = residual.shape[-1:]
    normed = F.layer_norm(residual, width, eps=eps) if center else _rms_norm(residual, eps)
    normed *= weight
    return (normed if bias is None else normed.add_(bias)).to(weight.dtype)


def _rms_norm(x: Tensor, eps: float) -> Tensor:
    return x * x.square().mean(-1, keepdim=True).add_(eps).rsqrt_()


def silu_mul(gate_up: Tensor) -> Tensor:
    """[n, 2 * width] to [n, width]: SiLU of the first half, times the second."""
    gate, up = gate_up.float().chunk(2, dim=-1)
    return F.silu(gate).mul_(up).to(gate_up.dtype)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight, bias)


def activate(x: Tensor, activation: str) -> Tensor:
    if activation == "quick_gelu":
        return x * torch.sigmoid(1.702 * x)
    return F.gelu(x, approximate={"gelu": "none", "gelu_tanh": "tanh"}[activation])


def activated_linear(x: Tensor, weight: Tensor, bias: Tensor | None, activation: str) -> Tensor:
    return activate(F.linear(x, weight, bias), activation)


def gated_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`weight` holds the gate's rows, then the up projection's."""
    return silu_mul(F.linear(x, weight))


def fp8_linear(
    x: Tensor,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None = None,
    *,
    gated: bool = False,
    gated_input: bool = False,
) -> Tensor:
    """`linear`, or `gated_linear`, with FP8 weights. A batch is rounded too; one token is not.

    With `gated_input`, `silu_mul` is applied to `x` first.
    """
    x = silu_mul(x) if gated_input else x
    wide = x.float() if len(x) == 1 else restore_rows(*round_rows(x))
    out = F.linear(wide, restore_rows(weight, scales), None if bias is None else bias.float())
    return silu_mul(out.to(x.dtype)) if gated else out.to(x.dtype)


def packed_linear(
    x: Tensor, weight: Packed, bias: Tensor | None = None, *, gated: bool = False
) -> Tensor:
    """`linear`, or `gated_linear`, with 4-bit weights."""
    out = F.linear(x, weight.unpack(x.dtype), bias)
    return silu_mul(out) if gated else out


def logits(x: Tensor, weight: Tensor) -> Tensor:
    """A linear layer with an fp32 result."""
    return F.linear(x, weight).float()


def rope_and_store(
    qkv: Tensor,
    positions: Tensor,
    slots: Tensor,
    angles: Tensor,
    keys: Tensor,
    values: Tensor,
    qk_norm: Tensor | None = None,
    eps: float = 0.0,
) -> Tensor:
    """Rotates queries and keys, writes keys and values to the cache, and returns the queries.

    `qkv` is [n, heads + 2 * kv_heads, head_size], and is overwritten. A row of `angles` holds one
    position's cosines, then its sines. A slot is block * BLOCK_TOKENS + offset, or -1 for padding.
    `qk_norm` [2, head_size] weighs an RMSNorm of each query head and key head before the rotation.
    """
    kv_heads = keys.shape[1]
    heads = qkv.shape[1] - 2 * kv_heads
    qk = qkv[:, : heads + kv_heads].float()
    if qk_norm is not None:
        qk = _rms_norm(qk, eps)
        qk[:, :heads] *= qk_norm[0]
        qk[:, heads:] *= qk_norm[1]
    cos, sin = angles[positions, None].chunk(2, dim=-1)
    first, second = qk.chunk(2, dim=-1)
    qk = torch.cat([first * cos - second * sin, second * cos + first * sin], -1).to(qkv.dtype)
    real = (slots >= 0).nonzero()[:, 0]
    block, offset = slots[real] // BLOCK_TOKENS, slots[real] % BLOCK_TOKENS
    keys[block, :, offset] = qk[real, heads:]
    values[block, :, offset] = qkv[real, heads + kv_heads :]
    return qk[:, :heads]


def decode_attention(
    q: Tensor, keys: Tensor, values: Tensor, metadata: AttentionMetadata, out: Tensor
) -> None:
    """Fills the rows of `out` [n, heads, head_size] that belong to one-token sequences."""
    for row, (length, table, _, _) in enumerate(metadata.decodes.tolist()):
        if length:
            k, v = (_gather(cache, metadata, table, length) for cache in (keys, values))
            # The query heads of a group act as the query tokens of one head.
            grouped = q[row].reshape(1, keys.shape[1], -1, q.shape[-1])
            out[row] = F.scaled_dot_product_attention(grouped, k, v).reshape(out.shape[1:])


def prefill_attention(
    q: Tensor, keys: Tensor, values: Tensor, metadata: AttentionMetadata, out: Tensor
) -> None:
    """Fills the other sequences' rows. A token attends to all cached ones up to itself."""
    for row, table, position, tokens in metadata.tiles.tolist():
        if tokens:
            length = position + tokens
            k, v = (_gather(cache, metadata, table, length) for cache in (keys, values))
            mask = torch.ones(tokens, length, dtype=torch.bool, device=q.device).tril_(position)
            tile = q[None, row : row + tokens].transpose(1, 2)
            attended = F.scaled_dot_product_attention(tile, k, v, mask, enable_gqa=True)
            out[row : row + tokens] = attended[0].transpose(0, 1)


def tile_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """[tiles, tokens, heads, head_size] to [tiles * tokens, width]. A token sees its whole tile."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    with sdpa_kernel(_ATTENTION_BACKENDS, set_priority=True):
        attended = F.scaled_dot_product_attention(q, k, v)
    return attended.transpose(1, 2).flatten(2).flatten(0, 1)


def _gather(cache: Tensor, metadata: AttentionMetadata, table: int, length: int) -> Tensor:
    """[1, kv_heads, length, head_size]. Slots past `length` may hold NaN, so they are cut off."""
    blocks = metadata.blocks[table : table + -(-length // BLOCK_TOKENS)]
    _, kv_heads, _, size = cache.shape
    pages = blocks * kv_heads + torch.arange(kv_heads, device=cache.device)[:, None]
    gathered = cache.flatten(0, 1).index_select(0, pages.flatten())
    return gathered.view(1, kv_heads, -1, size)[:, :, :length]


def sample(logits: Tensor, settings: Tensor, keys: Tensor) -> Tensor:
    """Draws an int32 token for each row of fp32 `logits`; -1 for a row that is not finite.

    A row of `settings` is fp32 (temperature, top_k, top_p, min_p), and a row of `keys` two int32
    that fix its draw. The token is the one with the largest sum of scaled logit and Gumbel noise.
    """
    tokens = logits.argmax(-1).int()
    for row, (temperature, top_k, top_p, min_p) in enumerate(settings.tolist()):
        if temperature > 0:
            scaled = (logits[row] - logits[row].max()) / temperature
            keep = scaled.exp() >= min_p
            if top_k or top_p < 1:
                ranked = scaled.sort(descending=True).values
                if 0 < top_k < len(ranked):
                    ranked = ranked[ranked >= ranked[int(top_k) - 1]]
                if top_p < 1:
                    mass = ranked.double().exp().cumsum(0)
                    ranked = ranked[: int((mass < top_p * mass[-1:]).sum()) + 1]
                if len(ranked):  # NaN leaves none
                    keep &= scaled >= ranked[-1]
            noisy = scaled + _gumbel(keys[row], len(scaled))
            tokens[row] = noisy.masked_fill_(~keep, -torch.inf).argmax()
    return tokens.masked_fill_(~logits.isfinite().all(-1), -1)


def _gumbel(key: Tensor, count: int) -> Tensor:
    low, high = key.long() & 0xFFFFFFFF
    bits = _mix(_mix(torch.arange(count, device=key.device) ^ low) ^ high)
    uniform = ((bits.float() + 0.5) * 2.0**-32).clamp_(max=1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def _mix(bits: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer."""
    bits = (bits ^ bits >> 16) * 0x85EBCA6B & 0xFFFFFFFF
    bits = (bits ^ bits >> 13) * 0xC2B2AE35 & 0xFFFFFFFF
    return bits ^ bits >> 16


def resize(image: Tensor, width: int, height: int, filter: str) -> Tensor:
    """Resizes uint8 [height, width, 3] as Pillow does: across, then down, rounding each time."""
    for axis, size in ((1, width), (0, height)):
        if image.shape[axis] != size:
            weights = _resize_weights(image.shape[axis], size, filter, image.device)
            resized = torch.tensordot(weights, image.double(), ([1], [axis])).movedim(0, axis)
            image = (resized + 0.5).clamp_(0, 255).to(torch.uint8).contiguous()
    return image


def _resize_weights(old: int, new: int, filter: str, device: torch.device) -> Tensor:
    centers = (torch.arange(new, device=device, dtype=torch.float64) + 0.5) * (old / new)
    x = (torch.arange(old, device=device) + 0.5 - centers[:, None]).abs() / max(1, old / new)
    if filter == "bilinear":
        weights = 1 - x
    elif filter == "bicubic":
        weights = torch.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    else:
        weights = torch.sinc(x) * torch.sinc(x / 3)
    weights *= x < FILTER_SUPPORT[filter]
    return (weights / weights.sum(1, keepdim=True) * RESIZE_ONE + 0.5).floor_() / RESIZE_ONE
