"""MLA's two latent norms, and the new tokens' rows in the cache."""

from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.batch import MlaCache
from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE
from kimi_k3_vl.ops.comm.lamport import Inbox, example_inbox, share_of
from kimi_k3_vl.ops.core.launch import run_cuda
from kimi_k3_vl.ops.core.maths import rms_norm
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs
from kimi_k3_vl.ops.mla.paging import (
    FP8,
    WHOLE,
    TokenShard,
    example_paging,
    new_tokens,
    pool_of,
    require_paged,
)

LATENT_EPS = 1e-6  # Moonshot's code leaves these two norms at their default, not `rms_norm_eps`.


def _normalise(
    latents: Tensor, q_norm: Tensor, kv_norm: Tensor, cache: MlaCache
) -> tuple[Tensor, Tensor]:
    """Rows of [q_a | kv latent | shared key | padding] -> the normed q_a, and the cache's rows."""
    sizes = [len(q_norm), len(kv_norm), cache.pages.shape[2] - len(kv_norm)]
    q_a, latent, key = latents[:, : sum(sizes)].split(sizes, 1)
    rows = torch.cat([rms_norm(latent, kv_norm, LATENT_EPS), key], 1)
    return rms_norm(q_a, q_norm, LATENT_EPS), rows


class MlaAppend(Op):
    """Gathers the latents of each request's last tokens from `inbox`, caches them, and returns
    their q_a. The leading requests have `contexts` tokens, and the others all have as many.

    An FP8 cache gets the same rows, rounded again and saturated. Only those of `shard` are kept.
    """

    MUTATES = ("cache",)
    CELLS = (
        Cell("the real ranks, around a page's end", lengths=[1, 64, 65, 1000], q_rank=1536),
        Cell("one rank, and the widest q_a", lengths=[130], q_rank=8192, ranks=1),
        Cell("the narrowest q_a, in the widest step", lengths=[7] * 64, q_rank=8),
        Cell("a prefill", lengths=[300], q_rank=1536, ranks=1, each=250),
        Cell("drafts across a page's end", lengths=[8, 67], q_rank=1536, each=8),
        Cell("prompts, then drafts", lengths=[70, 1, 200, 9, 66], contexts=(70, 1, 9), each=4),
        Cell("more tokens than a grid's axis", lengths=[70_001], q_rank=8, ranks=1, each=70_000),
        Cell("FP8, with keys past its range", lengths=[70, 3], contexts=(9,), fp8=True),
        Cell(
            "an eighth of the tokens", lengths=[70, 3, 68], contexts=(69,), shard=TokenShard(3, 8)
        ),
        Cell("half of them, in FP8", lengths=[8, 67], each=8, fp8=True, shard=TokenShard(1, 2)),
    )

    def launch(
        self, inbox: Inbox, q_norm: Tensor, kv_norm: Tensor, cache: MlaCache, page_table: Tensor,
        kv_lens: Tensor, contexts: tuple[int, ...] = (), shard: TokenShard = WHOLE,
    ) -> Tensor:  # fmt: skip
        q_a = q_norm.new_empty(len(inbox.parts), len(q_norm))
        run_cuda(
            "mla_append", q_a.device, inbox.parts, inbox.timeout_ms, q_norm, kv_norm, LATENT_EPS,
            *pool_of(cache), page_table, kv_lens, contexts, tuple(shard), q_a,
        )  # fmt: skip
        return q_a

    def reference(
        self, inbox: Inbox, q_norm: Tensor, kv_norm: Tensor, cache: MlaCache, page_table: Tensor,
        kv_lens: Tensor, contexts: tuple[int, ...] = (), shard: TokenShard = WHOLE,
    ) -> Tensor:  # fmt: skip
        q_a, rows = _normalise(inbox.take().flatten(1), q_norm, kv_norm, cache)
        counts = kv_lens.new_tensor(new_tokens(contexts, len(kv_lens), len(rows)))
        owners = torch.repeat_interleave(counts, output_size=len(rows))
        positions = (
            torch.arange(len(rows), device=rows.device) + (kv_lens - counts.cumsum(0))[owners]
        )
        pages = page_table[owners, positions // TOKENS_PER_PAGE].long() + cache.page_offset
        if cache.pages.dtype == FP8:
            rows = rows.clamp(-torch.finfo(FP8).max, torch.finfo(FP8).max).to(FP8)
        tokens = positions % TOKENS_PER_PAGE
        own = slice(None) if shard.ranks == 1 else tokens % shard.ranks == shard.rank
        cache.pages[pages[own], tokens[own] // shard.ranks] = rows[own]
        return q_a

    def is_valid(
        self, inbox: Inbox, q_norm: Tensor, kv_norm: Tensor, cache: MlaCache, page_table: Tensor,
        kv_lens: Tensor, contexts: tuple[int, ...] = (), shard: TokenShard = WHOLE,
    ) -> None:  # fmt: skip
        require_paged(cache, page_table, kv_lens, contexts, len(inbox.parts))

    def example(
        self, draw: RandomInputs, lengths: list[int], q_rank: int = 1536, ranks: int = 16,
        each: int = 1, contexts: tuple[int, ...] = (), fp8: bool = False,
        shard: TokenShard = WHOLE,
    ) -> dict[str, Any]:  # fmt: skip
        tokens = sum(contexts) + each * (len(lengths) - len(contexts))
        parts = draw.normal(tokens, ranks, share_of(q_rank + 576, ranks), std=300 if fp8 else 1)
        return {
            "inbox": example_inbox(parts, polled=ranks > 1),
            "q_norm": draw.normal(q_rank),
            "kv_norm": draw.normal(512),
            **example_paging(draw, lengths, fp8, shard),
            "shard": shard,
            "contexts": contexts,
        }


mla_append = MlaAppend()
