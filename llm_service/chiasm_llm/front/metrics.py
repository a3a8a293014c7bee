"""The LLM service's metrics, beyond those that every service has."""

from chiasm.observe.metrics import Metrics
from chiasm_llm.front.requests import Requests


def publish(requests: Requests, metrics: Metrics) -> None:
    def usage() -> float:
        return requests.load.used_blocks / (requests.load.total_blocks or 1)

    watch, tokens = metrics.watch, requests.tokens
    watch("requests_waiting", "Requests in the queue.", lambda: requests.load.waiting)
    watch("requests_running", "Requests that hold cache blocks.", lambda: requests.load.running)
    watch("kv_cache_usage_ratio", "The share of cache blocks that requests hold.", usage)
    watch("preemptions_total", "Requests queued again.", lambda: requests.load.preemptions)
    watch("prompt_tokens_total", "Tokens in admitted prompts.", lambda: tokens["prompt"])
    watch("cached_tokens_total", "Those found in the prefix cache.", lambda: tokens["cached"])
    watch("generated_tokens_total", "Tokens generated.", lambda: tokens["generated"])
