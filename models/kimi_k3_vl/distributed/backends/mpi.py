"""One rank in each process of an MPI job, over NCCL on GPUs and over MPI itself otherwise."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from mpi4py import MPI
from torch import Tensor

from kimi_k3_vl.config.options import Options
from kimi_k3_vl.distributed import peer_memory
from kimi_k3_vl.distributed.backends import nccl
from kimi_k3_vl.distributed.backends.mpi_world import Group, World
from kimi_k3_vl.distributed.communicator import Communicator, received_from_group, sum_in_rank_order
from kimi_k3_vl.distributed.context import ParallelContext
from kimi_k3_vl.distributed.ranks import Channel, Links
from kimi_k3_vl.errors import ConfigError

T = TypeVar("T")


class MpiRanks:
    """This process's one rank. Every process constructs it."""

    def __init__(self, world: World, on_gpu: bool, options: Options) -> None:
        self.world, self._nccl = world, False
        self.context = context = ParallelContext(options.mapping, world.rank)
        self.stages: Sequence[int] = [context.stage]
        self._group = world.split(context.stage)
        self._published: deque[list[MPI.Request]] = deque()
        hosts = world.hosts
        neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[world.rank]]
        self.device, self.ranks_per_device = torch.device("cpu"), len(neighbours)
        self.comm: _MpiCommunicator | nccl.NcclCommunicator = _MpiCommunicator(self._group)
        if on_gpu:
            self._take_gpu(neighbours.index(world.rank), options)
        elif options.allreduce_strategy == "mnnvl":
            raise ConfigError(peer_memory.refusal("the ranks are on CPUs"))
        elif "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // len(neighbours)))
        self.links = self.links_to(context.counterpart)
        self.graph_safe, self.peer_memory = self._nccl, self.comm.peer_memory
        self.description = f"{world.size} MPI ranks over {'NCCL' if self._nccl else 'MPI'}"
        if self.peer_memory:
            self.description += " and peer memory"
        world.busy = True
        world.spin_seconds = self._group.spin_seconds = 0.1 if self.ranks_per_device == 1 else 0.0

    def _take_gpu(self, local_rank: int, options: Options) -> None:
        world, count = self.world, torch.cuda.device_count()
        self.device = torch.device("cuda", local_rank % min(count, options.gpus_per_node or count))
        torch.cuda.set_device(self.device)
        gpus = world.allgather(str(torch.cuda.get_device_properties(self.device).uuid))
        self.ranks_per_device = max(map(gpus.count, gpus))
        # NCCL refuses two ranks on one GPU, unless NCCL_HOSTID puts them on different hosts.
        placements = world.allgather((gpus[world.rank], os.environ.get("NCCL_HOSTID")))
        self._nccl = len(set(placements)) == world.size
        if self._nccl:
            nccl.start(world)
            self.comm = nccl.NcclCommunicator(self.context, self._group.allgather)
        # Each stage decides for its own group, so two nodes keep CUDA IPC inside each.
        with world.deadline("the trial stores into the other ranks' memory"):
            self.comm.peer_memory = peer_memory.available(
                self.device, world.rank, self._group.allgather, options.allreduce_strategy
            )

    def links_to(self, rank_of: Callable[[int], int]) -> Links:
        """It is collective. `rank_of` gives the world rank for a source or a target."""
        return nccl.NcclLinks(rank_of) if self._nccl else _MpiLinks(self.world, rank_of)

    @property
    def exchanges(self) -> int:
        return self.comm.reductions

    def run(self, work: Callable[[Communicator], T]) -> list[T]:
        return [work(self.comm)]

    def broadcast(self, x: Tensor) -> None:
        self.comm.broadcast(x)

    def barrier(self) -> None:
        self._group.allgather(None)

    def publish(self, message: Any) -> None:
        self._published.append(self.world.publish(message))

    def deliver(self) -> None:
        for request in self._published.popleft() if self._published else ():
            self.world.wait(request)

    def allgather(self, value: T) -> list[T]:
        return self.world.allgather(value)

    def together(self) -> AbstractContextManager[None]:
        return self.world.together()

    def failure(self) -> str | None:
        return self.world.failure()

    def abort(self) -> None:
        self.world.abort()

    def close(self) -> None:
        if self._nccl:
            nccl.stop()
        self.world.release_sends()
        self._group.free()
        self.world.busy = False


class _MpiCommunicator:
    """Collectives through MPI and host memory, so not for use in a CUDA graph."""

    def __init__(self, group: Group) -> None:
        self._group, self.rank, self.size = group, group.rank, group.size
        self.peer_memory, self.reductions = False, 0

    def broadcast(self, x: Tensor) -> None:
        x.copy_(self._group.allgather_tensor(x)[0])

    def all_reduce(self, x: Tensor) -> Tensor:
        self.reductions += 1
        return sum_in_rank_order(self._group.allgather_tensor(x)).to(x.device)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        return self.all_reduce(x)[self.rank]

    def all_gather(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        everyone = self._group.allgather_tensor(x)
        return everyone.to(x.device) if out is None else out.copy_(everyone)

    def all_to_all(self, x: Tensor) -> Tensor:
        return received_from_group(self._group.allgather_tensor(x), self.rank).to(x.device)

    def connect(self, inbox: Tensor) -> list[Tensor]:
        return peer_memory.connect(inbox, self.rank, self._group.allgather)

    def yield_rank(self) -> None:
        """Each process has its own stream, so a wait does not hold up the others' pushes."""


class _MpiLinks:
    def __init__(self, world: World, rank_of: Callable[[int], int]) -> None:
        self._world, self._rank_of = world, rank_of

    def send(self, x: Tensor, channel: Channel, source: int, target: int) -> None:
        self._world.send_tensor(x, self._rank_of(target), channel)

    def receive(self, out: Tensor, channel: Channel, source: int, target: int) -> None:
        self._world.receive_tensor(out, self._rank_of(source), channel)
