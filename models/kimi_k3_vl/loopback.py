"""One rank alone, which does against its own memory all that it would do with its peers."""

from dataclasses import dataclass

from torch import Tensor


@dataclass
class Loopback:
    """What the rank sends to peer p comes back as if p had sent it. Results are meaningless, but
    the work is a real rank's, without a link's latency."""

    size: int
    peer_memory: bool = True
    rank: int = 0

    def all_reduce(self, x: Tensor) -> Tensor:
        return x.clone()

    def all_gather(self, x: Tensor) -> Tensor:
        return x.expand(self.size, *x.shape).contiguous()

    def connect(self, inbox: Tensor) -> list[Tensor]:
        return list(inbox.unbind(1))

    def hand_over(self) -> None:
        """No other rank needs a turn."""
