"""Dividing a long step's residual updates between the ranks.

An all-reduce is a reduce-scatter and then an all-gather. An update between the two adds no traffic,
and each rank blends and stores only its own rows.
"""

from collections.abc import Callable

from torch import Tensor

from kimi_k3_vl.config.thresholds import MAX_WIDE_TOKENS
from kimi_k3_vl.distributed.communicator import Communicator
from kimi_k3_vl.ops.norm.attn_res import Tap

Update = Callable[[Tensor, Tap | None], Tensor]  # of this rank's rows, with where to tap them


class ReplicatedRows:
    """Every rank updates every row. `x` holds a sublayer's input, and then its partial output."""

    def __init__(self, comm: Communicator, tokens: int, like: Tensor) -> None:
        self._comm, self.x = comm, like.new_empty(tokens, like.shape[1])

    @property
    def own(self) -> Tensor:
        return self.x

    def all_gather(self, own: Tensor) -> None:
        self.x = own

    def reduce(self, update: Update, tap: Tap | None = None) -> None:
        self.all_gather(update(self._comm.all_reduce(self.x), tap))


class ShardedRows(ReplicatedRows):
    def __init__(self, comm: Communicator, tokens: int, like: Tensor) -> None:
        self._comm = comm
        self._shares = like.new_empty(comm.size, -(-tokens // comm.size), like.shape[1])
        self.x, padding = self._shares.flatten(0, 1).tensor_split([tokens])
        padding.zero_()

    @property
    def own(self) -> Tensor:
        return self._shares[self._comm.rank]

    def all_gather(self, own: Tensor) -> None:
        self._comm.all_gather(own, self._shares)

    def reduce(self, update: Update, tap: Tap | None = None) -> None:
        reduced = self._comm.reduce_scatter(self._shares)
        own_tap = tap and Tap(reduced.new_empty(reduced.shape), tap.mixture)
        own = update(reduced, own_tap)
        if tap and own_tap:
            self.all_gather(own_tap.out)
            tap.out.copy_(self.x)
        self.all_gather(own)


def rows_for(comm: Communicator, tokens: int, like: Tensor) -> ReplicatedRows:
    shared = comm.size > 1 and tokens > MAX_WIDE_TOKENS
    return (ShardedRows if shared else ReplicatedRows)(comm, tokens, like)
