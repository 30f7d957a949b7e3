"""All ranks in this process, taking turns on one device."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor

from kimi_k3_vl.distributed.communicator import Communicator, received_from_group, sum_in_rank_order
from kimi_k3_vl.distributed.ranks import OneProcess

T = TypeVar("T")


class InProcessRanks(OneProcess):
    """Each rank is a greenlet that runs until its next communicator call.

    All use the calling thread, and so its stream and its torch modes, which `work` must not change.
    """

    def __init__(
        self, size: int, device: torch.device, peer_memory: bool = True, stages: int = 1
    ) -> None:
        """`size` is that of one stage's group."""
        super().__init__(device, stages)
        self.peer_memory, self.ranks_per_device = peer_memory, size * stages
        self.description = (
            "1 rank" if size * stages == 1 else f"{size * stages} ranks in one process"
        )
        self._comms = [_TurnTaker(rank, size, peer_memory) for rank in range(size)]

    def run(self, work: Callable[[Communicator], T]) -> list[T]:
        turns = [greenlet(work) for _ in self._comms]
        replies: Sequence[Any] = self._comms
        try:
            while True:
                calls = []
                for rank, (turn, reply) in enumerate(zip(turns, replies, strict=True)):
                    with _naming(rank):
                        calls.append(turn.switch(reply))
                if all(turn.dead for turn in turns):
                    return calls
                _check_agreement(calls)
                replies = calls[0].exchange([call.tensor for call in calls])
                self.exchanges += 1
        finally:
            for turn in filter(None, turns):  # those that are suspended
                turn.throw()


@dataclass(frozen=True)
class _Call:
    exchange: Callable[[list[Any]], Sequence[Any]]  # every rank's tensor to every rank's reply
    tensor: Tensor | None = None

    def __str__(self) -> str:
        name, x = self.exchange.__name__.lstrip("_"), self.tensor
        return name if x is None else f"{name} of {x.dtype} {list(x.shape)}"


@dataclass
class _TurnTaker:
    rank: int
    size: int
    peer_memory: bool

    def all_reduce(self, x: Tensor) -> Tensor:
        return getcurrent().parent.switch(_Call(_all_reduce, x))

    def reduce_scatter(self, x: Tensor) -> Tensor:
        return getcurrent().parent.switch(_Call(_reduce_scatter, x))

    def all_gather(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        stacked = getcurrent().parent.switch(_Call(_all_gather, x))
        return stacked.clone() if out is None else out.copy_(stacked)

    def all_to_all(self, x: Tensor) -> Tensor:
        return getcurrent().parent.switch(_Call(_all_to_all, x))

    def connect(self, inbox: Tensor) -> list[Tensor]:
        return getcurrent().parent.switch(_Call(_connect, inbox))

    def yield_rank(self) -> None:
        getcurrent().parent.switch(_Call(_yield_rank))


def _all_reduce(parts: list[Tensor]) -> list[Tensor]:
    total = sum_in_rank_order(parts)
    return [total.clone() for _ in parts]


def _reduce_scatter(parts: list[Tensor]) -> list[Tensor]:
    return list(sum_in_rank_order(parts))


def _all_gather(parts: list[Tensor]) -> list[Tensor]:
    return [torch.stack(parts)] * len(parts)


def _all_to_all(parts: list[Tensor]) -> list[Tensor]:
    return [received_from_group(parts, rank) for rank in range(len(parts))]


def _connect(inboxes: list[Tensor]) -> list[list[Tensor]]:
    return [[inbox[:, rank] for inbox in inboxes] for rank in range(len(inboxes))]


def _yield_rank(nothing: list[None]) -> list[None]:
    return nothing


def _check_agreement(calls: list[Any]) -> None:
    steps = [str(call) if isinstance(call, _Call) else "the end" for call in calls]
    for rank, step in enumerate(steps):
        if step != steps[0]:
            raise RuntimeError(f"rank 0 has reached {steps[0]}, but rank {rank} {step}")


@contextmanager
def _naming(rank: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"raised on rank {rank}")
        raise
