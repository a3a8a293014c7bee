"""OpenTelemetry spans. The SDK takes sampling, headers and the resource from its variables."""

import os
import time
from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from chiasm import __version__
from chiasm.core.errors import FatalError
from chiasm.observe.origin import Origin

_W3C = TraceContextTextMapPropagator()


class Tracer:
    """Starts one service's spans, and exports them over OTLP."""

    def __init__(self, service: str, endpoint: str) -> None:
        resource = Resource.create(
            {"service.name": f"chiasm-{service}", "service.version": __version__}
        )
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("chiasm", __version__)

    def start(self, name: str, origin: Origin) -> "CallSpan":
        return CallSpan(self._tracer, name, origin)

    def flush(self) -> None:
        self._provider.force_flush()


class CallSpan:
    """A call's span. Its stages become child spans at the end, so that no token waits."""

    def __init__(self, tracer: trace.Tracer, name: str, origin: Origin) -> None:
        self._tracer = tracer
        self._began_ns = time.time_ns()
        self._span = tracer.start_span(
            name,
            _W3C.extract(origin.trace),
            trace.SpanKind.SERVER,
            {"chiasm.request_id": origin.request_id},
            start_time=self._began_ns,
        )
        self._context = trace.set_span_in_context(self._span)
        self.trace_id = trace.format_trace_id(self._span.get_span_context().trace_id)
        headers: dict[str, str] = {}
        _W3C.inject(headers, self._context)
        self.origin = Origin(origin.request_id, headers)

    def end(
        self, stages_s: Mapping[str, float], facts: Mapping[str, str | float], failure: str | None
    ) -> None:
        """The stages follow each other from the span's start."""
        start_ns = self._began_ns
        for name, seconds in stages_s.items():
            if seconds and self._span.is_recording():
                stage = self._tracer.start_span(name, self._context, start_time=start_ns)
                stage.end(start_ns := start_ns + int(seconds * 1e9))
        self._span.set_attributes({f"chiasm.{name}": value for name, value in facts.items()})
        if failure:
            self._span.set_status(trace.StatusCode.ERROR, failure)
        self._span.end()


def _exporter(endpoint: str) -> SpanExporter:
    if not endpoint.startswith(("http://", "https://")):
        raise FatalError(f"--otlp-endpoint {endpoint!r} must begin with http:// or https://.")
    protocol = os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL") or "grpc"
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(endpoint)
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(endpoint.rstrip("/") + "/v1/traces")
    raise FatalError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}, not grpc or http/protobuf.")
