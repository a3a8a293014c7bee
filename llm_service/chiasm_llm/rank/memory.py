"""Sizes the KV cache, and from it the longest request. Pure arithmetic."""

from chiasm.core.errors import FatalError
from chiasm.options import LlmOptions
from chiasm_kernels import BLOCK_TOKENS

# Host memory is the whole machine's, so on a CPU the cache takes its share of at most this.
CPU_CACHE_POOL_BYTES = 4 << 30


def cache_blocks(options: LlmOptions, spare_bytes: int, token_bytes: int, device: str) -> int:
    """`spare_bytes` is what this rank may use after weights, activations and graphs."""
    block_bytes = BLOCK_TOKENS * token_bytes
    if options.kv_cache_tokens is None:
        pool = min(spare_bytes, CPU_CACHE_POOL_BYTES) if device == "cpu" else spare_bytes
        blocks = int(options.cache_max_entry_count * pool) // block_bytes
        remedy = "Raise --cache-max-entry-count or --tp, or lower --max-batch-size."
    else:
        blocks = -(-options.kv_cache_tokens // BLOCK_TOKENS)
        remedy = f"Lower --kv-cache-tokens to {max(0, spare_bytes) // token_bytes}, or raise --tp."
    if blocks < 1 or blocks * block_bytes > spare_bytes:
        raise FatalError(
            f"The KV cache does not fit on {device}: {max(0, spare_bytes) / 2**20:.0f} MiB are "
            f"left after the weights and activations, and a token takes {token_bytes} bytes. "
            + remedy
        )
    # Slots are numbered in int32.
    return min(blocks, (2**31 - 1) // BLOCK_TOKENS)


def longest_request(options: LlmOptions, blocks: int, max_positions: int) -> tuple[int, str]:
    """The limit on a prompt and its answer, and a sentence on what sets it."""
    flag = "--kv-cache-tokens" if options.kv_cache_tokens else "--cache-max-entry-count or --tp"
    limits = [
        (max_positions, "That is the longest that the model supports."),
        (blocks * BLOCK_TOKENS, f"That is all that the KV cache holds; raising {flag} lifts it."),
    ]
    if options.session_len is not None:
        limits.append((options.session_len, "That is set by --session-len."))
    return min(limits, key=lambda limit: limit[0])
