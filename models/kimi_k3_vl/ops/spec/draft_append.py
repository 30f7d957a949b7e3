"""The drafter's head norms and RoPE, and the new rows of its cache."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.ops.core.launch import run_cuda
from kimi_k3_vl.ops.core.maths import rms_norm
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs
from kimi_k3_vl.ops.spec.draft_paging import DraftCache, DraftRows, example_pages

_STARTS = [0, 57, 63, 64, 700, 2047, 5, 128]


@dataclass(frozen=True)
class Rope:
    frequencies: Tensor  # float32 [head_dim / 2]
    amplitude: float

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        """`positions` broadcasts to `x` less its last axis. Channel i pairs with i + half."""
        angles = positions[..., None] * self.frequencies
        (low, high), cos, sin = x.float().chunk(2, -1), angles.cos(), angles.sin()
        turned = torch.cat([low * cos - high * sin, high * cos + low * sin], -1)
        return (self.amplitude * turned).to(x.dtype)


class DraftAppend(Op):
    """`projected` is [tokens, layers, queries | keys | values, head_dim], and `norms` is [layers,
    query or key, head_dim]. Caches the keys and values, and returns the queries.

    A block has one layer and its queries. A context has every layer, and no queries.
    """

    MUTATES = ("cache",)
    CELLS = (
        Cell("RedHatAI's block", starts=[1024], rows=7, queries=6),
        Cell("its context", starts=[1024], rows=8, layers=5),
        Cell("eight blocks, around a page's end", starts=_STARTS, rows=8, queries=6),
        Cell("the context of eight drafts", starts=_STARTS[:5], rows=9, layers=5),
        Cell("modal-labs' block", starts=[61, 9], rows=16, queries=2, dim=128),
        Cell("a prompt's chunk, far along", starts=[1_000_003], rows=300, layers=2),
        Cell("a drafter on few ranks", starts=[3, 70, 0], rows=7, queries=32, kv_heads=8),
    )

    def launch(
        self, projected: Tensor, norms: Tensor, eps: float, rope: Rope, cache: DraftCache,
        rows: DraftRows,
    ) -> Tensor:  # fmt: skip
        tokens, _, heads, dim = projected.shape
        queries = projected.new_empty(tokens, heads - 2 * cache.pages.shape[2], dim)
        run_cuda(
            "draft_append", queries.device, projected, norms, eps, rope.frequencies, rope.amplitude,
            cache.pages, cache.page_stride, rows.page_table, rows.starts,
            queries if queries.numel() else None,
        )  # fmt: skip
        return queries

    def reference(
        self, projected: Tensor, norms: Tensor, eps: float, rope: Rope, cache: DraftCache,
        rows: DraftRows,
    ) -> Tensor:  # fmt: skip
        (tokens, _, heads, _), kv_heads = projected.shape, cache.pages.shape[2]
        q, k, v = projected.split([heads - 2 * kv_heads, kv_heads, kv_heads], 2)
        offsets = torch.arange(tokens // len(rows.starts), device=projected.device)
        positions = (rows.starts[:, None] + offsets).view(-1, 1, 1)
        q, k = (
            rope.rotate(rms_norm(x, norm[:, None], eps), positions)
            for x, norm in zip((q, k), norms.unbind(1), strict=True)
        )
        new = torch.stack([k, v], 3).split(len(offsets))
        for request, values in zip(rows.each(tokens), new, strict=True):
            cache.pages[cache.places(*request)] = values
        return q[:, 0]

    def is_valid(
        self, projected: Tensor, norms: Tensor, eps: float, rope: Rope, cache: DraftCache,
        rows: DraftRows,
    ) -> None:  # fmt: skip
        rows.require_within(cache, len(projected))

    def example(
        self, draw: RandomInputs, starts: list[int], rows: int, queries: int = 0, layers: int = 1,
        kv_heads: int = 1, dim: int = 64,
    ) -> dict[str, Any]:  # fmt: skip
        cache, places = example_pages(draw, starts, rows, layers + 1, kv_heads, dim)
        return {
            "projected": draw.normal(len(starts) * rows, layers, queries + 2 * kv_heads, dim),
            "norms": draw.normal(layers, 2, dim),
            "eps": 1e-5,
            "rope": Rope(1e4 ** -(torch.arange(0, dim, 2, device=draw.device) / dim), 1.25),
            "cache": DraftCache(cache.pages[:, 1:], cache.page_stride),
            "rows": places,
        }


draft_append = DraftAppend()
