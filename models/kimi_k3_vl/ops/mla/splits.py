"""What the ops of absorbed attention share: the launch over splits of the keys, and the output."""

import functools

import torch
from torch import Tensor

from kimi_k3_vl.batch import MlaCache
from kimi_k3_vl.ops.core.launch import multiprocessors, run_cuda
from kimi_k3_vl.ops.mla.paging import TokenShard, new_tokens, pool_of

_NARROW_RUN = 8  # The narrow tiles copy this many consecutive rows of the pool at a time.
# The wide tile takes longer to start. Up to this many rows and pages, it is quicker for narrow
# tiles to read the same pages through L2.
_SHORT_ROWS, _SHORT_PAGES = 48, 256


def attend_splits(
    absorbed: Tensor, q_pe: Tensor, scale: float, cache: MlaCache, page_table: Tensor,
    kv_lens: Tensor, contexts: tuple[int, ...], shard: TokenShard, portable: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Each block's sums and their log-sum-exp, in the order of `csrc/mla/splitting.cuh`."""
    (tokens, heads, rank), device = absorbed.shape, absorbed.device
    requests, pages = len(page_table), -(-page_table.shape[1] // shard.ranks)
    narrow = cache.pages.shape[1] >= _NARROW_RUN
    sms = multiprocessors(device)
    shape = _grid(contexts, tokens, heads, requests, pages, narrow, sms)
    sums = torch.empty(*shape, rank, dtype=torch.float32, device=device)
    lse = sums.new_empty(shape)
    run_cuda(
        "mla_attend", device, absorbed, q_pe, scale, *pool_of(cache), page_table, kv_lens, contexts,
        tuple(shard), sums, lse, sms, portable,
    )  # fmt: skip
    return sums, lse


def gated_values(latents: Tensor, gate: Tensor, v_up: Tensor, out: Tensor | None) -> Tensor:
    """The reference's last step, from fp32 `latents` of [heads, tokens, kv_rank]."""
    values = (latents @ v_up.float().mT).transpose(0, 1)
    return torch.mul(values.flatten(1).to(gate.dtype), gate.sigmoid(), out=out)


@functools.lru_cache(maxsize=256)
def _grid(
    contexts: tuple[int, ...], tokens: int, heads: int, requests: int, max_pages: int, narrow: bool,
    sms: int,
) -> tuple[int, int]:  # fmt: skip
    """The blocks, and the query rows of each."""
    rows = [heads * count for count in new_tokens(contexts, requests, tokens)]
    short = sum(rows) <= _SHORT_ROWS and max_pages <= _SHORT_PAGES
    tile_rows = 64
    if narrow and (max(rows) <= 16 or short):
        tile_rows = 16 if max(rows) > 8 else 8
    tiles = sum(-(-count // tile_rows) for count in rows)
    # One wave cannot be shared evenly among many tiles, so they may be split over several.
    blocks = sms if 4 * tiles <= sms else max(3 * sms, tiles + sms)
    return min(blocks, tiles * max_pages), tile_rows
