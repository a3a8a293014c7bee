"""Model families. Each is one module that reads a checkpoint's configs into a `ModelSpec`."""

from collections.abc import Callable

from chiasm.checkpoint import Checkpoint
from chiasm.errors import FatalError
from chiasm.models import idefics3, internvl
from chiasm.models.config import Config, UnsupportedError, require
from chiasm.models.spec import DecoderSpec, ModelSpec, VisionSpec
from chiasm.models.tiling import TilePlan, Tiler

__all__ = ["DecoderSpec", "ModelSpec", "TilePlan", "Tiler", "VisionSpec", "describe"]

_FAMILIES: dict[str, Callable[[Checkpoint, Config], ModelSpec]] = {
    "Idefics3ForConditionalGeneration": idefics3.describe,
    "InternVLForConditionalGeneration": internvl.describe,
}


def describe(checkpoint: Checkpoint) -> ModelSpec:
    """Reads no weights, so that an unsupported model is refused before they are downloaded."""
    config = checkpoint.json("config.json")
    try:
        architecture = (config.get("architectures") or [None])[0]
        if architecture not in _FAMILIES:
            raise UnsupportedError(f"the architecture {architecture}")
        require(config, quantization_config=None)
        return _FAMILIES[architecture](checkpoint, config)
    except UnsupportedError as error:
        raise FatalError(
            f"{checkpoint.name} uses {error}, which Chiasm does not support. It serves "
            f"{', '.join(_FAMILIES)}; see docs/models.md."
        ) from None
    except KeyError as error:
        raise FatalError(f"The config.json of {checkpoint.name} lacks the key {error}.") from None
    except (AttributeError, TypeError, ValueError, ZeroDivisionError) as error:
        raise FatalError(f"The config of {checkpoint.name} has a bad value: {error}.") from None
