"""The LLM service's metrics, beyond those that every service has."""

from collections.abc import Sized

from chiasm.observe.metrics import Metrics
from chiasm_llm.front.requests import Requests


def publish(requests: Requests, kernel_fallbacks: Sized, metrics: Metrics) -> None:
    def usage() -> float:
        return requests.load.used_blocks / (requests.load.total_blocks or 1)

    watch, tokens = metrics.watch, requests.tokens
    watch(
        "requests_waiting", "Requests whose prefill has not started.", lambda: requests.load.waiting
    )
    watch("requests_running", "Requests in prefill or decode.", lambda: requests.load.running)
    watch("kv_cache_usage_ratio", "The share of cache blocks that requests hold.", usage)
    watch("preemptions_total", "Requests queued again.", lambda: requests.load.preemptions)
    watch("prompt_tokens_total", "Tokens in prompts that started.", lambda: tokens["prompt"])
    watch("cached_tokens_total", "Those found in the prefix cache.", lambda: tokens["cached"])
    watch("generated_tokens_total", "Tokens generated.", lambda: tokens["generated"])
    watch("kernel_fallbacks", "Kernels replaced by reference ops.", lambda: len(kernel_fallbacks))
