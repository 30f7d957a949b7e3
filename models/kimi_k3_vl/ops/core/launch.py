"""Launching a kernel on torch's current stream, or noting it down in a dry run."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch

from kimi_k3_vl.config.environment import pdl
from kimi_k3_vl.ops.core.build import Kernel, load

_recordings: list[list[Kernel]] = []


@functools.cache
def arch_of(device: torch.device) -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """A run-time argument only: no build depends on it, so a dry run may answer anything."""
    if device.type == "meta":
        return 1
    return torch.cuda.get_device_properties(device).multi_processor_count


def run(kernel: Kernel, device: torch.device, *arguments: Any) -> None:
    for recording in _recordings:
        recording.append(kernel)
    if device.type == "meta":
        return
    function = load(kernel, arch_of(device))
    try:
        function(*arguments)
    except ValueError as error:
        # The commands take a ValueError for the user's mistake, and print no traceback.
        raise RuntimeError(f"the kernel {kernel.name} refused its arguments: {error}") from error


def run_cuda(name: str, device: torch.device, *arguments: Any) -> None:
    """CUDA C++ kernels take their shapes at run time, and the PDL switch last."""
    run(Kernel(name), device, *arguments, pdl())


@contextlib.contextmanager
def recording() -> Iterator[list[Kernel]]:
    """The kernels launched inside the block, in order. On the meta device none really runs."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()
