"""The ranks that one process runs, and its control channel to the other processes."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from kimi_k3_vl.distributed.communicator import Communicator

T = TypeVar("T")


class Ranks(Protocol):
    """The ranks of this process, and the way to the other processes, if there are any."""

    device: torch.device
    description: str
    ranks_per_device: int
    graph_safe: bool

    @property
    def exchanges(self) -> int:
        """A count that keeps growing while an eager step makes progress."""

    def run(self, work: Callable[[Communicator], T]) -> list[T]:
        """Calls `work` as each rank of this process."""

    def publish(self, message: Any) -> None:
        """On the first process, sends a message to the others. Does nothing elsewhere."""

    def broadcast(self, x: Tensor) -> None:
        """Overwrites `x` with the first process's, in the order of the device's stream."""

    def allgather(self, value: T) -> list[T]:
        """One value from each process. Also a barrier."""

    def together(self) -> AbstractContextManager[None]:
        """Surrounds work that other processes wait for, so that a failure does not strand them."""

    def failure(self) -> str | None:
        """What another process has reported, if it failed. May be called during a step."""

    def abort(self) -> None:
        """Ends the job, if other processes would wait for ever in a step that was cut short."""

    def close(self) -> None: ...


class OneProcess:
    """No other process needs to be told anything."""

    graph_safe = True

    def publish(self, message: Any) -> None:
        pass

    def broadcast(self, x: Tensor) -> None:
        pass

    def allgather(self, value: T) -> list[T]:
        return [value]

    def together(self) -> AbstractContextManager[None]:
        return nullcontext()

    def failure(self) -> str | None:
        return None

    def abort(self) -> None:
        pass

    def close(self) -> None:
        pass
