"""`pipeline()`: a model in a Python program, with LMDeploy's interface."""

from chiasm.offline.answers import Response
from chiasm.offline.engine import (
    ChatTemplateConfig,
    PytorchEngineConfig,
    TurbomindEngineConfig,
    VisionConfig,
)
from chiasm.offline.pipe import Pipeline, Session, pipeline
from chiasm.offline.prompts import GenerationConfig

__all__ = [
    "ChatTemplateConfig",
    "GenerationConfig",
    "Pipeline",
    "PytorchEngineConfig",
    "Response",
    "Session",
    "TurbomindEngineConfig",
    "VisionConfig",
    "pipeline",
]
