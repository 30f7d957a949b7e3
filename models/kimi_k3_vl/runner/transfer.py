"""Copies to and from a GPU that never make the host wait for the step that is running."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def staged(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """On the host, ready for a non-blocking copy. Torch keeps pinned memory until that is done."""
    tensor = torch.as_tensor(values, dtype=dtype)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def upload(values: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    return staged(values, dtype, device).to(device, non_blocking=True)


class Download:
    """Tensors on their way to the host."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._tensors = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._done = None
        if tensors and tensors[0].is_cuda:
            self._done = torch.cuda.current_stream(tensors[0].device).record_event()

    def wait(self) -> list[Tensor]:
        """Does not wait for work that was queued after the copies."""
        if self._done is not None:
            self._done.synchronize()
        return self._tensors
