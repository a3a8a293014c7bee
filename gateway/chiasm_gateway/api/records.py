"""What the gateway records of each request, whichever protocol brought it."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

from chiasm.core.errors import ChiasmError, Code
from chiasm.core.generation import Prefill
from chiasm.observe.metrics import Metrics
from chiasm.observe.observer import Call, Observer, Outcome
from chiasm.observe.origin import Origin
from chiasm_gateway.backend.health import Health
from chiasm_gateway.backend.llm_client import LlmClient
from chiasm_gateway.backend.llm_info import LlmInfo
from chiasm_gateway.generation.job import Job, Usage
from chiasm_gateway.generation.request import Tenant

_STAGES = ("parse", *Prefill().stages_s(), "relay")
_TOKEN_KINDS = ("prompt", "cached", "image", "completion")


class Record:
    """The facts of one request. Its handler fills them in as far as the request gets."""

    def __init__(self, call: Call) -> None:
        self.outcome: Outcome = "cancelled"
        self.usage: Usage | None = None
        self.parse_s = 0.0
        self._began = call.began

    def prepared(self, job: Job) -> Usage:
        self.parse_s = time.monotonic() - self._began
        self.usage = Usage(job)
        return self.usage

    def stages_s(self) -> dict[str, float]:
        """The time to the first token, by stage. Empty if there was no token."""
        if not (self.usage and self.usage.first_token_at):
            return {}
        stages = {"parse": self.parse_s, **self.usage.prefill.stages_s()}
        rest_s = self.usage.first_token_at - self._began - sum(stages.values())
        return stages | {"relay": max(0.0, rest_s)}


class Records:
    """Turns each `Record` into metrics, a log line and a span."""

    def __init__(self, observer: Observer, tenants: Sequence[str]) -> None:
        self.observer = observer
        metrics = observer.metrics
        self._first_token = metrics.seconds("first_token_seconds", "Time to the first token.")
        self._stage = metrics.seconds("stage_seconds", "That time, by stage.", stage=_STAGES)
        self._token = metrics.seconds("token_seconds", "An answer's mean time per later token.")
        self._request = metrics.seconds("request_seconds", "Time to a whole answer.")
        self._tokens = metrics.counter(
            "tokens_total", "Tokens. Cached and image ones are part of prompt.", kind=_TOKEN_KINDS
        )
        self._tenant_requests = metrics.counter(
            "tenant_requests_total",
            "Requests that ended, by tenant and outcome.",
            tenant=tenants,
            code=["ok", "cancelled", *Code],
        )
        self._tenant_tokens = metrics.counter(
            "tenant_tokens_total", "Tokens, by tenant.", tenant=tenants, kind=_TOKEN_KINDS
        )

    @contextlib.contextmanager
    def keep(self, name: str, origin: Origin, tenant: Tenant) -> Iterator[Record]:
        call = Call(self.observer, name, origin)
        record = Record(call)
        try:
            with call.origin.current():
                yield record
        except ChiasmError as error:
            record.outcome = error
            raise
        finally:
            outcome = record.outcome
            code = outcome if isinstance(outcome, str) else outcome.code
            self._tenant_requests.labels(tenant.name, code).inc()
            facts: dict[str, float | str] = {**self._measure(record, tenant, call.began)}
            if tenant != Tenant():
                facts["tenant"] = tenant.name
            call.end(outcome, {"parse": record.parse_s}, **facts)
            # The error's traceback leads back here, and that cycle would keep the request's body.
            record.outcome = outcome = "cancelled"

    def refused(self, name: str, origin: Origin, error: ChiasmError) -> None:
        Call(self.observer, name, origin).end(error)

    def _measure(self, record: Record, tenant: Tenant, began: float) -> dict[str, float]:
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
            self._tenant_tokens.labels(tenant.name, kind).inc(numbers[f"{kind}_tokens"])
        return numbers | {"first_token_ms": round(1e3 * (usage.first_token_at - began), 1)}


def publish_backends(metrics: Metrics, health: Health, llm: LlmClient, model_name: str) -> None:
    """Adds the gauges of the LLM replicas, with those of vLLM that inference routers read."""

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
