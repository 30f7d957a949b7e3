"""The ranks that one process runs, and its ways to the other stages and processes."""

import enum
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from kimi_k3_vl.distributed.communicator import Communicator

T = TypeVar("T")


class Channel(enum.IntEnum):
    """Messages between two stages keep their order on one channel, but not between channels."""

    FORWARD = 1  # The residual stream goes to the next stage.
    FEEDBACK = 2  # The sampled tokens go from the last stage to each of the others.
    IMAGES = 3  # Image embeddings go from the vision tower's rank to the first stage.


class Links(Protocol):
    """Point-to-point transfers between a rank and its counterparts, in the device stream's
    order."""

    def send(self, x: Tensor, channel: Channel, source: int, target: int) -> None:
        """Returns at once. `x` is contiguous, and must not be written to again."""

    def receive(self, out: Tensor, channel: Channel, source: int, target: int) -> None: ...


class Ranks(Protocol):
    """The ranks of this process, and the way to the other processes, if there are any."""

    device: torch.device
    description: str
    ranks_per_device: int
    graph_safe: bool
    peer_memory: bool
    stages: Sequence[int]  # These stages have ranks in this process.
    links: Links

    @property
    def exchanges(self) -> int:
        """A count that keeps growing while an eager step makes progress."""

    def run(self, work: Callable[[Communicator], T]) -> list[T]:
        """Calls `work` as each rank that this process has of one stage."""

    def broadcast(self, x: Tensor) -> None:
        """Overwrites `x` with that of the stage's first process, in the device stream's order."""

    def barrier(self) -> None:
        """Waits for the stage's other processes."""

    def publish(self, message: Any) -> None:
        """On rank 0, starts to send a message to every other process."""

    def deliver(self) -> None:
        """Waits until the oldest published message that was not yet waited for has left."""

    def allgather(self, value: T) -> list[T]:
        """One value from each process of every stage. It is also a barrier."""

    def together(self) -> AbstractContextManager[None]:
        """Surrounds work that other processes wait for, so that a failure does not strand them."""

    def failure(self) -> str | None:
        """What another process has reported, if it failed. May be called during a step."""

    def abort(self) -> None:
        """Ends the job, if other processes would wait for ever in a step that was cut short."""

    def close(self) -> None: ...


class QueueLinks:
    """Stages of one process run in turn, so a message has been sent before it is received."""

    def __init__(self) -> None:
        self._queues: dict[tuple[Channel, int, int], deque[Tensor]] = defaultdict(deque)

    def send(self, x: Tensor, channel: Channel, source: int, target: int) -> None:
        self._queues[channel, source, target].append(x)

    def receive(self, out: Tensor, channel: Channel, source: int, target: int) -> None:
        out.copy_(self._queues[channel, source, target].popleft().view_as(out))


class OneProcess:
    """This process has every stage, so no other needs to be told anything."""

    graph_safe = True

    def __init__(self, device: torch.device, stages: int) -> None:
        self.device, self.exchanges = device, 0
        self.stages: Sequence[int] = range(stages)
        self.links: Links = QueueLinks()

    def broadcast(self, x: Tensor) -> None:
        pass

    def barrier(self) -> None:
        pass

    def publish(self, message: Any) -> None:
        pass

    def deliver(self) -> None:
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
