"""Sizes the cache, and from it the longest request. Pure arithmetic."""

from chiasm.core.errors import FatalError
from chiasm.options import LlmOptions
from chiasm.planning.cache import CacheLayout
from chiasm_kernels import BLOCK_TOKENS

# Host memory is the whole machine's, so on a CPU the cache takes its share of at most this.
CPU_CACHE_POOL_BYTES = 4 << 30


def cache_blocks(
    options: LlmOptions,
    spare_bytes: int,
    layout: CacheLayout,
    state_blocks: int,
    device: str,
    unshared_bytes: int = 0,
) -> int:
    """`spare_bytes` is what this rank may use after weights, activations and graphs.
    `unshared_bytes` of that lie beyond --gpu-memory-utilization.

    An exact size leaves room for one request's recurrent state beside its tokens.
    """
    block_bytes = layout.block_bytes
    if options.gpu_memory_utilization and not options.kv_cache_tokens and device != "cpu":
        spare_bytes -= max(0, unshared_bytes)
        blocks = spare_bytes // block_bytes
        remedy = "Raise --gpu-memory-utilization or --tp, or lower --max-batch-size."
    elif options.kv_cache_tokens is None:
        pool = min(spare_bytes, CPU_CACHE_POOL_BYTES) if device == "cpu" else spare_bytes
        blocks = int(options.cache_max_entry_count * pool) // block_bytes
        remedy = "Raise --cache-max-entry-count or --tp, or lower --max-batch-size."
    else:
        blocks = -(-options.kv_cache_tokens // BLOCK_TOKENS) + state_blocks
        fitting = max(0, spare_bytes // block_bytes - state_blocks) * BLOCK_TOKENS
        remedy = f"Lower --kv-cache-tokens to {fitting}, or raise --tp."
    if blocks <= state_blocks or blocks * block_bytes > spare_bytes:
        raise FatalError(
            f"The KV cache does not fit on {device}: {max(0, spare_bytes) / 2**20:.0f} MiB are "
            "left after the weights and activations, and a token takes "
            f"{block_bytes // BLOCK_TOKENS} bytes. {remedy}"
        )
    # Slots are numbered in int32.
    return min(blocks, (2**31 - 1) // BLOCK_TOKENS)


def beyond_utilization(options: LlmOptions, total_bytes: int, foreign_bytes: int) -> int:
    """What --gpu-memory-utilization leaves untouched of a GPU's free memory.

    As in vLLM, it limits this server alone, so what other programs hold counts as already left.
    """
    return int((1 - (options.gpu_memory_utilization or 1)) * total_bytes) - foreign_bytes


def longest_request(options: LlmOptions, kv_blocks: int, max_positions: int) -> tuple[int, str]:
    """The limit on a prompt and its answer, and a sentence on what sets it."""
    share = (
        "--gpu-memory-utilization" if options.gpu_memory_utilization else "--cache-max-entry-count"
    )
    flag = "--kv-cache-tokens" if options.kv_cache_tokens else f"{share} or --tp"
    limits = [
        (max_positions, "That is the longest that the model supports."),
        (
            kv_blocks * BLOCK_TOKENS,
            f"That is all that the KV cache holds; raising {flag} lifts it.",
        ),
    ]
    if options.session_len is not None:
        limits.append((options.session_len, "That is set by --session-len."))
    return min(limits, key=lambda limit: limit[0])
