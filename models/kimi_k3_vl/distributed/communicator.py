"""How a rank reaches the others. Each host implements this; the model sees nothing else."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor


class Communicator(Protocol):
    """Every rank makes the same calls in the same order. GPU calls must be graph-safe."""

    rank: int
    size: int
    peer_memory: bool  # whether `connect` works; the same on all ranks

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over ranks, with the same bits on each. May overwrite `x`."""

    def reduce_scatter(self, x: Tensor) -> Tensor:
        """The sum over ranks of `x[rank]`. `x` is contiguous, with an entry for each rank."""

    def all_gather(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """Every rank's `x`, stacked on a new first axis. `out` is contiguous."""

    def connect(self, inbox: Tensor) -> list[Tensor]:
        """Expose `inbox`, [rows, size, width], to the other ranks. Called before any capture.

        Entry p of the result is where this rank writes to rank p: `inbox[:, self.rank]` of rank
        p's inbox. On return, every rank's inbox holds what its owner put there before the call.
        """

    def yield_rank(self) -> None:
        """Called between a push and its wait. Ranks that share a stream take turns here."""


class AllToAll(Communicator, Protocol):
    """The embedded host's communicators can also do this, which a sharded MLA cache needs."""

    def all_to_all(self, x: Tensor) -> Tensor:
        """Within each group of `len(x)` consecutive ranks, `x[i]` goes to the group's i-th rank,
        and entry i of the result is what that rank sent here. `x` is contiguous."""


def received_from_group(sent: Sequence[Tensor] | Tensor, rank: int) -> Tensor:
    """The result of `all_to_all` on `rank`, from what every rank sent."""
    size = len(sent[0])
    return torch.stack([x[rank % size] for x in sent[rank - rank % size :][:size]])


def sum_in_rank_order(parts: Sequence[Tensor] | Tensor) -> Tensor:
    """Accumulates in fp32 and rounds once."""
    dtype = parts[0].dtype
    total = parts[0].to(torch.float32 if dtype.is_floating_point else dtype, copy=True)
    for part in parts[1:]:
        total += part
    return total.to(dtype)
