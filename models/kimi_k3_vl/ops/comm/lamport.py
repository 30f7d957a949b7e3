"""The two ends of an exchange between ranks. `csrc/include/lamport.cuh` has the protocol."""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_k3_vl.config.environment import peer_timeout_ms

# The word 0x80000000 is the least int32, a float32 -0.0, or the bfloat16 pair (0.0, -0.0).
SENTINEL = -(2**31)


def share_of(width: int, ranks: int) -> int:
    """Each rank's part of `width` when it is split evenly and padded to 16-byte vectors."""
    return -(-width // (8 * ranks)) * 8


def fill_sentinel(buffer: Tensor) -> Tensor:
    buffer.view(torch.int32).fill_(SENTINEL)
    return buffer


def without_sentinel(x: Tensor) -> Tensor:
    words = x.contiguous().view(torch.int32)
    return words.masked_fill(words == SENTINEL, 0).view(x.dtype)


@dataclass(frozen=True)
class Inbox:
    """What the ranks sent, for one consumer to read once."""

    parts: Tensor  # [tokens, ranks, width], with any strides but the last
    polled: bool = False  # peers write it, so the consumer waits for each word and empties it

    @classmethod
    def of(cls, x: Tensor) -> "Inbox":
        return cls(x[:, None])

    @property
    def device(self) -> torch.device:
        return self.parts.device

    @property
    def timeout_ms(self) -> int:
        """How long a kernel waits for a peer before it fails; 0 if it does not poll."""
        return peer_timeout_ms() if self.polled else 0

    def take(self) -> Tensor:
        if not self.polled:
            return self.parts
        if self.parts.numel() and self.parts.view(torch.int32).min() == SENTINEL:
            raise RuntimeError("an exchange was read before every rank had written to it")
        parts = self.parts.clone()
        fill_sentinel(self.parts)
        return parts

    def take_sum(self) -> Tensor:
        """[tokens, width]: summed in fp32 in rank order, and rounded once."""
        first, *others = self.take().float().unbind(1)
        return sum(others, first).to(self.parts.dtype)


@dataclass(frozen=True)
class Outbox:
    """Where a producer's rows go: all of each row to every peer, or one share to each."""

    rows: list[Tensor]  # for each peer, [max tokens, width]; all with one row stride
    offsets: Tensor  # int64 [peers]: bytes from rows[0] to each entry of rows
    scatter: bool = False
    polled: bool = False

    @classmethod
    def to_peers(cls, rows: list[Tensor], scatter: bool = False) -> "Outbox":
        offsets = [row.data_ptr() - rows[0].data_ptr() for row in rows]
        return cls(rows, torch.tensor(offsets, device=rows[0].device), scatter, polled=True)

    @classmethod
    def to(cls, out: Tensor) -> "Outbox":
        return cls([out], _no_offset(out.device))

    @property
    def width(self) -> int:
        return self.rows[0].shape[1]

    def put(self, x: Tensor) -> None:
        peers, tokens = len(self.rows), len(x)
        if self.scatter:
            x = F.pad(x, (0, peers * self.width - x.shape[1]))
        if self.polled:
            x = without_sentinel(x)
        parts = x.split(self.width, 1) if self.scatter else [x] * peers
        for rows, part in zip(self.rows, parts, strict=True):
            rows[:tokens] = part


@functools.cache
def _no_offset(device: torch.device) -> Tensor:
    return torch.zeros(1, dtype=torch.int64, device=device)


def example_inbox(parts: Tensor, polled: bool = True) -> Inbox:
    return Inbox(without_sentinel(parts) if polled else parts, polled)


def example_outbox(like: Tensor, peers: int, width: int, scatter: bool = False) -> Outbox:
    """Room for one token more than `like` has, which must stay empty."""
    inbox = fill_sentinel(like.new_empty(len(like) + 1, peers, width))
    return Outbox.to_peers(list(inbox.unbind(1)), scatter)
