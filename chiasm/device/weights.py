"""Checks a checkpoint's tensors against its description, and reads them or slices of them."""

import logging
import time
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from chiasm.core.errors import FatalError
from chiasm.device.quantized import FLOATS, Matrix, Part, QuantizedFormat, find_format
from chiasm.device.tensor_files import TensorFiles
from chiasm.models import ModelSpec
from chiasm.models.checkpoint import Checkpoint
from chiasm.models.shapes import stored_shapes
from chiasm.models.vision import vision_shapes

log = logging.getLogger(__name__)

_LORA_MARKS = (".lora_A.", ".lora_B.", ".lora_embedding_", ".base_layer.")


class Weights:
    """A checkpoint's tensors. A missing, unexpected or misshapen one is refused at once."""

    def __init__(
        self, checkpoint: Checkpoint, spec: ModelSpec, device: torch.device, dtype: torch.dtype
    ) -> None:
        self.device = device
        self.dtype = dtype
        self._model = checkpoint.name
        self._shapes = stored_shapes(spec)
        if checkpoint.subset and spec.vision:  # the LLM service checks the other tensors
            self._shapes = vision_shapes(spec.vision, spec.decoder.hidden)
        self._files = TensorFiles(checkpoint, spec)
        self._formats: dict[str, QuantizedFormat] = {}
        stored = self._files.tensors
        if adapted := [name for name in stored if any(mark in name for mark in _LORA_MARKS)]:
            raise FatalError(
                f"{self._model} has LoRA tensors that are not merged into its weights, such as "
                f"{min(adapted)}. Merge them with PEFT's merge_and_unload(), and save it again."
            )
        if spec.decoder.quantization:
            formats = {
                name: find_format(name, shape, stored) for name, shape in self._shapes.items()
            }
            self._formats = {name: found for name, found in formats.items() if found}
        optional = {spec.decoder.tensors["head"]} if spec.decoder.may_tie_head else set()
        plain = self._shapes.keys() - self._formats.keys()
        self._refuse("lacks", plain - optional - stored.keys())
        expected = {self._check(Part(n, [self._shapes[n]], FLOATS)) for n in plain & stored.keys()}
        expected |= {
            self._check(part) for found in self._formats.values() for part in found.parts()
        }
        self._refuse("has unexpected", [] if checkpoint.subset else stored.keys() - expected)

    def __contains__(self, name: str) -> bool:
        return name in self._files.tensors or name in self._formats

    def is_quantized(self, name: str) -> bool:
        return name in self._formats

    def read(self, name: str, *part: range, dtype: torch.dtype | None = None) -> Tensor:
        """The tensor on the device, cut to a range of each leading axis, and dequantised."""
        if name not in self._formats:
            return self.read_as_stored(name, *part).to(dtype or self.dtype)
        matrix = self._formats[name].read(self.read_as_stored, *map(range, self._shapes[name]))
        return matrix.dequantize()[_slices(part)].to(dtype or self.dtype, copy=True)

    def read_matrix(self, name: str, outputs: range, inputs: range) -> Matrix:
        """Leaves a quantised matrix so. Its `inputs` begin on a multiple of INPUT_ALIGNMENT."""
        if name in self._formats:
            return self._formats[name].read(self.read_as_stored, outputs, inputs)
        return self.read(name, outputs, inputs)

    def read_as_stored(self, name: str, *part: range) -> Tensor:
        tensor = self._files.view(name)
        tensor = tensor.reshape(self._shapes.get(name, tensor.shape))[_slices(part)]
        if tensor.ndim == 2 and tensor.stride(0) < tensor.stride(1):
            return tensor.T.to(self.device, copy=True).T.contiguous()  # a GPU transposes far faster
        # The copy lets go of the file's mapping.
        return tensor.to(self.device, copy=True, memory_format=torch.contiguous_format)

    def _check(self, part: Part) -> str:
        """Returns the name."""
        self._refuse("lacks", [] if part.name in self._files.tensors else [part.name])
        stored = self._files.tensors[part.name]
        # Layouts differ in the axes of length one that they put in front.
        if not any(stored.shape == (1,) * (len(stored.shape) - len(s)) + s for s in part.shapes):
            implied = " or ".join(str(list(shape)) for shape in part.shapes)
            raise FatalError(
                f"In {self._model}, tensor {stored.name} has shape {list(stored.shape)}, but "
                f"config.json implies {implied}."
            )
        if stored.dtype not in part.dtypes:
            raise FatalError(f"In {self._model}, tensor {stored.name} is {stored.dtype}.")
        return part.name

    def _refuse(self, verb: str, names: Iterable[str]) -> None:
        if listed := sorted(names):
            more = f" and {len(listed) - 3} more" if len(listed) > 3 else ""
            raise FatalError(
                f"{self._model} {verb} tensors: {', '.join(listed[:3])}{more}. Its weights do not "
                "match its config.json."
            )


def _slices(part: tuple[range, ...]) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop) for axis in part)


def with_progress(layers: int, what: str) -> Iterator[int]:
    """Counts through the layers, and logs how far it is every few seconds."""
    logged = time.monotonic()
    for layer in range(layers):
        if time.monotonic() - logged > 3:
            logged = time.monotonic()
            log.info("loading the %s: layer %d of %d", what, layer + 1, layers)
        yield layer
