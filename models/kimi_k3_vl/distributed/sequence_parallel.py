"""Sequence parallelism: dividing a long step's residual updates between the ranks.

An all-reduce is a reduce-scatter and then an all-gather. An update between the two adds no traffic,
and each rank blends and stores only its own rows.
"""

from torch import Tensor

from kimi_k3_vl.config.thresholds import MAX_WIDE_TOKENS
from kimi_k3_vl.distributed.communicator import Communicator


class ReplicatedRows:
    """Every rank updates every row. `x` holds a sublayer's input, and then its partial output."""

    def __init__(self, comm: Communicator, tokens: int, like: Tensor) -> None:
        self._comm, self.x = comm, like.new_empty(tokens, like.shape[1])

    @property
    def own(self) -> Tensor:
        """The rows of `x` that this rank updates."""
        return self.x

    def reduce(self) -> Tensor:
        """The sum over ranks of this rank's rows of `x`."""
        return self._comm.all_reduce(self.x)

    def all_gather(self, own: Tensor) -> None:
        """Makes `x` of every rank's own rows."""
        self.x = own

    def gathered(self, own: Tensor) -> Tensor:
        """Every rank's own rows of another tensor."""
        return own


class ShardedRows(ReplicatedRows):
    def __init__(self, comm: Communicator, tokens: int, like: Tensor) -> None:
        self._comm = comm
        self._shares = like.new_empty(comm.size, own_rows(tokens, comm.size), like.shape[1])
        self.x, padding = self._shares.flatten(0, 1).tensor_split([tokens])
        padding.zero_()

    @property
    def own(self) -> Tensor:
        return self._shares[self._comm.rank]

    def reduce(self) -> Tensor:
        return self._comm.reduce_scatter(self._shares)

    def all_gather(self, own: Tensor) -> None:
        self._comm.all_gather(own, self._shares)

    def gathered(self, own: Tensor) -> Tensor:
        return self._comm.all_gather(own).flatten(0, 1)[: len(self.x)] if own.numel() else own


def own_rows(tokens: int, ranks: int) -> int:
    """How many of a step's rows a rank updates, and so sends to the next stage."""
    return -(-tokens // ranks) if tokens > MAX_WIDE_TOKENS else tokens


def rows_for(comm: Communicator, tokens: int, like: Tensor) -> ReplicatedRows:
    sharded = own_rows(tokens, comm.size) < tokens
    return (ShardedRows if sharded else ReplicatedRows)(comm, tokens, like)
