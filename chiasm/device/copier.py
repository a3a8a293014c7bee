"""Copies between the host and a GPU while the GPU computes."""

from collections.abc import Sequence

import torch
from torch import Tensor


class Copier:
    """Has a stream of its own: on the kernels' stream, each would wait for the other.

    On a CPU it copies nothing.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def upload(self, tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        """Kernels launched later wait for the copies. A pinned source must not change till then."""
        if self._stream is None or not tensors:
            return tensors
        kernels = torch.cuda.current_stream(self._device)
        with torch.cuda.stream(self._stream):
            copies = [tensor.to(self._device, non_blocking=True) for tensor in tensors]
        kernels.wait_stream(self._stream)
        for copy in copies:
            copy.record_stream(kernels)
        return copies

    def download(
        self, tensors: Sequence[Tensor]
    ) -> tuple[Sequence[Tensor], torch.cuda.Event | None]:
        """The copies are whole at the event. Kernels launched later must not write the sources."""
        if self._stream is None:
            return tensors, None
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        for tensor in tensors:
            tensor.record_stream(self._stream)
        return copies, self._stream.record_event()
