"""The drafter's cache, and where a step's rows lie in it."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE, pages_for
from kimi_k3_vl.ops.core.op import RandomInputs, require


@dataclass(frozen=True)
class DraftCache:
    """It shares the target's page table, so whoever reuses or frees a page does so for both."""

    pages: Tensor  # [pages, layers, KV heads, key or value, 64, head_dim]
    page_stride: int  # the table counts this many entries for each page

    def layer(self, index: int) -> "DraftCache":
        return replace(self, pages=self.pages[:, index : index + 1])

    def places(self, pages: Tensor, start: int, stop: int) -> tuple[Tensor | slice, ...]:
        """The index that gives [tokens, layers, KV heads, 2, head_dim] of one request."""
        positions = torch.arange(start, stop, device=pages.device)
        page = pages[positions // TOKENS_PER_PAGE].long() // self.page_stride
        return page, slice(None), slice(None), slice(None), positions % TOKENS_PER_PAGE


@dataclass(frozen=True)
class DraftRows:
    """Requests that have equally many rows, at consecutive positions."""

    page_table: Tensor  # int32 [requests, pages]
    starts: Tensor  # int32 [requests]: the position of each one's first row

    def each(self, tokens: int) -> list[tuple[Tensor, int, int]]:
        """Each request's pages, and the start and end of its rows."""
        rows, starts = tokens // len(self.starts), self.starts.tolist()
        return [(p, start, start + rows) for p, start in zip(self.page_table, starts, strict=True)]

    def require_within(self, cache: DraftCache, tokens: int) -> None:
        for pages, start, stop in self.each(tokens):
            require(0 <= start < stop <= len(pages) * TOKENS_PER_PAGE, "a length does not fit")
            used = pages[: pages_for(stop)] // cache.page_stride
            require(((used >= 0) & (used < len(cache.pages))).all(), "a page is outside the pool")


def example_pages(
    draw: RandomInputs, starts: list[int], rows: int, *shape: int
) -> tuple[DraftCache, DraftRows]:
    """Shuffled pages of (layers, KV heads, head_dim), with NaN past each request's rows."""
    *heads, dim = shape
    each = pages_for(max(starts) + rows)
    count = len(starts) * each
    cache = DraftCache(draw.normal(count, *heads, 2, TOKENS_PER_PAGE, dim), page_stride=3)
    table = 3 * draw.distinct(count, count).view(-1, each)
    for pages, start in zip(table, starts, strict=True):
        cache.pages[cache.places(pages, start + rows, each * TOKENS_PER_PAGE)] = torch.nan
    return cache, DraftRows(table, torch.tensor(starts, dtype=torch.int32, device=draw.device))
