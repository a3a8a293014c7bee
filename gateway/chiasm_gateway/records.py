"""What the gateway records of each request, whichever protocol brought it."""

import contextlib
import time
from collections.abc import Callable, Iterator

from chiasm.core.errors import ChiasmError
from chiasm.core.generation import Prefill
from chiasm.observe.metrics import Metrics
from chiasm.observe.observer import Call, Observer, Outcome
from chiasm.observe.origin import Origin
from chiasm_gateway.chat import Usage
from chiasm_gateway.health import Health
from chiasm_gateway.jobs import Job
from chiasm_gateway.llm_client import LlmClient, LlmInfo

_STAGES = ("parse", *Prefill().stages_s(), "relay")
_TOKEN_KINDS = ("prompt", "cached", "image", "completion")


class Record:
    """The handler fills it in as far as the request gets."""

    def __init__(self, call: Call) -> None:
        self.outcome: Outcome = "cancelled"
        self.usage: Usage | None = None
        self.parse_s = 0.0
        self._began = call.began

    def prepared(self, job: Job) -> Usage:
        self.parse_s = time.monotonic() - self._began
        self.usage = Usage(job.prompts, job.request.n)
        return self.usage

    def stages_s(self) -> dict[str, float]:
        """They add up to the time to the first token, and are empty without one."""
        if not (self.usage and self.usage.first_token_at):
            return {}
        stages = {"parse": self.parse_s, **self.usage.prefill.stages_s()}
        rest_s = self.usage.first_token_at - self._began - sum(stages.values())
        return stages | {"relay": max(0.0, rest_s)}


class Records:
    def __init__(self, observer: Observer) -> None:
        self.observer = observer
        metrics = observer.metrics
        self._first_token = metrics.seconds("first_token_seconds", "Time to the first token.")
        self._stage = metrics.seconds("stage_seconds", "That time, by stage.", stage=_STAGES)
        self._token = metrics.seconds("token_seconds", "An answer's mean time per later token.")
        self._request = metrics.seconds("request_seconds", "Time to a whole answer.")
        self._tokens = metrics.counter(
            "tokens_total", "Tokens. Cached and image ones are part of prompt.", kind=_TOKEN_KINDS
        )

    @contextlib.contextmanager
    def keep(self, name: str, origin: Origin) -> Iterator[Record]:
        call = Call(self.observer, name, origin)
        record = Record(call)
        try:
            with call.origin.current():
                yield record
        except ChiasmError as error:
            record.outcome = error
            raise
        finally:
            call.end(record.outcome, {"parse": record.parse_s}, **self._measure(record, call.began))

    def refused(self, name: str, origin: Origin, error: ChiasmError) -> None:
        Call(self.observer, name, origin).end(error)

    def _measure(self, record: Record, began: float) -> dict[str, float]:
        """Returns the numbers for the request's log line and span."""
        usage, stages_s, now = record.usage, record.stages_s(), time.monotonic()
        if not (usage and stages_s):
            return {}
        self._first_token.observe(usage.first_token_at - began)
        for stage, seconds in stages_s.items():
            self._stage.labels(stage).observe(seconds)
        if record.outcome == "ok":
            self._request.observe(now - began)
            # The choices of one request are generated side by side.
            if (later := usage.completion_tokens / usage.choices - 1) > 0:
                self._token.observe((now - usage.first_token_at) / later)
        numbers = {f"{kind}_tokens": getattr(usage, f"{kind}_tokens") for kind in _TOKEN_KINDS}
        for kind in _TOKEN_KINDS:
            self._tokens.labels(kind).inc(numbers[f"{kind}_tokens"])
        return numbers | {"first_token_ms": round(1e3 * (usage.first_token_at - began), 1)}


def publish_backends(metrics: Metrics, health: Health, llm: LlmClient, model_name: str) -> None:
    """Includes the gauges that inference routers read, over all the LLM replicas that are up."""

    def total(of: Callable[[LlmInfo], int]) -> int:
        return sum(of(info) for _, info in llm.replicas.up())

    def usage() -> float:
        return total(lambda info: info.used_blocks) / (total(lambda info: info.total_blocks) or 1)

    metrics.watch("healthy", "1 while /health is 200.", lambda: not health.problem())
    metrics.watch_replicas("llms", llm.replicas)
    for name, meaning, read in [
        ("num_requests_waiting", "Requests queued.", lambda: total(lambda info: info.waiting)),
        ("num_requests_running", "Requests running.", lambda: total(lambda info: info.running)),
        ("kv_cache_usage_perc", "The KV cache in use, from 0 to 1.", usage),
    ]:
        metrics.watch(f"vllm:{name}", meaning, read, model_name=model_name)
