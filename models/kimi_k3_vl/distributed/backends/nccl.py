"""A stage's collectives and the sends between stages, through torch.distributed and NCCL."""

import socket
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kimi_k3_vl.distributed import peer_memory
from kimi_k3_vl.distributed.backends.mpi_world import World
from kimi_k3_vl.distributed.context import ParallelContext
from kimi_k3_vl.distributed.ranks import Channel


def start(world: World) -> None:
    """No device is bound to the default group, so torch makes each communicator at its first use.
    Each pair of ranks then has one of its own for sends, on a stream of its own."""
    hosts = world.allgather(socket.gethostname())
    host = "127.0.0.1" if len(set(hosts)) == 1 else hosts[0]
    if world.rank == 0:
        store = dist.TCPStore(host, 0, world.size, is_master=True, wait_for_workers=False)
        world.broadcast(store.port)
    else:
        store = dist.TCPStore(host, world.broadcast(), world.size)
    dist.init_process_group("nccl", store=store, rank=world.rank, world_size=world.size)


def stop() -> None:
    dist.destroy_process_group()


class NcclCommunicator:
    """One stage's tensor-parallel group. Every process of every stage constructs it."""

    def __init__(
        self, context: ParallelContext, device: torch.device, allgather: peer_memory.AllGather
    ) -> None:
        mapping, self._allgather = context.mapping, allgather
        groups = [dist.new_group(list(context.group(stage))) for stage in range(mapping.pp_size)]
        self._group, self._first = groups[context.stage], context.group(context.stage).start
        self.rank, self.size = context.tp_rank, mapping.tp_size
        self.peer_memory, self.reductions = False, 0
        self.broadcast(torch.zeros(1, device=device))  # This makes the communicator now.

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
        dist.reduce_scatter_tensor(own, x.flatten(0, 1), group=self._group)
        return own

    def all_gather(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        everyone = x.new_empty((self.size, *x.shape)) if out is None else out
        dist.all_gather_into_tensor(everyone.view(-1), x.flatten(), self._group)
        return everyone

    def connect(self, inbox: Tensor) -> list[Tensor]:
        return peer_memory.connect(inbox, self.rank, self._allgather)

    def yield_rank(self) -> None:
        """Each process has its own stream, so a wait does not hold up the others' pushes."""


class NcclLinks:
    """A send never holds up the compute stream. A receive holds up that stream, but not the
    host."""

    def __init__(self, context: ParallelContext, device: torch.device) -> None:
        self._context, last = context, context.mapping.pp_size - 1
        self._groups = {channel: dist.new_group() for channel in Channel} if last else {}
        self._sending: list[tuple[Any, Tensor]] = []
        links = [(Channel.FORWARD, stage, stage + 1) for stage in range(last)]
        links += [(Channel.FEEDBACK, last, stage) for stage in range(last)]
        links += [(Channel.IMAGES, last, 0)] if last and context.tp_rank == 0 else []
        # A link's first use blocks both hosts while they connect, so all go through it in one
        # order.
        for channel, source, target in links:
            if context.stage in (source, target):
                use = self.send if context.stage == source else self.receive
                use(torch.zeros(1, device=device), channel, source, target)
                torch.cuda.synchronize(device)

    def send(self, x: Tensor, channel: Channel, source: int, target: int) -> None:
        self._sending = [(work, x) for work, x in self._sending if not work.is_completed()]
        work = dist.isend(x, self._context.counterpart(target), self._groups[channel])
        self._sending.append((work, x))

    def receive(self, out: Tensor, channel: Channel, source: int, target: int) -> None:
        dist.recv(out, self._context.counterpart(source), self._groups[channel])
