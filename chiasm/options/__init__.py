"""Every command-line option, declared once. A command takes the groups that concern it."""

from chiasm.options.common import CommonOptions, Listen, LogFormat, LogLevel, Model, Monitor
from chiasm.options.compute import ComputeOptions, DType
from chiasm.options.declaring import to_arguments
from chiasm.options.encoder import EncoderOptions, LauncherOptions
from chiasm.options.gateway import GatewayOptions
from chiasm.options.llm import LlmOptions
from chiasm.options.nodes import NodeOptions

__all__ = [
    "CommonOptions",
    "ComputeOptions",
    "DType",
    "EncoderOptions",
    "GatewayOptions",
    "LauncherOptions",
    "Listen",
    "LlmOptions",
    "LogFormat",
    "LogLevel",
    "Model",
    "Monitor",
    "NodeOptions",
    "to_arguments",
]
