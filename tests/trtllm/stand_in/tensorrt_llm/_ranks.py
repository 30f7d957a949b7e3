"""Collectives. The ranks are greenlets of one process, and each has its own `current`."""

import contextvars

import torch

from ._settings import AllReduceStrategy

current = contextvars.ContextVar("communicator")
_posted = {}


class Logger:
    __slots__ = ("lines",)

    def __init__(self):
        self.lines = []

    def info(self, message):
        self.lines.append(message)

    warning = info


logger = Logger()


def mpi_disabled():
    return False


def mpi_allgather(obj):
    comm = current.get()
    _posted[comm.rank] = obj
    comm.yield_rank()
    everyone = [_posted[rank] for rank in range(comm.size)]
    comm.yield_rank()
    return everyone


def allgather(input, mapping, dim=-1, sizes=None):
    return torch.cat(current.get().all_gather(input).unbind(), dim)


def reducescatter(input, mapping, dim=-1, sizes=None):
    comm = current.get()
    return comm.reduce_scatter(torch.stack(input.chunk(comm.size, dim)))


class AllReduce(torch.nn.Module):
    def __init__(self, mapping, strategy, dtype=None):
        super().__init__()
        self._dtype, self.strategy = dtype, strategy
        self.mnnvl_allreduce = object() if strategy is AllReduceStrategy.MNNVL else None

    def forward(self, input, *, all_reduce_params=None):
        assert input.dtype == self._dtype, "the workspace is sized for one dtype"
        assert self.mnnvl_allreduce or self.strategy is AllReduceStrategy.NCCL, "it would leak"
        return current.get().all_reduce(input)
