"""Absorbed attention of several ranks' heads over this rank's tokens of a sharded cache."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_k3_vl.batch import MlaCache
from kimi_k3_vl.config.cache import LSE_COLUMNS
from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE, pages_for
from kimi_k3_vl.ops.comm.lamport import Outbox, example_outbox
from kimi_k3_vl.ops.core.launch import multiprocessors, run_cuda
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require
from kimi_k3_vl.ops.mla.paging import (
    TokenShard,
    example_paging,
    new_tokens,
    require_paged,
    row_slices,
)
from kimi_k3_vl.ops.mla.splits import attend_splits

_EDGES = [1, 3, 4, 63, 64, 65, 511, 512, 516, 517, 2049]
_RAGGED = {"lengths": [700, 11, 9100, 64, 515], "contexts": (33, 11, 70), "each": 3}


def with_lse(latents: Tensor, lse: Tensor, dtype: torch.dtype) -> Tensor:
    """Appends to each latent three terms of `dtype` whose sum is its fp32 `lse`, and zeros."""
    high = lse.to(dtype)
    rest = (lse - high).nan_to_num(0)
    terms = [latents.to(dtype), high, rest.to(dtype), (rest - rest.to(dtype)).to(dtype)]
    return F.pad(torch.cat(terms, -1), (0, LSE_COLUMNS - 3))


class MlaPartial(Op):
    """Sends to `outbox`, for each token and head, the softmax's sum of this rank's latents and its
    log-sum-exp in base 2, as `with_lse` joins them. Where the rank holds no visible token, they
    are zeros and minus infinity. The other arguments are those of `mla_decode`.
    """

    MUTATES = ("outbox",)
    RMS_ULPS = 2  # The kernel also rounds the attention weights.
    CELLS = (
        Cell("the real step", lengths=[1024], heads=96, shard=(0, 8)),
        Cell("lengths around the ends of pages", lengths=_EDGES, heads=96, shard=(3, 8)),
        Cell("no token at all", lengths=[1, 7], heads=96, shard=(7, 8)),
        Cell("long contexts", lengths=[131_075, 70, 40_000], heads=96, shard=(5, 8)),
        Cell("drafts, masked by position", lengths=[8, 67, 1030], heads=96, each=8, shard=(2, 8)),
        Cell("short appends, and then drafts", heads=48, shard=(1, 4), **_RAGGED),
        Cell("a narrow tile", lengths=_EDGES, heads=12, shard=(1, 2)),
        Cell("a narrow tile of eighths", lengths=[2, 30_001], heads=8, each=2, shard=(1, 8)),
        Cell("16 ranks", lengths=[*_EDGES, 70_001], heads=16, shard=(9, 16)),
        Cell("32 ranks", lengths=[*_EDGES, 70_001], heads=96, shard=(31, 32)),
        Cell("Blackwell's form", heads=48, shard=(6, 8), portable=True, **_RAGGED),
        Cell("FP8", lengths=[*_EDGES, 70_001], heads=96, shard=(4, 8), fp8=True),
        Cell("FP8, on 16 ranks", heads=32, shard=(15, 16), fp8=True, **_RAGGED),
        Cell("FP8, in a narrow tile", lengths=_EDGES, heads=12, shard=(0, 2), fp8=True),
    )

    def launch(
        self, absorbed: Tensor, q_pe: Tensor, scale: float, cache: MlaCache, page_table: Tensor,
        kv_lens: Tensor, contexts: tuple[int, ...], shard: TokenShard, outbox: Outbox,
        portable: bool = False,
    ) -> None:  # fmt: skip
        paging = cache, page_table, kv_lens, contexts, shard
        sums, lse = attend_splits(absorbed, q_pe, scale, *paging, portable)
        run_cuda(
            "mla_scatter", sums.device, sums, lse, kv_lens, contexts, tuple(shard),
            *absorbed.shape[:2], outbox.rows[0], outbox.offsets, multiprocessors(sums.device),
        )  # fmt: skip

    def reference(
        self, absorbed: Tensor, q_pe: Tensor, scale: float, cache: MlaCache, page_table: Tensor,
        kv_lens: Tensor, contexts: tuple[int, ...], shard: TokenShard, outbox: Outbox,
        portable: bool = False,
    ) -> None:  # fmt: skip
        queries, parts = scale * torch.cat([absorbed, q_pe], -1).float(), []
        each = row_slices(new_tokens(contexts, len(kv_lens), len(queries)))
        for rows, pages, length in zip(each, page_table, kv_lens.tolist(), strict=True):
            order = torch.arange(pages_for(length) * TOKENS_PER_PAGE, device=pages.device)
            positions = shard.of(order.view(-1, TOKENS_PER_PAGE))
            held = cache.pages[pages[: len(positions)].long() + cache.page_offset].float()
            keys = held[:, : positions.shape[1]][positions < length]
            own = order[length - (rows.stop - rows.start) : length, None, None]
            scores = (queries[rows] @ keys.T).masked_fill_(
                positions[positions < length] > own, -torch.inf
            )
            lse = scores.logsumexp(-1, keepdim=True)
            latents = (scores - lse).exp_().nan_to_num_(0) @ keys[:, : absorbed.shape[2]]
            parts.append(with_lse(latents, lse / math.log(2), absorbed.dtype))
        outbox.put(torch.cat(parts).flatten(1))

    def is_valid(
        self, absorbed: Tensor, q_pe: Tensor, scale: float, cache: MlaCache, page_table: Tensor,
        kv_lens: Tensor, contexts: tuple[int, ...], shard: TokenShard, outbox: Outbox,
        portable: bool = False,
    ) -> None:  # fmt: skip
        require(outbox.scatter or len(outbox.rows) == 1, "a head's row goes to one peer")
        require_paged(cache, page_table, kv_lens, contexts, len(absorbed))

    def example(
        self, draw: RandomInputs, lengths: list[int], heads: int, shard: tuple[int, int],
        each: int = 1, contexts: tuple[int, ...] = (), fp8: bool = False, portable: bool = False,
    ) -> dict[str, Any]:  # fmt: skip
        tokens, own = sum(contexts) + each * (len(lengths) - len(contexts)), TokenShard(*shard)
        # Sharp softmaxes keep the latents as large as the lse, which shares their tolerance.
        queries = draw.normal(tokens, heads, 576, std=2)
        width = heads // own.ranks * (512 + LSE_COLUMNS)
        return {
            "absorbed": queries[..., :512],
            "q_pe": queries[..., 512:],
            "scale": 192**-0.5,
            **example_paging(draw, lengths, fp8, own),
            "contexts": contexts,
            "shard": own,
            "outbox": example_outbox(queries, own.ranks, width, scatter=True),
            "portable": portable,
        }


mla_partial = MlaPartial()
