"""Model families. Each is one module that reads a checkpoint's configs into a `ModelSpec`."""

import dataclasses

from chiasm.core.errors import FatalError
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.config import Config, UnsupportedError
from chiasm.models.families import FAMILIES
from chiasm.models.quantization import UnsupportedQuantizationError, describe_quantization
from chiasm.models.spec import DecoderSpec, ModelSpec
from chiasm.models.tiling import TilePlan, Tiler
from chiasm.models.vision import VisionSpec

__all__ = ["DecoderSpec", "ModelSpec", "TilePlan", "Tiler", "VisionSpec", "describe"]


def describe(checkpoint: Checkpoint) -> ModelSpec:
    """Reads no weights, so that an unsupported model is refused before they are downloaded."""
    try:
        return _describe(checkpoint, checkpoint.json("config.json"))
    except (UnsupportedError, UnsupportedQuantizationError) as error:
        raise FatalError(
            f"{checkpoint.name} uses {error}, which Chiasm does not support. It serves "
            f"{', '.join(FAMILIES)} models, unquantised or in FP8, AWQ or W4A16; see "
            "docs/models.md."
        ) from None
    except KeyError as error:
        raise FatalError(f"The config.json of {checkpoint.name} lacks the key {error}.") from None
    except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise FatalError(f"The config of {checkpoint.name} has a bad value: {error}.") from None


def _describe(checkpoint: Checkpoint, config: Config) -> ModelSpec:
    language = config.get("llm_config") or config.get("text_config") or config
    architecture = (config.get("architectures") or [None])[0]
    if architecture not in FAMILIES:
        raise UnsupportedError(f"the architecture {architecture}")
    spec = FAMILIES[architecture](checkpoint, config)
    if quantization := language.get("quantization_config") or config.get("quantization_config"):
        decoder = dataclasses.replace(
            spec.decoder, quantization=describe_quantization(quantization)
        )
        return dataclasses.replace(spec, decoder=decoder)
    return spec
