"""A stage's collectives and the sends between stages, through torch.distributed and NCCL."""

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch.distributed as dist
from torch import Tensor

from kimi_k3_vl.config.environment import positive
from kimi_k3_vl.distributed import peer_memory
from kimi_k3_vl.distributed.context import ParallelContext
from kimi_k3_vl.distributed.ranks import Channel

if TYPE_CHECKING:
    from kimi_k3_vl.distributed.backends.mpi_world import World

# Torch 2.13 renamed these two, and warns about their old names.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def start(world: "World") -> None:
    """No device is bound to the default group, so torch makes each communicator at its first use.
    Each pair of ranks then has one of its own for sends, on a stream of its own."""
    dist.init_process_group("nccl", store=rendezvous(world), rank=world.rank, world_size=world.size)


def rendezvous(world: "World") -> dist.Store:
    """The store through which NCCL's ranks meet. Rank 0 holds it, and tells the others where."""
    host = "127.0.0.1" if len(set(world.hosts)) == 1 else world.hosts[0]
    host = os.environ.get("MASTER_ADDR", "").strip() or host
    advice = "set MASTER_ADDR to an address of rank 0 that every node can reach"
    if world.rank == 0:
        with world.deadline(f"its own address {host}; {advice}"):
            port = positive("MASTER_PORT", 0)
            store = dist.TCPStore(host, port, world.size, is_master=True, wait_for_workers=False)
        world.broadcast((host, store.port))
        return store
    host, port = world.broadcast()
    with world.deadline(f"the rendezvous at {host}:{port}; {advice}"):
        return dist.TCPStore(host, port, world.size)


def stop() -> None:
    dist.destroy_process_group()


class NcclCommunicator:
    """One stage's tensor-parallel group. Every process of every stage constructs it."""

    def __init__(self, context: ParallelContext, allgather: peer_memory.AllGather) -> None:
        mapping, self._allgather = context.mapping, allgather
        groups = [dist.new_group(list(context.group(stage))) for stage in range(mapping.pp_size)]
        self._group, self._first = groups[context.stage], context.group(context.stage).start
        self.rank, self.size = context.tp_rank, mapping.tp_size
        self.peer_memory, self.reductions = False, 0

    def broadcast(self, x: Tensor) -> None:
        dist.broadcast(x, self._first, self._group)

    def all_reduce(self, x: Tensor) -> Tensor:
        self.reductions += 1
        x = x.contiguous()
        dist.all_reduce(x, group=self._group)
        return x

    def reduce_scatter(self, x: Tensor) -> Tensor:
        self.reductions += 1
        own = x.new_empty(x.shape[1:])
        _reduce_scatter(own, x.flatten(0, 1), group=self._group)
        return own

    def all_gather(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        everyone = x.new_empty((self.size, *x.shape)) if out is None else out
        _all_gather(everyone.view(-1), x.flatten(), self._group)
        return everyone

    def all_to_all(self, x: Tensor) -> Tensor:
        counts = [int(peer // len(x) == self.rank // len(x)) for peer in range(self.size)]
        received = x.new_empty(x.shape)
        dist.all_to_all_single(received, x, counts, counts, self._group)
        return received

    def connect(self, inbox: Tensor) -> list[Tensor]:
        return peer_memory.connect(inbox, self.rank, self._allgather)

    def yield_rank(self) -> None:
        """Each process has its own stream, so a wait does not hold up the others' pushes."""


class NcclLinks:
    """A send never holds up the compute stream, and a receive holds up that stream but not the
    host. A link's first use is the exception: it blocks both hosts while they connect."""

    def __init__(self, rank_of: Callable[[int], int]) -> None:
        """It is collective. `rank_of` gives the world rank for a source or a target."""
        self._rank_of = rank_of
        self._groups = {channel: dist.new_group() for channel in Channel}
        self._sending: list[tuple[Any, Tensor]] = []

    def send(self, x: Tensor, channel: Channel, source: int, target: int) -> None:
        self._sending = [(work, x) for work, x in self._sending if not work.is_completed()]
        self._sending.append((dist.isend(x, self._rank_of(target), self._groups[channel]), x))

    def receive(self, out: Tensor, channel: Channel, source: int, target: int) -> None:
        dist.recv(out, self._rank_of(source), self._groups[channel])
