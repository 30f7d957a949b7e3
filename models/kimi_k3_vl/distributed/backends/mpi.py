"""Ranks as the processes of `mpirun` or `srun`. Importing this module initialises MPI."""

import logging
import os
import pickle
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from mpi4py import MPI
from torch import Tensor

from kimi_k3_vl.config.options import Options
from kimi_k3_vl.distributed import peer_memory
from kimi_k3_vl.distributed.communicator import Communicator, sum_in_rank_order

T = TypeVar("T")
logger = logging.getLogger(__name__)

_FAILURE_TAG = 1
_GRACE_SECONDS = 3  # for rank 0 to tell its clients, before a rank that has failed ends the job


class World:
    """MPI's blocking calls spin, which starves ranks that share cores. These sleep instead."""

    def __init__(self) -> None:
        self._comm = MPI.COMM_WORLD
        self.rank, self.size = self._comm.rank, self._comm.size
        self.spin_seconds = 0.0
        self.busy = False  # whether an engine has the ranks

    def broadcast(self, message: Any = None) -> Any:
        """Rank 0's message."""
        data = bytearray(pickle.dumps(message))
        length = np.array([len(data)])
        self._wait(self._comm.Ibcast(length))
        if self.rank:
            data = bytearray(int(length[0]))
        self._wait(self._comm.Ibcast(data))
        return pickle.loads(data) if self.rank else message

    def allgather(self, value: T) -> list[T]:
        self._wait(self._comm.Ibarrier())
        return self._comm.allgather(value)

    def allgather_tensor(self, x: Tensor) -> Tensor:
        """Sent as bytes, since MPI has no bf16. The result is on the CPU."""
        mine = torch.empty(x.shape, dtype=x.dtype).copy_(x).view(-1).view(torch.uint8)
        everyone = mine.new_empty(self.size * len(mine))
        self._wait(self._comm.Iallgather(mine.numpy(), everyone.numpy()))
        return everyone.view(x.dtype).view(self.size, *x.shape)

    @contextmanager
    def together(self) -> Iterator[None]:
        """A failure ends the job: the others may be inside a collective that cannot be left."""
        try:
            yield
        except BaseException as error:
            expected = isinstance(error, ValueError | OSError | KeyboardInterrupt)
            reason = str(error) or type(error).__name__
            logger.critical("rank %d failed: %s", self.rank, reason, exc_info=not expected)
            if self.rank:
                self._comm.send(f"rank {self.rank}: {reason[:500]}", 0, _FAILURE_TAG)
                time.sleep(_GRACE_SECONDS)
            self.abort()

    def failure(self) -> str | None:
        if MPI.Query_thread() == MPI.THREAD_MULTIPLE and self._comm.iprobe(tag=_FAILURE_TAG):
            return self._comm.recv(tag=_FAILURE_TAG)
        return None

    def abort(self) -> NoReturn:
        time.sleep(0.5)  # the launcher drops output that it has not yet forwarded
        self._comm.Abort(1)
        os._exit(1)  # some libraries return while the launcher ends the job

    def _wait(self, request: MPI.Request) -> None:
        start = time.monotonic()
        while not request.Test():
            if (waited := time.monotonic() - start) >= self.spin_seconds:
                time.sleep(min(waited / 8, 0.005))


