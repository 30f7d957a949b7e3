"""The decode path's exchanges: pushes into peer memory, or general collectives where there is none.

A producer writes to `outbox`. The consumer then reads the `Inbox` that it asks for, so both forms
share their fused kernels. Each object has one buffer and no counter. That is safe as long as
another exchange lies between any two uses of one: see `csrc/include/lamport.cuh`.
"""

import torch

from kimi_k3_vl.config.thresholds import MAX_WIDE_TOKENS, one_shot_rows
from kimi_k3_vl.distributed.communicator import Communicator
from kimi_k3_vl.ops.comm.lamport import Inbox, Outbox, fill_sentinel, share_of
from kimi_k3_vl.ops.comm.push import push


class OneShot:
    """Every rank sends its whole rows to every rank."""

    def __init__(
        self, comm: Communicator, rows: int, width: int, dtype: torch.dtype, device: torch.device,
        scatter: bool = False,
    ) -> None:  # fmt: skip
        self._comm = comm
        if comm.peer_memory:
            self._buffer = fill_sentinel(
                torch.empty(rows, comm.size, width, dtype=dtype, device=device)
            )
            self.outbox = Outbox.to_peers(comm.connect(self._buffer), scatter)
        else:
            self._buffer = torch.empty(rows, width, dtype=dtype, device=device)
            self.outbox = Outbox.to(self._buffer)

    def to_sum(self, tokens: int) -> Inbox:
        """Parts that add up to the sum over ranks."""
        if self._comm.peer_memory:
            return self.gathered(tokens)
        return Inbox.of(self._comm.all_reduce(self._buffer[:tokens]))

    def gathered(self, tokens: int) -> Inbox:
        """One part from each rank."""
        if self._comm.peer_memory:
            self._comm.yield_rank()
            return Inbox(self._buffer[:tokens], polled=True)
        return Inbox(self._comm.all_gather(self._buffer[:tokens]).transpose(0, 1))


class TwoShot:
    """A reduce-scatter and an all-gather over peer memory. A rank sends twice its rows, where
    `OneShot` sends them once for each rank."""

    def __init__(
        self, comm: Communicator, rows: int, width: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        share, self._width = share_of(width, comm.size), width
        self._scatter = OneShot(comm, rows, share, dtype, device, scatter=True)
        self._gather = OneShot(comm, rows, share, dtype, device)
        self.outbox = self._scatter.outbox

    def to_sum(self, tokens: int) -> Inbox:
        push(self._scatter.gathered(tokens), self._gather.outbox)
        shares = self._gather.gathered(tokens).parts
        return Inbox(shares.flatten(1)[:, None, : self._width], polled=True)


def all_reduces(
    comm: Communicator, width: int, dtype: torch.dtype, device: torch.device
) -> dict[int, OneShot | TwoShot]:
    """The exchange that sums rows of this width, for each token count of the decode path."""
    most = one_shot_rows(width * dtype.itemsize, comm.size) if comm.peer_memory else MAX_WIDE_TOKENS
    exchanges: dict[int, OneShot | TwoShot] = {}
    exchanges |= dict.fromkeys(range(1, most + 1), OneShot(comm, most, width, dtype, device))
    if larger := range(most + 1, MAX_WIDE_TOKENS + 1):
        exchanges |= dict.fromkeys(larger, TwoShot(comm, MAX_WIDE_TOKENS, width, dtype, device))
    return exchanges
