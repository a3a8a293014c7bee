"""A service's Prometheus metrics, and those of the processes that it speaks for."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import prometheus_client as prometheus
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families

from chiasm.transport.replicas import Replicas

log = logging.getLogger(__name__)

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
# From a token on a GPU to a request at its deadline. Each step is at most a factor of 2.
_SECONDS = [round(m * 10**e, 6) for e in range(-3, 3) for m in (1, 2, 3, 5, 7)] + [1000, 2000]
_FETCH_TIMEOUT_S = 2.0

_Kind = TypeVar("_Kind", prometheus.Counter, prometheus.Histogram)


@dataclass(frozen=True, eq=False)
class _Collector:
    collect: Callable[[], Iterable[Metric]]


class Metrics:
    """One service's registry. Names get the prefix `chiasm_SERVICE_`, and series start at zero."""

    def __init__(self, service: str) -> None:
        prometheus.disable_created_metrics()  # type: ignore[no-untyped-call]
        # Other processes' monitors (Unix sockets), by the `process` label that their series get.
        self.others: Mapping[str, str] = {}
        self._prefix = f"chiasm_{service}_"
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)

    def counter(self, name: str, meaning: str, **labels: Iterable[str]) -> prometheus.Counter:
        metric = prometheus.Counter(self._prefix + name, meaning, labels, registry=self._registry)
        return _with_series(metric, labels)

    def seconds(self, name: str, meaning: str, **labels: Iterable[str]) -> prometheus.Histogram:
        metric = prometheus.Histogram(
            self._prefix + name, meaning, labels, registry=self._registry, buckets=_SECONDS
        )
        return _with_series(metric, labels)

    def watch(self, name: str, meaning: str, read: Callable[[], float], **labels: str) -> None:
        """A value that is read at each scrape. A name with a colon is another project's."""
        kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily

        def collect() -> list[Metric]:
            metric = kind(
                name if ":" in name else self._prefix + name, meaning, labels=list(labels)
            )
            metric.add_metric(list(labels.values()), read())
            return [metric]

        self._registry.register(_Collector(collect))

    def watch_replicas(self, kind: str, replicas: Replicas[Any]) -> None:
        self.watch(f"{kind}_up", "Replicas that take its calls.", lambda: len(replicas.up()))
        self.watch(f"{kind}_known", "Replicas, up or down.", replicas.known)
        self.watch("retries_total", "Calls moved to another replica.", lambda: replicas.retries)

    async def render(self) -> bytes:
        own = list(self._registry.collect())  # on the event loop, which owns what is read
        pages = await asyncio.gather(*map(_fetch, self.others.values()))
        return await asyncio.to_thread(_merge, own, dict(zip(self.others, pages, strict=True)))


def _with_series(metric: _Kind, labels: Mapping[str, Iterable[str]]) -> _Kind:
    """Creates every series now: Prometheus's `rate` misses the event that creates one."""
    for values in itertools.product(*labels.values()) if labels else ():
        metric.labels(*values)
    return metric


async def _fetch(address: str) -> str:
    """Another process's metrics page, or nothing while that process is down."""
    import aiohttp  # slow to import, and only a process with children needs it

    connector = aiohttp.UnixConnector(address.removeprefix("unix:"))
    try:
        async with (
            asyncio.timeout(_FETCH_TIMEOUT_S),
            aiohttp.ClientSession(connector=connector, raise_for_status=True) as session,
            session.get("http://localhost/metrics") as reply,
        ):
            return await reply.text()
    except (aiohttp.ClientError, TimeoutError) as error:
        log.debug("no metrics from %s: %r", address, error)
        return ""


def _merge(own: list[Metric], pages: Mapping[str, str]) -> bytes:
    merged = {metric.name: metric for metric in own}
    for process, page in pages.items():
        for metric in text_string_to_metric_families(page):
            samples = [s._replace(labels=s.labels | {"process": process}) for s in metric.samples]
            metric.samples = []
            merged.setdefault(metric.name, metric).samples.extend(samples)
    return prometheus.generate_latest(_Collector(merged.values))
