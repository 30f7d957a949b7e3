"""Running ops against their references."""

import dataclasses
import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.ops.comm.lamport import Inbox
from kimi_k3_vl.ops.core.build import Kernel
from kimi_k3_vl.ops.core.launch import recording
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, all_ops


def checked_call(op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Run `op`, and hold its result and all that it wrote to the reference's on the same inputs."""
    given = inspect.signature(op.reference).bind(*args, **kwargs).arguments
    op.is_valid(**given)
    copies = {
        name: _copy(value) if name in op.MUTATES or isinstance(value, Inbox) else value
        for name, value in given.items()
    }
    want = op.reference(**copies)
    got = op.run(**given)
    if want is not None:
        op.compare(got, want)
    for name in op.MUTATES:
        for pair in zip(tensors_in(given.get(name)), tensors_in(copies.get(name)), strict=True):
            Op.compare(op, *pair)
    return got


def cell_arguments(op: Op, cell: Cell, device: torch.device, seed: int = 0) -> dict[str, Any]:
    generator = None if device.type == "meta" else torch.Generator(device).manual_seed(seed)
    return op.example(RandomInputs(device, generator), **cell.spec)


def cell_kernels(ops: Iterable[Op] | None = None) -> set[Kernel]:
    """What the cells of these ops, or of all, launch."""
    with recording() as launched:
        for op in all_ops() if ops is None else ops:
            for cell in op.CELLS:
                op(**cell_arguments(op, cell, torch.device("meta")))
    return set(launched)


def _copy(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.clone()
    if isinstance(value, list):
        return [_copy(item) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return type(value)(**{name: _copy(item) for name, item in vars(value).items()})
    return value


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list) and isinstance(value[0], Tensor):
        yield torch.stack(value)
    elif isinstance(value, list):
        for item in value:
            yield from tensors_in(item)
    elif dataclasses.is_dataclass(value):
        for item in vars(value).values():
            yield from tensors_in(item)
