"""`pipe.vl_encoder`: an image's feature rows, straight from the encoder."""

import importlib
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

import grpc
import numpy as np

from chiasm.client.pictures import Picture, read_picture
from chiasm.core.errors import ChiasmError
from chiasm.options.client import WAIT_S
from chiasm.transport import codec
from chiasm.v1 import encoder_pb2, encoder_pb2_grpc

if TYPE_CHECKING:
    import torch

_CALLS_PER_ENCODER = 8
_PAUSE_S = 0.5


@dataclass(frozen=True)
class VisionEncoder:
    """A gRPC client of a pipeline's encoders."""

    _addresses: Sequence[str]
    _timeout_s: float
    _check_alive: Callable[[], None]

    def forward(self, images: Sequence[Picture]) -> list["torch.Tensor"]:
        """One [rows, hidden size] tensor on the CPU per image: float16, unless that overflows."""
        if not self._addresses:
            raise ValueError("This model reads text only, and has no vision encoder.")
        with ThreadPoolExecutor(_CALLS_PER_ENCODER * len(self._addresses)) as calls:
            rows = list(calls.map(self._encode, range(len(images)), images))
        # This is the one thing for which a caller's process needs torch.
        return list(map(importlib.import_module("torch").from_numpy, rows))

    def _encode(self, index: int, image: Picture) -> np.ndarray:
        try:
            request = encoder_pb2.EncodeRequest(image=read_picture(image))
        except ChiasmError as error:
            raise ValueError(error.about_image(index).message) from None
        deadline = time.monotonic() + WAIT_S
        while True:
            self._check_alive()
            try:
                return self._call(self._addresses[index % len(self._addresses)], request)
            except grpc.RpcError as error:
                message = f"Image {index + 1}: {error.details()}"
                if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                    raise ValueError(message) from None
                if error.code() != grpc.StatusCode.UNAVAILABLE or time.monotonic() > deadline:
                    raise RuntimeError(message) from None
            time.sleep(_PAUSE_S)  # the encoder is restarting

    def _call(self, address: str, request: encoder_pb2.EncodeRequest) -> np.ndarray:
        with grpc.insecure_channel(address) as channel:
            replies = encoder_pb2_grpc.EncoderServiceStub(channel).Encode(request, self._timeout_s)
            return np.concatenate(
                [
                    np.frombuffer(t.data, codec.FEATURE_TYPES[t.data_type]).reshape(t.rows, -1)
                    for t in (reply.features for reply in replies)
                ]
            )