class MpiRanks:
    """This process's one rank. Collective: every process constructs it."""

    def __init__(self, world: World, on_gpu: bool, options: Options) -> None:
        self._world, self._nccl = world, False
        hosts = world.allgather(socket.gethostname())
        neighbours = [rank for rank, host in enumerate(hosts) if host == hosts[world.rank]]
        self.device, self.ranks_per_device = torch.device("cpu"), len(neighbours)
        self._comm = _MpiCommunicator(world)
        if on_gpu:
            self._take_gpu(neighbours.index(world.rank), options)
        elif "OMP_NUM_THREADS" not in os.environ:
            torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // len(neighbours)))
        self.graph_safe = self._nccl
        self.description = f"{world.size} MPI ranks over {'NCCL' if self._nccl else 'MPI'}"
        if self._comm.peer_memory:
            self.description += " and peer memory"
        world.busy, world.spin_seconds = True, 0.1 if self._nccl else 0.0

    def _take_gpu(self, local_rank: int, options: Options) -> None:
        world, count = self._world, torch.cuda.device_count()
        self.device = torch.device("cuda", local_rank % min(count, options.gpus_per_node or count))
        torch.cuda.set_device(self.device)
        gpus = world.allgather(str(torch.cuda.get_device_properties(self.device).uuid))
        self.ranks_per_device = max(map(gpus.count, gpus))
        self._nccl = self.ranks_per_device == 1  # NCCL refuses two ranks on one GPU
        if self._nccl:
            self._comm = _NcclCommunicator(world, self.device)
        if options.allreduce_strategy != "nccl":
            self._comm.peer_memory = peer_memory.available(self.device, world.allgather)

    @property
    def exchanges(self) -> int:
        return self._comm.reductions

    def run(self, work: Callable[[Communicator], T]) -> list[T]:
        return [work(self._comm)]

    def publish(self, message: Any) -> None:
        if self._world.rank == 0:
            self._world.broadcast(message)

    def broadcast(self, x: Tensor) -> None:
        self._comm.broadcast(x)

    def allgather(self, value: T) -> list[T]:
        return self._world.allgather(value)

    def together(self) -> AbstractContextManager[None]:
        return self._world.together()

    def failure(self) -> str | None:
        return self._world.failure()

    def abort(self) -> None:
        self._world.abort()

    def close(self) -> None:
        if self._nccl:
            dist.destroy_process_group()
        self._world.busy = False


class _MpiCommunicator:
    """Collectives through MPI and host memory, so not for use in a CUDA graph."""

    def __init__(self, world: World) -> None:
        self._world, self.rank, self.size = world, world.rank, world.size
        self.peer_memory, self.reductions = False, 0

    def broadcast(self, x: Tensor) -> None:
        x.copy_(self._world.allgather_tensor(x)[0])

    def all_reduce(self, x: Tensor) -> Tensor:
        self.reductions += 1
        return sum_in_rank_order(self._world.allgather_tensor(x)).to(x.device)

    def reduce_scatter(self, x: Tensor) -> Tensor:
        return self.all_reduce(x)[self.rank]

    def all_gather(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        everyone = self._world.allgather_tensor(x)
        return everyone.to(x.device) if out is None else out.copy_(everyone)

    def connect(self, inbox: Tensor) -> list[Tensor]:
        return peer_memory.connect(inbox, self.rank, self._world.allgather)

    def yield_rank(self) -> None:
        """Each process has its own stream, so a wait does not hold up the others' pushes."""


class _NcclCommunicator(_MpiCommunicator):
    def __init__(self, world: World, device: torch.device) -> None:
        super().__init__(world)
        hosts = world.allgather(socket.gethostname())
        host = "127.0.0.1" if len(set(hosts)) == 1 else hosts[0]
        if self.rank == 0:
            store = dist.TCPStore(host, 0, self.size, is_master=True, wait_for_workers=False)
            world.broadcast(store.port)
        else:
            store = dist.TCPStore(host, world.broadcast(), self.size)
        dist.init_process_group(
            "nccl", store=store, rank=self.rank, world_size=self.size, device_id=device
        )

    def broadcast(self, x: Tensor) -> None:
        dist.broadcast(x, 0)

    def all_reduce(self, x: Tensor) -> Tensor:
        self.reductions += 1
        x = x.contiguous()
        dist.all_reduce(x)
        return x

    def reduce_scatter(self, x: Tensor) -> Tensor:
        self.reductions += 1
        own = x.new_empty(x.shape[1:])
        dist.reduce_scatter_tensor(own, x.flatten(0, 1))
        return own

    def all_gather(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        everyone = x.new_empty((self.size, *x.shape)) if out is None else out
        dist.all_gather_into_tensor(everyone.view(-1), x.flatten())
        return everyone
