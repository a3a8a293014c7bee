"""Records each call to a service once: as a count, a log line and a span."""

import asyncio
import contextlib
import json
import logging
import os
import time
from collections.abc import AsyncIterator, Callable, Mapping
from typing import TYPE_CHECKING, Literal

from chiasm import __version__
from chiasm.core.errors import HTTP_STATUS, ChiasmError, Code
from chiasm.observe import MONITORS_VARIABLE, RESTARTS_VARIABLE
from chiasm.observe.metrics import Metrics
from chiasm.observe.monitor import monitor
from chiasm.observe.origin import Origin
from chiasm.options import CommonOptions
from chiasm.transport.addresses import listen_at

if TYPE_CHECKING:
    from chiasm.observe.tracing import Tracer

log = logging.getLogger(__name__)

_FLUSH_S = 1.5

Outcome = ChiasmError | Literal["ok", "cancelled"]


class Observer:
    """One service's metrics, tracer and readiness."""

    def __init__(self, service: str, tracer: "Tracer | None" = None) -> None:
        # Why this process takes no work. It never depends on another service.
        self.problem: Callable[[], str | None] = lambda: "still loading"
        # The log levels of a call's line: usually, and when a service is at fault.
        self.levels = logging.DEBUG, logging.WARNING
        self.tracer = tracer
        self.metrics = metrics = Metrics(service)
        self.active = 0
        self.ended = metrics.counter(
            "requests_total", "Requests that ended, by outcome.", code=["ok", "cancelled", *Code]
        )
        restarts = int(os.environ.get(RESTARTS_VARIABLE, 0))
        metrics.others = json.loads(os.environ.get(MONITORS_VARIABLE, "{}"))
        metrics.watch("requests_active", "Requests that have not ended.", lambda: self.active)
        metrics.watch("ready", "1 while this process takes work.", lambda: not self.problem())
        metrics.watch("restarts_total", "Times that Chiasm restarted it.", lambda: restarts)
        metrics.watch("build_info", "The version.", lambda: 1, version=__version__)


class Call:
    """One call to this service. Its logs and its calls to other services carry its `origin`."""

    def __init__(self, observer: Observer, name: str, origin: Origin) -> None:
        self.began = time.monotonic()
        self._observer = observer
        self._name = name
        self._span = observer.tracer.start(name, origin) if observer.tracer else None
        self.origin = self._span.origin if self._span else origin
        observer.active += 1

    def end(
        self, outcome: Outcome, stages_s: Mapping[str, float] | None = None, **details: float | str
    ) -> None:
        """A refusal's message may quote the request, so only its code is recorded."""
        observer, failure = self._observer, None
        code = outcome if isinstance(outcome, str) else outcome.code.value
        if isinstance(outcome, ChiasmError) and HTTP_STATUS[outcome.code] >= 500:
            failure = outcome.message
        observer.active -= 1
        observer.ended.labels(code).inc()
        facts: dict[str, str | float] = {"code": code, **details}
        if self._span:
            self._span.end(stages_s or {}, facts, failure)
            facts["trace_id"] = self._span.trace_id
        if log.isEnabledFor(level := observer.levels[failure is not None]):
            facts["total_ms"] = round(1e3 * (time.monotonic() - self.began), 1)
            message = f"{self._name} failed: {failure}" if failure else self._name
            with self.origin.current():
                log.log(level, "%s", message, extra={"facts": facts})


@contextlib.asynccontextmanager
async def observing(
    service: str, options: CommonOptions, address: str | None
) -> AsyncIterator[Observer]:
    """Serves the monitor at `address` from before the model loads until the service has drained."""
    tracer = None
    if options.otlp_endpoint:
        from chiasm.observe.tracing import Tracer  # slow to import

        tracer = Tracer(service, options.otlp_endpoint)
    observer = Observer(service, tracer)
    serving = None
    if address:
        server = monitor(observer.metrics, lambda: observer.problem())
        serving = asyncio.ensure_future(server.serve([listen_at(address, "--monitor")]))
    try:
        yield observer
    finally:
        if serving:
            serving.cancel()
        if tracer:  # a collector that is down must not hold up the exit
            await asyncio.wait(
                [asyncio.create_task(asyncio.to_thread(tracer.flush))], timeout=_FLUSH_S
            )
