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
from kimi_k3_vl.ops.mla.paging import by_row, example_paging, require_paged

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
    their q_a. Every request has as many."""

    MUTATES = ("cache",)
    CELLS = (
        Cell("the real ranks, around a page's end", lengths=[1, 64, 65, 1000], q_rank=1536),
        Cell("one rank, and the widest q_a", lengths=[130], q_rank=8192, ranks=1),
        Cell("the narrowest q_a, in the widest step", lengths=[7] * 64, q_rank=8),
        Cell("a prefill", lengths=[300], q_rank=1536, ranks=1, each=250),
        Cell("drafts across a page's end", lengths=[8, 67], q_rank=1536, each=8),
    )

    def launch(
        self, inbox: Inbox, q_norm: Tensor, kv_norm: Tensor, cache: MlaCache, page_table: Tensor,
        kv_lens: Tensor,
    ) -> Tensor:  # fmt: skip
        q_a = q_norm.new_empty(len(inbox.parts), len(q_norm))
        run_cuda(
            "mla_append", q_a.device, inbox.parts, inbox.timeout_ms, q_norm, kv_norm, LATENT_EPS,
            cache.pages, cache.page_offset, page_table, kv_lens, q_a,
        )  # fmt: skip
        return q_a

    def reference(
        self, inbox: Inbox, q_norm: Tensor, kv_norm: Tensor, cache: MlaCache, page_table: Tensor,
        kv_lens: Tensor,
    ) -> Tensor:  # fmt: skip
        q_a, rows = _normalise(inbox.take().flatten(1), q_norm, kv_norm, cache)
        page_table, kv_lens = by_row(page_table, kv_lens, len(rows))
        last = kv_lens.long() - 1
        pages = page_table.gather(1, last[:, None] // TOKENS_PER_PAGE)[:, 0] + cache.page_offset
        cache.pages[pages, last % TOKENS_PER_PAGE] = rows
        return q_a

    def is_valid(
        self, inbox: Inbox, q_norm: Tensor, kv_norm: Tensor, cache: MlaCache, page_table: Tensor,
        kv_lens: Tensor,
    ) -> None:  # fmt: skip
        require_paged(cache, page_table, kv_lens, len(inbox.parts))

    def example(
        self, draw: RandomInputs, lengths: list[int], q_rank: int, ranks: int = 16, each: int = 1
    ) -> dict[str, Any]:
        parts = draw.normal(each * len(lengths), ranks, share_of(q_rank + 576, ranks))
        return {
            "inbox": example_inbox(parts, polled=ranks > 1),
            "q_norm": draw.normal(q_rank),
            "kv_norm": draw.normal(512),
            **example_paging(draw, lengths),
        }


mla_append = MlaAppend()
