"""Model families. Each is one module that reads a checkpoint's configs into a `ModelSpec`."""

import dataclasses

from chiasm.core.errors import FatalError
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.config import Config, UnsupportedError, require
from chiasm.models.families import FAMILIES
from chiasm.models.shapes import AWQ_GROUP
from chiasm.models.spec import DecoderSpec, ModelSpec
from chiasm.models.tiling import TilePlan, Tiler
from chiasm.models.vision import VisionSpec

__all__ = ["DecoderSpec", "ModelSpec", "TilePlan", "Tiler", "VisionSpec", "describe"]


def describe(checkpoint: Checkpoint) -> ModelSpec:
    """Reads no weights, so that an unsupported model is refused before they are downloaded."""
    try:
        return _describe(checkpoint, checkpoint.json("config.json"))
    except UnsupportedError as error:
        raise FatalError(
            f"{checkpoint.name} uses {error}, which Chiasm does not support. It serves dense "
            f"{', '.join(FAMILIES)} models, unquantised or in 4-bit AWQ; see docs/models.md."
        ) from None
    except KeyError as error:
        raise FatalError(f"The config.json of {checkpoint.name} lacks the key {error}.") from None
    except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise FatalError(f"The config of {checkpoint.name} has a bad value: {error}.") from None


def _describe(checkpoint: Checkpoint, config: Config) -> ModelSpec:
    language = config.get("llm_config") or config.get("text_config") or config
    if any(map(language.get, ("num_experts", "num_local_experts", "n_routed_experts"))):
        raise UnsupportedError(f"a mixture of experts ({language.get('model_type')})")
    architecture = (config.get("architectures") or [None])[0]
    if architecture not in FAMILIES:
        raise UnsupportedError(f"the architecture {architecture}")
    spec = FAMILIES[architecture](checkpoint, config)
    if quantization := language.get("quantization_config") or config.get("quantization_config"):
        return dataclasses.replace(spec, decoder=_quantized(spec.decoder, quantization))
    return spec


def _quantized(decoder: DecoderSpec, settings: Config) -> DecoderSpec:
    if (method := settings.get("quant_method", "bitsandbytes")) != "awq":
        raise UnsupportedError(f"the quantisation {method!r}")
    packing = str(settings.get("version") or settings.get("format") or "gemm").lower()
    try:
        require(settings, bits=4, group_size=AWQ_GROUP, zero_point=True)
        require({"version": packing}, version="gemm")
    except UnsupportedError as error:
        raise UnsupportedError(f"AWQ with {error}") from None
    if any(n % AWQ_GROUP for n in (decoder.hidden, decoder.heads * decoder.head_size, decoder.mlp)):
        raise UnsupportedError(f"AWQ on layers whose width is not a multiple of {AWQ_GROUP}")
    return dataclasses.replace(decoder, awq=True)
