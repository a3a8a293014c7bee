"""Chiasm: a server for vision-language models.

Only the names in `__all__` are public. Every submodule but `chiasm.v1` and `chiasm.vl` is internal.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chiasm.lmdeploy_compat import (
        ChatTemplateConfig,
        GenerationConfig,
        Pipeline,
        PytorchEngineConfig,
        Response,
        Session,
        TurbomindEngineConfig,
        VisionConfig,
        pipeline,
    )

__version__ = "0.1.0"

__all__ = [
    "ChatTemplateConfig",
    "GenerationConfig",
    "Pipeline",
    "PytorchEngineConfig",
    "Response",
    "Session",
    "TurbomindEngineConfig",
    "VisionConfig",
    "__version__",
    "pipeline",
]


def __getattr__(name: str) -> object:
    """Imports the pipeline on first use, so that the services start without it."""
    if name in __all__:
        return getattr(importlib.import_module("chiasm.lmdeploy_compat"), name)
    raise AttributeError(f"module 'chiasm' has no attribute {name!r}")
