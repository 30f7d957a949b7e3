"""Sends known data through each collective, exchange and link of an MPI job, with a deadline.

Start-up runs the smallest size. `kimi-k3 check --cluster` runs every size, and times them.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from kimi_k3_vl.distributed.backends.mpi import MpiRanks
from kimi_k3_vl.distributed.exchange import OneShot, TwoShot
from kimi_k3_vl.distributed.ranks import Channel, Links
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.ops.comm.lamport import Inbox, Outbox
from kimi_k3_vl.ops.comm.push import push


@dataclass(frozen=True)
class Trial:
    """One transfer as this rank sees it. Every rank goes through the same trials in one order."""

    name: str
    nbytes: int
    run: Callable[[], Tensor | None]
    # Each entry names a sender, and gives what must come from it. Together they are `run`'s result.
    expected: dict[str, Tensor]
    peers: str  # This rank depends on these to finish.
    is_send: bool = False


class LinkCheck:
    """Every process constructs this, and calls the same methods."""

    def __init__(self, ranks: MpiRanks) -> None:
        self._ranks, self._world, self._context = ranks, ranks.world, ranks.context
        self._group = ranks.context.group(ranks.context.stage)
        self._peers = f"ranks {self._group[0]} to {self._group[-1]}"
        self.name = ranks.world.name_of(ranks.world.rank)

    def require(self) -> None:
        """The short form, which also connects every link. Rank 0 raises for a fault of any rank."""
        for trial in itertools.chain(self.collectives(1, 1024), self.stage_sends(1, 1024)):
            if (faults := self.faults(trial)) and self._world.rank == 0:
                raise ConfigError("\n".join([*faults, "`kimi-k3 check --cluster` tries each pair"]))

    def faults(self, trial: Trial) -> list[str]:
        """Runs a trial once. Every rank gets the faults that all of them found."""
        with self.watch(trial):
            result = trial.run()
        parts = () if result is None else result.chunk(len(trial.expected))
        found = [
            f"{self.name} got wrong data from {sender} in the {trial.name} of {trial.nbytes} bytes"
            for (sender, wanted), part in zip(trial.expected.items(), parts, strict=True)
            if not torch.equal(part.view_as(wanted), wanted)
        ]
        # A rank that is stuck in the transfer knows more, so this deadline comes later than its.
        with self._world.deadline(f"the other ranks' results of the {trial.name}", patience=2):
            return list(itertools.chain(*self._world.allgather(found)))

    @contextmanager
    def watch(self, trial: Trial) -> Iterator[None]:
        """Holds the block, and the device's work that it queues, to the deadline."""
        with self._world.deadline(f"the {trial.name} with {trial.peers}"):
            yield
            if self._ranks.device.type == "cuda":
                torch.cuda.synchronize()

    def collectives(self, tokens: int, width: int) -> Iterator[Trial]:
        """The all-gather is first, since only its result shows which sender is at fault."""
        comm, peers = self._ranks.comm, self._peers
        if comm.size == 1:
            return
        shape = -(-tokens // comm.size), width
        shares = {self._world.name_of(rank): self._data(rank, *shape) for rank in self._group}
        own = shares[self.name]
        gathered = own.nbytes * comm.size
        yield Trial("all-gather", gathered, lambda: comm.all_gather(own), shares, peers)
        whole, total = self._terms(comm.size, *shape)
        part = {peers: total[comm.rank]}
        yield Trial("reduce-scatter", gathered, lambda: comm.reduce_scatter(whole), part, peers)
        x, total = self._terms(tokens, width)
        yield Trial("all-reduce", x.nbytes, lambda: comm.all_reduce(x), {peers: total}, peers)
        if self._context.mapping.dcp_size > 1:
            yield self._all_to_all(*shape)

    def exchange(self, kind: type[OneShot | TwoShot], tokens: int, width: int) -> Trial:
        """A sum through peer memory, which must give the all-reduce's result."""
        comm, (x, _) = self._ranks.comm, self._terms(tokens, width)
        name = f"{'one' if kind is OneShot else 'two'}-shot sum in peer memory"
        out = torch.empty_like(x)
        # A rank that still had to build this kernel would leave the others polling until they fail.
        push(Inbox.of(x), sink := Outbox.to(out))
        out.zero_()
        self._world.allgather(None)
        if not comm.peer_memory:
            return Trial(name, x.nbytes, lambda: None, {}, self._peers)
        # A Lamport buffer may be written again only after another exchange, so two take turns.
        buffers = itertools.cycle([kind(comm, tokens, width, x.dtype, x.device) for _ in range(2)])

        def run() -> Tensor:
            buffer = next(buffers)
            push(Inbox.of(x), buffer.outbox)
            push(buffer.to_sum(tokens), sink)
            return out

        return Trial(name, x.nbytes, run, {self._peers: comm.all_reduce(x.clone())}, self._peers)

    def stage_sends(self, tokens: int, width: int) -> Iterator[Trial]:
        """NCCL connects a link at its first use and blocks both ends, so the order matters."""
        context, last = self._context, self._context.mapping.pp_size - 1
        links = [(Channel.FORWARD, stage, stage + 1) for stage in range(last)]
        links += [(Channel.FEEDBACK, last, stage) for stage in range(last)]
        links += [(Channel.IMAGES, last, 0)] * bool(last)
        for channel, source, target in links:
            name = f"{channel.name.lower()} send from stage {source} to {target}"
            idle = channel is Channel.IMAGES and context.tp_rank > 0
            ends = None if idle else (context.counterpart(source), context.counterpart(target))
            link = channel, source, target
            yield self._send(name, self._ranks.links, link, ends, self._data(0, tokens, width))

    def pair_sends(self, tokens: int, width: int) -> Iterator[Trial]:
        """A round-robin tournament, in which each pair of a group sends both ways. A collective
        that hangs stops every rank, but one of these stops only the pair at fault."""
        links, group, place = self._ranks.links_to(int), self._group, self._context.tp_rank
        like = self._data(0, tokens, width)
        for turn, swap in itertools.product(range(len(group) * (len(group) > 1)), (False, True)):
            a, b = sorted((group[place], group[(turn - place) % len(group)]), reverse=swap)
            ends = None if a == b else (a, b)
            yield self._send("send within a stage", links, (Channel.FORWARD, a, b), ends, like)

    def _all_to_all(self, *shape: int) -> Trial:
        """The ranks that share an MLA cache exchange their partial results in this way."""
        comm, size = self._ranks.comm, self._context.mapping.dcp_size
        first, place = divmod(comm.rank, size)
        x = self._data(self._context.rank, size, *shape)
        expected = {
            self._world.name_of(rank): self._data(rank, size, *shape)[place]
            for rank in self._group[first * size :][:size]
        }
        return Trial("all-to-all", x.nbytes, lambda: comm.all_to_all(x), expected, self._peers)

    def _send(
        self, name: str, links: Links, link: tuple[Channel, int, int],
        ends: tuple[int, int] | None, like: Tensor,
    ) -> Trial:  # fmt: skip
        """`ends` are the world ranks of the sender and the receiver."""
        if not ends or self._world.rank not in ends:
            return Trial(name, like.nbytes, lambda: None, {}, "no rank", is_send=True)
        x, (sender, receiver) = self._data(ends[0], *like.shape), map(self._world.name_of, ends)
        if self._world.rank == ends[0]:
            return Trial(name, x.nbytes, lambda: links.send(x, *link), {}, receiver, is_send=True)
        out = torch.zeros_like(x)

        def receive() -> Tensor:
            links.receive(out, *link)
            return out

        return Trial(name, x.nbytes, receive, {sender: x}, sender, is_send=True)

    def _terms(self, *shape: int) -> tuple[Tensor, Tensor]:
        """This rank's term of a sum, and the sum over its group."""
        terms = (self._data(rank, *shape) for rank in self._group)
        return self._data(self._context.rank, *shape), sum(terms, next(terms))

    def _data(self, rank: int, *shape: int) -> Tensor:
        """Any rank can make any other's data. Integers below 8 add up exactly in bf16.

        A GPU's random numbers depend on its count of SMs, so a row and a column are drawn on the
        CPU, and added.
        """
        generator, rows = torch.Generator().manual_seed(rank), math.prod(shape[:-1])
        column, row = (
            torch.randint(4, size, generator=generator).to(self._ranks.device, torch.bfloat16)
            for size in ((rows, 1), (1, shape[-1]))
        )
        return (column + row).view(shape)
