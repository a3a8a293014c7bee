"""`pipeline()`: a model in a Python program, with LMDeploy's interface."""

from chiasm.lmdeploy_compat.answers import Response
from chiasm.lmdeploy_compat.engine import (
    ChatTemplateConfig,
    PytorchEngineConfig,
    TurbomindEngineConfig,
    VisionConfig,
)
from chiasm.lmdeploy_compat.pipe import Pipeline, Session, pipeline
from chiasm.lmdeploy_compat.prompts import GenerationConfig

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
