"""Every command-line option, declared once. A command takes the groups that concern it."""

import dataclasses
import math
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any

import typer


class LogLevel(StrEnum):
    DEBUG = "debug"
    INFO = "info"
    WARNING = "warning"
    ERROR = "error"


class DType(StrEnum):
    AUTO = "auto"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"


def _option(panel: str, text: str, **settings: Any) -> Any:
    return typer.Option(help=text, rich_help_panel=panel, **settings)


def _positive(value: float) -> float:
    if not 0 < value < math.inf:
        raise typer.BadParameter("must be a finite number above 0")
    return value


def _share(value: float) -> float:
    if not 0 < value < 1:
        raise typer.BadParameter("must lie between 0 and 1; --kv-cache-tokens sets an exact size")
    return value


Model = Annotated[str, typer.Argument(help="A Hugging Face model id, or a checkpoint folder.")]
Listen = Annotated[str, typer.Option(help="Where to serve gRPC: HOST:PORT or unix:PATH.")]


@dataclass(frozen=True)
class CommonOptions:
    log_level: Annotated[
        LogLevel, _option("General", "The least severity to log.", case_sensitive=False)
    ] = LogLevel.INFO
    request_timeout: Annotated[
        float, _option("General", "Seconds in which a request must end.", callback=_positive)
    ] = 1800.0
    drain_timeout: Annotated[
        float, _option("General", "Seconds that running requests get after SIGTERM.", min=0)
    ] = 30.0


@dataclass(frozen=True)
class ComputeOptions:
    device: Annotated[
        str,
        _option("Compute", "auto, cpu, cuda, cuda:N (the first rank's), or one cuda:N per rank."),
    ] = "auto"
    dtype: Annotated[
        DType, _option("Compute", "auto is bfloat16 where the hardware computes in it.")
    ] = DType.AUTO
    eager_mode: Annotated[
        bool, _option("Compute", "Run without CUDA graphs and without overlapping steps.")
    ] = False
    stall_timeout: Annotated[
        float,
        _option("Compute", "Seconds without progress that count as a hang.", callback=_positive),
    ] = 30.0


@dataclass(frozen=True)
class EncoderOptions:
    encoder_device: Annotated[
        str | None,
        _option("Encoder", "cpu, or cuda:N for each. Default: GPUs no rank uses, else rank 0's."),
    ] = None
    encoder_dtype: Annotated[DType | None, _option("Encoder", "Default: as --dtype.")] = None
    feature_cache_mib: Annotated[
        int, _option("Encoder", "Host memory for each encoder's feature cache.", min=0)
    ] = 512


@dataclass(frozen=True)
class LlmOptions:
    tp: Annotated[int, _option("LLM", "Tensor-parallel ranks.", min=1)] = 1
    session_len: Annotated[
        int | None,
        _option("LLM", "The most tokens in a prompt and its answer. Default: the model's.", min=2),
    ] = None
    cache_max_entry_count: Annotated[
        float,
        _option("LLM", "The KV cache's share of the memory that is left.", callback=_share),
    ] = 0.8
    kv_cache_tokens: Annotated[
        int | None,
        _option("LLM", "An exact KV cache size instead, rounded up to 64 tokens.", min=1),
    ] = None
    prefix_caching: Annotated[
        bool, _option("LLM", "Reuse the KV cache of prompts that begin alike.")
    ] = True
    max_batch_size: Annotated[
        int, _option("LLM", "The most requests that run at once.", min=1, max=1024)
    ] = 256
    max_queue_size: Annotated[
        int, _option("LLM", "How many more may wait. Further ones get 429.", min=0)
    ] = 4096
    queue_timeout: Annotated[
        float,
        _option("LLM", "Seconds in which a request must leave the queue.", callback=_positive),
    ] = 600.0
    feature_buffer_mib: Annotated[
        int, _option("LLM", "Host memory for features that await prefill.", min=1)
    ] = 256
    canary_interval: Annotated[
        float,
        _option("LLM", "Seconds between checks that answers have not drifted.", callback=_positive),
    ] = 60.0


@dataclass(frozen=True)
class GatewayOptions:
    host: Annotated[str, _option("Gateway", "The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, _option("Gateway", "The HTTP port.", min=1, max=65535)] = 23333
    model_name: Annotated[
        str | None, _option("Gateway", "The name that clients use. Default: MODEL as typed.")
    ] = None


@dataclass(frozen=True)
class LauncherOptions:
    encoders: Annotated[int, _option("Encoder", "Encoder processes to start.", min=1)] = 1


def to_arguments(*groups: Any) -> list[str]:
    """The command-line arguments that rebuild these groups in another process."""
    arguments = []
    for group in groups:
        for field in dataclasses.fields(group):
            value, flag = getattr(group, field.name), field.name.replace("_", "-")
            if value == field.default:
                continue
            if isinstance(value, bool):
                arguments.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                arguments.append(f"--{flag}={value}")
    return arguments
