"""The options of every service."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated

import typer

from chiasm.options.adapters import check_adapters, read_adapters
from chiasm.options.declaring import option, positive


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


Model = Annotated[str, typer.Argument(help="A Hugging Face model id, or a checkpoint folder.")]
Listen = Annotated[str, typer.Option(help="Where to serve gRPC: HOST:PORT or unix:PATH.")]
Monitor = Annotated[
    str | None,
    option("Monitoring", "Where to serve /metrics, /livez and /readyz: HOST:PORT or unix:PATH."),
]
LoraModules = Annotated[
    str | None,
    option(
        "General",
        "LoRA adapters to serve beside the model: NAME=PATH, joined by commas, or JSON.",
        callback=check_adapters,
    ),
]


@dataclass(frozen=True)
class CommonOptions:
    revision: Annotated[
        str | None, option("General", "A hub model's branch, tag or commit. Default: main.")
    ] = None
    lora_modules: LoraModules = None
    log_level: Annotated[
        LogLevel, option("Monitoring", "The least severity to log.", case_sensitive=False)
    ] = LogLevel.INFO
    log_format: Annotated[LogFormat, option("Monitoring", "The form of log lines.")] = (
        LogFormat.TEXT
    )
    otlp_endpoint: Annotated[
        str | None,
        option(
            "Monitoring",
            "The URL of an OpenTelemetry collector, to send traces to.",
            envvar="OTEL_EXPORTER_OTLP_ENDPOINT",
        ),
    ] = None
    request_timeout: Annotated[
        float, option("General", "Seconds in which a request must end.", callback=positive)
    ] = 1800.0
    drain_timeout: Annotated[
        float, option("General", "Seconds that running requests get after SIGTERM.", min=0)
    ] = 30.0
    mtls_cert: Annotated[
        str | None, option("Security", "This service's PEM certificate, for TLS between services.")
    ] = None
    mtls_key: Annotated[str | None, option("Security", "That certificate's PEM key.")] = None
    mtls_ca: Annotated[
        str | None, option("Security", "The PEM authority that signs every service's certificate.")
    ] = None

    def adapters(self) -> dict[str, str]:
        """Each LoRA adapter's folder or hub id by its name, in the order given."""
        return read_adapters(self.lora_modules)
