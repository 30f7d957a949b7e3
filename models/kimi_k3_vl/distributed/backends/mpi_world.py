"""MPI's calls between the processes of `mpirun` or `srun`. Importing this initialises MPI."""

import logging
import os
import pickle
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn, TypeVar

import numpy as np
import torch
from mpi4py import MPI
from torch import Tensor

from kimi_k3_vl.config.environment import link_timeout_ms

T = TypeVar("T")
logger = logging.getLogger(__name__)

# The tags below these belong to the channels between stages.
_STEP_TAG, _FAILURE_TAG = 10, 11
_GRACE_SECONDS = 3  # Rank 0 has this long to tell its clients before a failed rank ends the job.


class Group:
    """MPI's blocking calls spin, which starves ranks that share cores. These sleep instead."""

    def __init__(self, comm: MPI.Intracomm) -> None:
        self._comm, self.rank, self.size = comm, comm.rank, comm.size
        self.spin_seconds = 0.0
        self._sending: list[MPI.Request] = []  # A request keeps its buffer alive.

    def broadcast(self, message: Any = None) -> Any:
        """The message of the group's first rank."""
        data = bytearray(pickle.dumps(message))
        length = np.array([len(data)])
        self.wait(self._comm.Ibcast(length))
        if self.rank:
            data = bytearray(int(length[0]))
        self.wait(self._comm.Ibcast(data))
        return pickle.loads(data) if self.rank else message

    def allgather(self, value: T) -> list[T]:
        self.wait(self._comm.Ibarrier())
        return self._comm.allgather(value)

    def allgather_tensor(self, x: Tensor) -> Tensor:
        """The result is on the CPU."""
        mine = _as_bytes(x)
        everyone = mine.new_empty(self.size * len(mine))
        self.wait(self._comm.Iallgather(mine.numpy(), everyone.numpy()))
        return everyone.view(x.dtype).view(self.size, *x.shape)

    def send_tensor(self, x: Tensor, rank: int, tag: int) -> None:
        self._sending.append(self._comm.Isend(_as_bytes(x).numpy(), rank, tag))
        self.release_sends()

    def release_sends(self) -> None:
        """Frees the requests of the sends that have left, which MPI wants before it ends."""
        self._sending = [request for request in self._sending if not request.Test()]

    def receive_tensor(self, out: Tensor, rank: int, tag: int) -> None:
        data = torch.empty(out.nbytes, dtype=torch.uint8)
        self.wait(self._comm.Irecv(data.numpy(), rank, tag))
        out.copy_(data.view(out.dtype).view_as(out))

    def wait(self, request: MPI.Request) -> None:
        self._poll(request.Test)

    def free(self) -> None:
        self._comm.Free()

    def _poll(self, done: Callable[[], object]) -> None:
        start = time.monotonic()
        while not done():
            if (waited := time.monotonic() - start) >= self.spin_seconds:
                time.sleep(min(waited / 8, 0.005))


class World(Group):
    """Every process of the job."""

    def __init__(self) -> None:
        super().__init__(MPI.COMM_WORLD)
        self.hosts = self.allgather(socket.gethostname())
        self.busy = False  # An engine has the ranks.

    def name_of(self, rank: int) -> str:
        return f"rank {rank} ({self.hosts[rank]})"

    @contextmanager
    def deadline(self, awaited: str, patience: int = 1) -> Iterator[None]:
        """Ends the job if the block takes too long, as a call into NCCL cannot be interrupted."""
        seconds = patience * link_timeout_ms() / 1000

        def expire() -> None:
            logger.critical(
                "%s gave up after %g s (KIMI_K3_LINK_TIMEOUT_MS) on %s",
                self.name_of(self.rank), seconds, awaited,
            )  # fmt: skip
            self.abort()

        timer = threading.Timer(seconds, expire)
        timer.start()
        try:
            yield
        finally:
            timer.cancel()

    def split(self, color: int) -> Group:
        """The processes that give the same `color`, in their order. It is collective."""
        self.allgather(None)
        return Group(MPI.Intracomm(self._comm.Split(color, self.rank)))

    def publish(self, message: Any) -> list[MPI.Request]:
        """Starts a send from rank 0 to each process. A broadcast's tree would let a process that
        is busy with an earlier step hold the message back from the stages before it."""
        data = pickle.dumps(message)
        return [self._comm.Isend(data, rank, _STEP_TAG) for rank in range(1, self.size)]

    def next_message(self) -> Any:
        """The next that rank 0 has published."""
        status = MPI.Status()
        self._poll(lambda: self._comm.Iprobe(0, _STEP_TAG, status))
        data = bytearray(status.Get_count())
        self.wait(self._comm.Irecv(data, 0, _STEP_TAG))
        return pickle.loads(data)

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
        time.sleep(0.5)  # The launcher drops output that it has not yet forwarded.
        self._comm.Abort(1)
        os._exit(1)  # Some libraries return while the launcher ends the job.


def _as_bytes(x: Tensor) -> Tensor:
    """A copy on the CPU, as bytes, since MPI has no bf16."""
    return torch.empty(x.shape, dtype=x.dtype).copy_(x).view(-1).view(torch.uint8)
