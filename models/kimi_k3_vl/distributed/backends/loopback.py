"""One rank alone, which does against its own memory all that it would do with its peers."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from kimi_k3_vl.distributed.communicator import Communicator
from kimi_k3_vl.distributed.ranks import OneProcess, T
from kimi_k3_vl.ops.comm.echo import echo
from kimi_k3_vl.ops.comm.lamport import Inbox, Outbox
from kimi_k3_vl.ops.comm.push import push


@dataclass
class Loopback:
    """What the rank sends to peer p comes back as if p had sent it. Results are meaningless, but
    the work is a real rank's, without a link's latency."""

    size: int
    peer_memory: bool = True
    rank: int = 0

    def all_reduce(self, x: Tensor) -> Tensor:
        return x.clone()

    def reduce_scatter(self, x: Tensor) -> Tensor:
        own = x.new_empty(x.shape[1:])
        push(Inbox(x.transpose(0, 1)), Outbox.to(own))
        return own

    def all_gather(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if out is None:
            return torch.stack([x] * self.size)
        echo(x, out)
        return out

    def all_to_all(self, x: Tensor) -> Tensor:
        return x.clone()

    def connect(self, inbox: Tensor) -> list[Tensor]:
        return list(inbox.unbind(1))

    def yield_rank(self) -> None:
        """No other rank needs a turn."""


class LoopbackRank(OneProcess, Loopback):
    """The first rank of each stage alone, which is its own communicator."""

    def __init__(
        self, size: int, device: torch.device, peer_memory: bool = True, stages: int = 1
    ) -> None:
        OneProcess.__init__(self, device, stages)
        Loopback.__init__(self, size, peer_memory)
        self.ranks_per_device = stages
        self.description = f"{stages} of {size * stages} ranks in loopback (replies mean nothing)"

    def run(self, work: Callable[[Communicator], T]) -> list[T]:
        return [work(self)]

    def all_reduce(self, x: Tensor) -> Tensor:
        self.exchanges += 1
        return super().all_reduce(x)
