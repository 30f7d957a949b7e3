"""Attention of a drafter's block over its paged context and itself."""

from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE
from kimi_k3_vl.config.drafter import AttentionWindow
from kimi_k3_vl.ops.core.launch import multiprocessors, run_cuda
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs
from kimi_k3_vl.ops.spec.draft_paging import DraftCache, DraftRows, example_pages

_MOST_SPLITS = 64  # that the merge takes
_STARTS = [1, 57, 63, 64, 700, 2049, 5, 128]


def furthest(attention_window: AttentionWindow) -> tuple[int, int]:
    """How far behind and ahead of a query its keys may lie."""
    behind = min(attention_window.window or 2**30, 2**30) - 1
    return behind, 0 if attention_window.causal else behind


class DraftAttend(Op):
    """`queries` is [tokens, heads, head_dim], and `cache` is one layer's, with the block's own
    rows already in it. Returns the shape of `queries`."""

    RMS_ULPS = 2  # The kernel also rounds the attention weights.
    CELLS = (
        Cell("RedHatAI's step", starts=[1024], rows=7, heads=6, window=2048),
        Cell("eight blocks, around a page's end", starts=_STARTS, rows=8, heads=6, window=2048),
        Cell("RadixArk's, in a long context", starts=[131072 + 3], rows=7, heads=4, causal=False),
        Cell("modal-labs'", starts=[5000, 9], rows=16, heads=2, dim=128, window=4096),
        Cell("a window inside a page", starts=_STARTS[:3], rows=8, heads=2, dim=128, window=24),
        Cell("a two-sided window", starts=_STARTS[:6], rows=7, heads=1, window=3, causal=False),
        Cell("more queries than a block holds", starts=[90, 3], rows=16, heads=24, kv_heads=4),
    )

    def launch(
        self, queries: Tensor, cache: DraftCache, rows: DraftRows, attention_window: AttentionWindow
    ) -> Tensor:
        (tokens, heads, dim), device = queries.shape, queries.device
        behind, ahead = furthest(attention_window)
        pages = min(rows.page_table.shape[1], behind // TOKENS_PER_PAGE + 3)
        spare = multiprocessors(device) // (len(rows.starts) * cache.pages.shape[2])
        splits = max(1, min(pages, spare, _MOST_SPLITS))
        sums = queries.new_empty(tokens, heads, splits, dim, dtype=torch.float32)
        lse, out = sums.new_empty(tokens, heads, splits), torch.empty_like(queries)
        run_cuda(
            "draft_attend", device, queries, cache.pages, cache.page_stride, rows.page_table,
            rows.starts, behind, ahead, sums, lse,
        )  # fmt: skip
        run_cuda("draft_merge", device, sums, lse, out)
        return out

    def reference(
        self, queries: Tensor, cache: DraftCache, rows: DraftRows, attention_window: AttentionWindow
    ) -> Tensor:
        (behind, ahead), outputs = furthest(attention_window), []
        blocks = queries.float().unflatten(1, (cache.pages.shape[2], -1)).chunk(len(rows.starts))
        for q, (pages, start, stop) in zip(blocks, rows.each(len(queries)), strict=True):
            first = max(0, start - behind)
            k, v = cache.pages[cache.places(pages, first, stop)][:, 0].float().unbind(2)
            positions = torch.arange(first, stop, device=q.device)
            distance = positions[start - first :, None] - positions
            scores = torch.einsum("thgd,shd->hgts", q, k) * q.shape[-1] ** -0.5
            scores = scores.masked_fill((distance > behind) | (-distance > ahead), -torch.inf)
            outputs.append(torch.einsum("hgts,shd->thgd", scores.softmax(-1), v))
        return torch.cat(outputs).flatten(1, 2).to(queries.dtype)

    def is_valid(
        self, queries: Tensor, cache: DraftCache, rows: DraftRows, attention_window: AttentionWindow
    ) -> None:
        rows.require_within(cache, len(queries))

    def example(
        self, draw: RandomInputs, starts: list[int], rows: int, heads: int, kv_heads: int = 1,
        dim: int = 64, causal: bool = True, window: int | None = None,
    ) -> dict[str, Any]:  # fmt: skip
        cache, places = example_pages(draw, starts, rows, 2, kv_heads, dim)
        return {
            "queries": draw.normal(len(starts) * rows, heads, dim, std=3),
            "cache": cache.layer(1),
            "rows": places,
            "attention_window": AttentionWindow(causal, window),
        }


draft_attend = DraftAttend()
