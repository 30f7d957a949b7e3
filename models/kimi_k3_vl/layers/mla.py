"""Gated multi-head latent attention over the paged cache. No rotary embedding is applied."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_k3_vl.batch import Batch, MlaCache
from kimi_k3_vl.config.cache import MAX_ABSORBED_TOKENS, MAX_SHARDED_APPENDS
from kimi_k3_vl.distributed.communicator import Communicator
from kimi_k3_vl.distributed.context_parallel import ContextGroup
from kimi_k3_vl.layers.mla_sharded import sharded_decode, sharded_prefill
from kimi_k3_vl.ops.comm.lamport import Inbox
from kimi_k3_vl.ops.mla.mla_append import mla_append
from kimi_k3_vl.ops.mla.mla_decode import mla_decode
from kimi_k3_vl.ops.mla.mla_prefill import mla_prefill
from kimi_k3_vl.ops.mla.paging import MAX_CONTEXTS, WHOLE
from kimi_k3_vl.weights.shard import Shard

_KEYS_A_TOKEN = 3000  # Absorbing a token's query and output costs as much as this many keys.


def absorbs(tokens: int, cached: int) -> bool:
    """Whether a context request attends to the latents themselves. Expanding one into a head's key
    and value costs as much as 410 scores, but makes each score 3.4 times cheaper."""
    return tokens * (cached + _KEYS_A_TOKEN) < MAX_ABSORBED_TOKENS * cached


class Run(NamedTuple):
    """Consecutive requests that one call of an op takes."""

    requests: slice
    rows: slice
    contexts: tuple[int, ...]  # Those that are context requests have this many new tokens.
    absorbed: bool


@functools.lru_cache(maxsize=64)  # A step's layers share its runs.
def _runs(seq_lens: tuple[int, ...], cached_lens: tuple[int, ...], appends: int) -> list[Run]:
    """An absorbed run has at most `appends` context requests. With 0, the forms are not parted."""

    def key(request: int) -> tuple[int, bool]:
        generates = request >= len(cached_lens)
        absorbed = appends > 0 and (generates or absorbs(seq_lens[request], cached_lens[request]))
        return min(request, len(cached_lens) - 1) // (
            appends if absorbed else MAX_CONTEXTS
        ), absorbed

    runs, starts = [], [0, *itertools.accumulate(seq_lens)]
    for (_, absorbed), members in itertools.groupby(range(len(seq_lens)), key):
        first, *others = members
        stop = first + 1 + len(others)
        contexts = seq_lens[first : min(stop, len(cached_lens))]
        runs.append(Run(slice(first, stop), slice(starts[first], starts[stop]), contexts, absorbed))
    return runs


class Mla:
    """A projected row is [this rank's share of q_a and kv_a | its heads' output gate]."""

    def __init__(self, shard: Shard, name: str, comm: Communicator) -> None:
        config, self._comm = shard.config, comm
        latents = shard.shard_padded(f"{name}.q_a_proj.weight", f"{name}.kv_a_proj_with_mqa.weight")
        self.share = len(latents)
        self.in_proj = torch.cat([latents, shard.shard_heads(f"{name}.g_proj.weight")])
        self.q_norm = shard.replicated(f"{name}.q_a_layernorm.weight")
        self.kv_norm = shard.replicated(f"{name}.kv_a_layernorm.weight")
        self.q_b = shard.shard_heads(f"{name}.q_b_proj.weight")
        kv_b = shard.shard_heads(f"{name}.kv_b_proj.weight").unflatten(
            0, (-1, config.nope_dim + config.v_dim)
        )
        self.k_up = kv_b[:, : config.nope_dim].mT.contiguous()  # [heads, kv_rank, nope_dim]
        self.v_up = kv_b[:, config.nope_dim :].clone()  # [heads, v_dim, kv_rank]
        self.out_proj = shard.shard_heads(f"{name}.o_proj.weight", axis=1)
        self.scale = (config.nope_dim + config.rope_dim) ** -0.5
        self.group = (
            ContextGroup(comm, shard.dcp_size, config, self.q_b) if shard.dcp_size > 1 else None
        )
        self.token_shard = self.group.shard if self.group else WHOLE
        if self.group:
            self.group.connect()

    def __call__(
        self, x: Tensor, batch: Batch, cache: MlaCache, out: Tensor | None = None
    ) -> Tensor:
        """This rank's partial output. `out` may be `x`."""
        projected = F.linear(x, self.in_proj)
        latents = self._comm.all_gather(projected[:, : self.share].contiguous())
        latents = latents.transpose(0, 1).flatten(1)
        heads = batch.attend(self, cache, latents, projected[:, self.share :])
        return torch.mm(heads, self.out_proj.T, out=out)

    def attend(
        self, latents: Tensor, gate: Tensor, batch: Batch, cache: MlaCache,
        out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """The gated heads, [tokens, heads * v_dim], which are written to `out` if it is given."""
        out = gate.new_empty(gate.shape) if out is None else out
        q = F.linear(self._append(latents, batch, cache), self.q_b)
        decode: Callable[..., Tensor] = mla_decode
        prefill: Callable[..., None] = mla_prefill
        if self.group:
            decode = functools.partial(sharded_decode, self.group)
            prefill = functools.partial(sharded_prefill, self.group)
        appends = MAX_SHARDED_APPENDS if self.group else MAX_CONTEXTS
        for requests, rows, contexts, absorbed in _runs(batch.seq_lens, batch.cached_lens, appends):
            paging = cache, batch.page_table[requests]
            if absorbed:
                q_nope, q_pe = self.split_query(q[rows])
                queries = torch.bmm(q_nope.transpose(0, 1), self.k_up.mT).transpose(0, 1)
                decode(
                    queries, q_pe, gate[rows], self.v_up, self.scale, *paging,
                    batch.kv_lens[requests], contexts, out[rows],
                )  # fmt: skip
            else:
                prefill(
                    q[rows].unflatten(1, (len(self.k_up), -1)), gate[rows], self.k_up, self.v_up,
                    self.scale, *paging, contexts, batch.cached_lens[requests], out[rows],
                )  # fmt: skip
        return out

    def split_query(self, q: Tensor) -> tuple[Tensor, Tensor]:
        """`q_nope`, which meets each head's own keys, and `q_pe`, which meets the shared key."""
        heads, _, nope_dim = self.k_up.shape
        q = q.unflatten(1, (heads, -1))
        return q[..., :nope_dim], q[..., nope_dim:]

    def _append(self, latents: Tensor, batch: Batch, cache: MlaCache) -> Tensor:
        """Caches the new tokens, and returns their q_a."""
        parts = [
            mla_append(
                Inbox.of(latents[rows]), self.q_norm, self.kv_norm, cache,
                batch.page_table[requests], batch.kv_lens[requests], contexts, self.token_shard,
            )
            for requests, rows, contexts, _ in _runs(batch.seq_lens, batch.cached_lens, 0)
        ]  # fmt: skip
        return torch.cat(parts) if len(parts) > 1 else parts[0]
