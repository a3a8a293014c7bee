"""Helpers for reading transformers' config files into a description."""

from typing import Any

from chiasm.models.checkpoint import Checkpoint
from chiasm.models.vision import Activation, Filter

Config = dict[str, Any]

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}
_FILTERS: dict[int, Filter] = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # Pillow's numbers


class UnsupportedError(Exception):
    """Names the feature of a checkpoint that Chiasm cannot serve."""


def require(config: Config, **expected: object) -> None:
    """Refuses a setting that the model code would otherwise ignore. An absent one is fine."""
    for key, value in expected.items():
        if config.get(key) not in (None, value):
            raise UnsupportedError(f"{key} = {config[key]!r}")


def activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {name!r}")
    return _ACTIVATIONS[name]


def resize_filter(number: int) -> Filter:
    if number not in _FILTERS:
        raise UnsupportedError(f"resample = {number!r}")
    return _FILTERS[number]


def side(size: int | list[int] | dict[str, int]) -> int:
    """The side of a square, however it is written."""
    values = size.values() if isinstance(size, dict) else size if isinstance(size, list) else [size]
    sides = {value for value in values if value is not None}
    if len(sides) != 1:
        raise UnsupportedError(f"the size {size}, which is not square")
    return sides.pop()


def image_processor(checkpoint: Checkpoint) -> Config:
    """transformers 5 nests these settings; earlier versions wrote a file of their own."""
    nested: Config | None = checkpoint.json("processor_config.json").get("image_processor")
    config = nested or checkpoint.json("preprocessor_config.json")
    require(config, do_resize=True, do_rescale=True, do_normalize=True)
    return config


def video_processor(checkpoint: Checkpoint) -> Config:
    """As in transformers, a checkpoint without video settings has those for pictures."""
    nested: Config | None = checkpoint.json("processor_config.json").get("video_processor")
    own = nested or checkpoint.json("video_preprocessor_config.json")
    return own or checkpoint.json("preprocessor_config.json")
