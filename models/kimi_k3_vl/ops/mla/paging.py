"""Finding a token in the paged MLA cache."""

from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.batch import MlaCache
from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE, pages_for
from kimi_k3_vl.ops.core.op import RandomInputs, require


def places(cache: MlaCache, pages: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor]:
    """The index into `cache.pages` of tokens `start` to `stop` of the request that has `pages`."""
    positions = torch.arange(start, stop, device=pages.device)
    page = pages[positions // TOKENS_PER_PAGE].long() + cache.page_offset
    return page, positions % TOKENS_PER_PAGE


def cached_rows(cache: MlaCache, pages: Tensor, start: int, stop: int) -> Tensor:
    """A copy of those tokens, gathered in whole pages."""
    ids = pages[start // TOKENS_PER_PAGE : pages_for(stop)]
    rows = cache.pages[ids.long() + cache.page_offset].flatten(0, 1)
    return rows[start % TOKENS_PER_PAGE :][: stop - start]


def by_row(page_table: Tensor, kv_lens: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Each of the requests' `rows` new tokens as a request of its own, which ends at that token."""
    each = rows // len(kv_lens)
    lengths = kv_lens[:, None] + torch.arange(1 - each, 1, device=kv_lens.device)
    return page_table.repeat_interleave(each, 0), lengths.flatten()


def require_paged(cache: MlaCache, page_table: Tensor, kv_lens: Tensor, rows: int) -> None:
    page_table, kv_lens = by_row(page_table, kv_lens, rows)
    firsts = torch.arange(page_table.shape[1], device=kv_lens.device) * TOKENS_PER_PAGE
    room = page_table.shape[1] * TOKENS_PER_PAGE
    require(((kv_lens > 0) & (kv_lens <= room)).all(), "a length does not fit the page table")
    used = page_table[firsts < kv_lens[:, None]] + cache.page_offset
    require(((used >= 0) & (used < len(cache.pages))).all(), "a page is outside the pool")


def example_paging(draw: RandomInputs, lengths: list[int]) -> dict[str, Any]:
    """The second of two interleaved layers, in shuffled pages, with NaN past each request's end."""
    requests, per_request = len(lengths), pages_for(max(lengths))
    count = requests * per_request
    cache = MlaCache(draw.normal(2 * count, TOKENS_PER_PAGE, 576), page_offset=1)
    table = 2 * draw.distinct(count, count).view(requests, per_request)
    for pages, length in zip(table, lengths, strict=True):
        cache.pages[places(cache, pages, length, per_request * TOKENS_PER_PAGE)] = torch.nan
    return {
        "cache": cache,
        "page_table": torch.stack([table, table], 1)[:, 0],
        "kv_lens": torch.tensor(lengths, dtype=torch.int32, device=draw.device),
    }
