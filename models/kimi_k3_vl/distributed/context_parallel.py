"""The exchanges of decode context parallelism, among the ranks that share one MLA cache.

Absorbed attention moves the queries to the tokens: it gathers them, and scatters partial results
back to their heads' owners. Expanded attention moves the tokens to the queries, a span at a time.
"""

from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_k3_vl.batch import MlaCache
from kimi_k3_vl.config.cache import LSE_COLUMNS
from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.distributed.communicator import AllToAll, Communicator
from kimi_k3_vl.distributed.exchange import OneShot
from kimi_k3_vl.ops.comm.gather import gather
from kimi_k3_vl.ops.comm.lamport import Inbox, Outbox
from kimi_k3_vl.ops.mla.mla_broadcast import mla_broadcast
from kimi_k3_vl.ops.mla.paging import TokenShard


class ContextGroup:
    """A group of `size` consecutive ranks, which exchange through the host's collectives."""

    def __init__(self, comm: Communicator, size: int, config: ModelConfig, like: Tensor) -> None:
        self._comm, self.shard = cast(AllToAll, comm), TokenShard(comm.rank % size, size)
        self._width = config.mla_heads // comm.size * (config.kv_rank + LSE_COLUMNS)
        self._like = like.new_empty(0)

    def connect(self) -> None:
        """NCCL connects a pair of ranks at its first all-to-all, which must not be a request's."""
        self._comm.all_to_all(self._like.new_zeros(self.shard.ranks, 8))

    def gather_queries(self, absorbed: Tensor, q_pe: Tensor) -> Tensor:
        """[tokens, the group's heads, kv_rank + rope_dim]."""
        own = torch.cat([absorbed, q_pe], 2)
        everyone = self._comm.all_to_all(own.expand(self.shard.ranks, -1, -1, -1).contiguous())
        return everyone.transpose(0, 1).flatten(1, 2)

    def outbox(self, tokens: int) -> Outbox:
        """This takes the partial results of all the group's heads."""
        return Outbox.to(self._like.new_empty(tokens, self.shard.ranks * self._width))

    def partials(self, outbox: Outbox, tokens: int) -> Inbox:
        """Each rank's partial results for this rank's heads."""
        by_owner = outbox.rows[0].view(tokens, -1, self._width).transpose(0, 1).contiguous()
        return Inbox(self._comm.all_to_all(by_owner).transpose(0, 1))

    def gather_pages(self, cache: MlaCache, table: Tensor) -> tuple[MlaCache, Tensor]:
        """A whole copy of the pages that `table` names, and its table. The stage's groups hold the
        same tokens, so each sends a different part, and no byte arrives twice."""
        count, ranks, pages = table.numel(), self.shard.ranks, cache.pages
        each = -(-count // (self._comm.size // ranks))
        ids = table.flatten()[self._comm.rank // ranks * each :][:each]
        ids = F.pad(ids, (0, each - len(ids))) + cache.page_offset
        # torch copies wide elements faster.
        words = pages.view(torch.uint8 if pages[0, 0].nbytes % 8 else torch.int64)
        everyone = self._comm.all_gather(words.index_select(0, ids))
        # The axes go from group, rank, page, row and column to the order of positions.
        ordered = everyone.unflatten(0, (-1, ranks)).permute(0, 2, 3, 1, 4)
        whole = ordered.flatten(2, 3).flatten(0, 1)[:, :TOKENS_PER_PAGE].contiguous()
        order = torch.arange(count, dtype=table.dtype, device=table.device)
        return MlaCache(whole.view(pages.dtype)), order.view(table.shape)


class PeerContextGroup(ContextGroup):
    """On the decode path, the kernels push both exchanges into peer memory themselves."""

    def __init__(
        self, comm: Communicator, size: int, config: ModelConfig, like: Tensor, tokens: int
    ) -> None:
        super().__init__(comm, size, config, like)
        width = config.mla_heads // comm.size * (config.kv_rank + config.rope_dim)
        self._members = slice(first := comm.rank - self.shard.rank, first + size)
        self._queries = OneShot(comm, tokens, width, like.dtype, like.device)
        self._partials = OneShot(comm, tokens, self._width, like.dtype, like.device)
        self._to_all = Outbox.to_peers(self._queries.outbox.rows[self._members])
        self._to_owners = Outbox.to_peers(self._partials.outbox.rows[self._members], scatter=True)

    def gather_queries(self, absorbed: Tensor, q_pe: Tensor) -> Tensor:
        mla_broadcast(absorbed, q_pe, self._to_all)
        everyone = gather(self._from_members(self._queries, len(absorbed)))
        return everyone.unflatten(1, (-1, absorbed.shape[2] + q_pe.shape[2]))

    def outbox(self, tokens: int) -> Outbox:
        return self._to_owners

    def partials(self, outbox: Outbox, tokens: int) -> Inbox:
        return self._from_members(self._partials, tokens)

    def _from_members(self, exchange: OneShot, tokens: int) -> Inbox:
        return Inbox(exchange.gathered(tokens).parts[:, self._members], polled=True)


def decode_group(
    comm: Communicator, size: int, config: ModelConfig, like: Tensor, tokens: int
) -> ContextGroup | None:
    """The group for decode steps of up to `tokens`, or None if each rank has the whole cache."""
    if size == 1:
        return None
    if comm.peer_memory:
        return PeerContextGroup(comm, size, config, like, tokens)
    return ContextGroup(comm, size, config, like)
