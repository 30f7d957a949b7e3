"""Column slices of stored matrices, for which no rank reads what another has read.

A file holds a matrix row by row, and a rank's columns of one row are far less than a disk page. A
rank that read its own slice would therefore read the whole matrix. Instead, each reads a share of
the rows, and the group all-gathers them.
"""

import math
from collections.abc import Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_k3_vl.weights.checkpoint import Shape, WeightSource, axes_of

_GATHERED_BYTES = 1 << 28  # This bounds the scratch memory of one all-gather.


class Group(Protocol):
    """The part of a communicator that loading needs."""

    rank: int
    size: int

    def all_gather(self, x: Tensor) -> Tensor: ...


def read_columns(
    source: WeightSource, comm: Group, names: Sequence[str], shape: Shape,
    device: torch.device, stored: torch.dtype, columns: slice, groups: int = 1,
) -> Tensor:  # fmt: skip
    """These `columns` of each named matrix, on a new first axis.

    It is collective. All ranks give equally many names, and rank r the same ones as r % `groups`.
    """
    readers, index = comm.size // groups, (slice(None), columns)
    # Synthetic weights list no names. They read no disk, so each rank makes its own slice.
    if readers == 1 or not source.names():
        return source.read_stack(names, shape, device, stored, index)
    height, place = math.ceil(shape[0] / readers), comm.rank // groups
    rows = slice(place * height, (place + 1) * height)
    out = torch.empty(len(names), *map(len, axes_of(shape, index)), dtype=stored, device=device)
    at_once = max(1, _GATHERED_BYTES // (comm.size * height * shape[1] * stored.itemsize))
    for first in range(0, len(names), at_once):
        own = source.read_stack(names[first : first + at_once], shape, device, stored, (rows,))
        own = F.pad(own, (0, 0, 0, height - own.shape[1]))
        parts = comm.all_gather(own)[comm.rank % groups :: groups, :, :, columns].clone()
        out[first : first + at_once] = parts.transpose(0, 1).flatten(1, 2)[:, : shape[0]]
    return out
