"""Finding a token in the paged MLA cache, and attending to a request's tokens in plain torch."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kimi_k3_vl.batch import MlaCache
from kimi_k3_vl.config.deployment import TOKENS_AT_ONCE, TOKENS_PER_PAGE, pages_for
from kimi_k3_vl.ops.core.op import RandomInputs, require

FP8 = torch.float8_e4m3fn
MAX_CONTEXTS = 64  # One call takes this many: see `kMaxContexts` in `csrc/include/paging.cuh`.
_SCORES_AT_ONCE = 1 << 24


class TokenShard(NamedTuple):
    """Of a page's tokens, a rank holds every `ranks`-th from `rank` on, in consecutive rows."""

    rank: int = 0
    ranks: int = 1

    def of(self, pages: Tensor) -> Tensor:
        """This rank's rows of whole pages."""
        return pages[:, self.rank :: self.ranks]


WHOLE = TokenShard()


def pool_of(cache: MlaCache) -> tuple[Tensor, int]:
    """The cache as the kernels take it, with FP8 as bytes."""
    pages = cache.pages
    return pages.view(torch.uint8) if pages.dtype == FP8 else pages, cache.page_offset


def places(cache: MlaCache, pages: Tensor, start: int, stop: int) -> tuple[Tensor, Tensor]:
    """The index into `cache.pages` of tokens `start` to `stop` of the request that has `pages`."""
    positions = torch.arange(start, stop, device=pages.device)
    page = pages[positions // TOKENS_PER_PAGE].long() + cache.page_offset
    return page, positions % TOKENS_PER_PAGE


def cached_rows(cache: MlaCache, pages: Tensor, start: int, stop: int) -> Tensor:
    """A copy of those tokens in fp32, gathered in whole pages."""
    ids = pages[start // TOKENS_PER_PAGE : pages_for(stop)]
    rows = cache.pages[ids.long() + cache.page_offset].flatten(0, 1)
    return rows[start % TOKENS_PER_PAGE :][: stop - start].float()


def new_tokens(contexts: Sequence[int], requests: int, tokens: int) -> list[int]:
    """Each request's share of `tokens`. Those that follow the `contexts` all have as many."""
    generating = requests - len(contexts)
    return [*contexts, *[(tokens - sum(contexts)) // max(1, generating)] * generating]


def row_slices(counts: Sequence[int]) -> Iterator[slice]:
    return itertools.starmap(slice, itertools.pairwise([0, *itertools.accumulate(counts)]))


def paged_attention(
    queries: Tensor, cache: MlaCache, pages: Tensor, length: int,
    keys_and_values: Callable[[Tensor], tuple[Tensor, Tensor]], causal: bool = True,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """[heads, tokens, values] and the log-sum-exp, for scaled fp32 `queries`. They are the last of
    the `length` tokens if `causal`, and otherwise follow them. The cache is taken a span at a time.
    """
    heads, tokens, _ = queries.shape
    cached = length - tokens * causal
    step = min(max(_SCORES_AT_ONCE // (heads * tokens), TOKENS_PER_PAGE), TOKENS_AT_ONCE)
    for start in range(0, length, step):
        keys, values = keys_and_values(cached_rows(cache, pages, start, min(start + step, length)))
        first = max(0, start - cached)  # Earlier queries see none of this span.
        scores = queries[:, first:] @ keys.mT
        if (seen := cached + first + 1 - start) < scores.shape[2]:
            scores += scores.new_full(scores.shape[1:], -torch.inf).triu_(seen)
        top = scores.amax(-1, keepdim=True)
        total = scores.sub_(top).exp_().sum(-1, keepdim=True)
        part, part_lse = scores @ values / total, top + total.log()
        if start == 0:
            out, lse = part, part_lse
        else:
            out[:, first:].lerp_(part, (part_lse - lse[:, first:]).sigmoid())
            lse[:, first:] = lse[:, first:].logaddexp(part_lse)
    return out, lse


def require_paged(
    cache: MlaCache, page_table: Tensor, kv_lens: Tensor, contexts: Sequence[int], tokens: int
) -> None:
    new = kv_lens.new_tensor(new_tokens(contexts, len(kv_lens), tokens))
    firsts = torch.arange(page_table.shape[1], device=kv_lens.device) * TOKENS_PER_PAGE
    room = page_table.shape[1] * TOKENS_PER_PAGE
    require((new > 0).all(), "a request has no new token")
    require(((kv_lens >= new) & (kv_lens <= room)).all(), "a length does not fit the page table")
    used = page_table[firsts < kv_lens[:, None]] + cache.page_offset
    require(((used >= 0) & (used < len(cache.pages))).all(), "a page is outside the pool")


def example_paging(
    draw: RandomInputs, lengths: list[int], fp8: bool = False, shard: TokenShard = WHOLE
) -> dict[str, Any]:
    """The second of two interleaved layers, in shuffled pages, with NaN past each request's end.
    The table's unused entries are far outside the pool."""
    counts = [pages_for(length) for length in lengths]
    cache = MlaCache(draw.normal(2 * sum(counts), TOKENS_PER_PAGE, 576), page_offset=1)
    table = torch.full((len(lengths), 2, max(counts)), 1 << 24, device=draw.device).int()[:, 0]
    shuffled = 2 * draw.distinct(sum(counts), sum(counts))
    for row, pages, length in zip(table, shuffled.split(counts), lengths, strict=True):
        row[: len(pages)] = pages
        cache.pages[places(cache, pages, length, len(pages) * TOKENS_PER_PAGE)] = torch.nan
    own = shard.of(cache.pages).contiguous()
    return {
        "cache": MlaCache(own.to(FP8) if fp8 else own, cache.page_offset),
        "page_table": table,
        "kv_lens": torch.tensor(lengths, dtype=torch.int32, device=draw.device),
    }
