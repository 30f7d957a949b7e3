"""Expanded MLA attention of many tokens a request over the paged cache, with the gate."""

from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.batch import MlaCache
from kimi_k3_vl.config.deployment import EXPANDED_AT_ONCE
from kimi_k3_vl.ops.core.launch import multiprocessors, run_cuda
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require
from kimi_k3_vl.ops.mla.paging import (
    example_paging,
    paged_attention,
    pool_of,
    require_paged,
    row_slices,
)
from kimi_k3_vl.ops.mla.passes import TILE, plan_passes

_STATE_FLOATS = 17 * 4 * 256  # A block of `csrc/mla/mla_flash.cu` saves this many.
_RAGGED = {"contexts": (1, 129, 300, 64, 17), "cached": (0, 63, 2500, 64, 1000), "heads": 6}


class MlaPrefill(Op):
    """Writes [tokens, heads * v_dim] to `out`, for queries `q` [tokens, heads, nope + rope_dim].

    Request i has `contexts[i]` tokens, which follow `cached[i]` others and are in the cache too.
    `k_up` is [heads, kv_rank, nope_dim] and `v_up` [heads, v_dim, kv_rank]. At most `span` tokens
    are expanded at a time. With `portable`, Hopper runs the form that Blackwell always does.

    A caller can merge spans of a context itself. `lse` [tokens, heads] takes the log-sum-exp, and
    without `causal` the keys are only the `cached` ones, which must be whole tiles.
    """

    MUTATES = ("out", "lse")
    RMS_ULPS = 2  # The kernel also rounds the attention weights.
    CELLS = (
        Cell("a fresh prompt", contexts=(1024,), cached=(0,), heads=6),
        Cell("several waves of blocks", contexts=(3001,), cached=(77,), heads=12),
        Cell("an agent's turn, in two passes", contexts=(1000,), cached=(65_600,), heads=6),
        Cell("an append with many splits", contexts=(200,), cached=(20_001,), heads=12),
        Cell("ragged requests in one pass", **_RAGGED),
        Cell("ragged requests in several passes", span=1024, **_RAGGED),
        Cell("passes that early queries do not see", contexts=(900,), cached=(5,), span=256),
        Cell("the most requests of a call", contexts=(3, 70) * 32, cached=(0, 100) * 32),
        Cell("all the heads on one rank", contexts=(130,), cached=(300,), heads=96),
        Cell("Blackwell's form", portable=True, **_RAGGED),
        Cell("FP8", contexts=(300, 5), cached=(9_000, 0), heads=12, fp8=True),
        Cell("FP8, in Blackwell's form", fp8=True, portable=True, **_RAGGED),
        Cell("with the log-sum-exp", lse=True, **_RAGGED),
        Cell("an earlier span", contexts=(300,), cached=(8192,), heads=12, lse=True, causal=False),
        Cell("a short earlier span", contexts=(900,), cached=(128,), lse=True, causal=False),
        Cell("one token", contexts=(1,), cached=(0,)),
    )

    def launch(
        self, q: Tensor, gate: Tensor, k_up: Tensor, v_up: Tensor, scale: float, cache: MlaCache,
        page_table: Tensor, contexts: tuple[int, ...], cached: tuple[int, ...], out: Tensor,
        lse: Tensor | None = None, causal: bool = True, span: int = EXPANDED_AT_ONCE,
        portable: bool = False,
    ) -> None:  # fmt: skip
        heads, device = q.shape[1], q.device
        sms = multiprocessors(device)
        plan = plan_passes(contexts, cached, heads, span, sms, causal)
        expanded = q.new_empty(plan.key_tiles, 4 * heads + 1, TILE, 64)
        states = q.new_empty(plan.blocks, _STATE_FLOATS, dtype=torch.float32)
        for pieces in plan.passes:
            run_cuda(
                "mla_expand", device, k_up, v_up, *pool_of(cache), page_table, pieces, expanded,
                sms, portable,
            )  # fmt: skip
            run_cuda(
                "mla_flash", device, q, scale, pieces, expanded, states, gate, out, lse, portable
            )
            run_cuda("mla_merge", device, pieces, expanded, states, gate, out, lse)

    def reference(
        self, q: Tensor, gate: Tensor, k_up: Tensor, v_up: Tensor, scale: float, cache: MlaCache,
        page_table: Tensor, contexts: tuple[int, ...], cached: tuple[int, ...], out: Tensor,
        lse: Tensor | None = None, causal: bool = True, span: int = EXPANDED_AT_ONCE,
        portable: bool = False,
    ) -> None:  # fmt: skip
        (heads, rank, nope_dim), up = k_up.shape, torch.cat([k_up, v_up.mT], 2).float()

        def expand(rows: Tensor) -> tuple[Tensor, Tensor]:
            both = (rows[:, :rank] @ up).to(q.dtype).float()
            k_pe = rows[:, rank:].expand(heads, -1, -1)
            return torch.cat([both[..., :nope_dim], k_pe], 2), both[..., nope_dim:]

        for rows, pages, before in zip(row_slices(contexts), page_table, cached, strict=True):
            queries = scale * q[rows].float().transpose(0, 1)
            length = before + queries.shape[1] * causal
            values, log_sums = paged_attention(queries, cache, pages, length, expand, causal)
            if lse is not None:
                lse[rows] = log_sums[..., 0].T
            out[rows] = values.transpose(0, 1).flatten(1).to(q.dtype) * gate[rows].sigmoid()

    def is_valid(
        self, q: Tensor, gate: Tensor, k_up: Tensor, v_up: Tensor, scale: float, cache: MlaCache,
        page_table: Tensor, contexts: tuple[int, ...], cached: tuple[int, ...], out: Tensor,
        lse: Tensor | None = None, causal: bool = True, *_: Any, **__: Any,
    ) -> None:  # fmt: skip
        require(sum(contexts) == len(q), "the requests' tokens are not those of the queries")
        require(causal or not any(n % TILE for n in cached), "a span must be whole tiles")
        lengths = page_table.new_tensor(contexts) * causal + page_table.new_tensor(cached)
        new = contexts if causal else [1] * len(contexts)
        require_paged(cache, page_table, lengths, new, sum(new))

    def example(
        self, draw: RandomInputs, contexts: tuple[int, ...], cached: tuple[int, ...],
        heads: int = 1, fp8: bool = False, lse: bool = False, **options: Any,
    ) -> dict[str, Any]:  # fmt: skip
        tokens = sum(contexts)
        paging = example_paging(draw, list(map(sum, zip(contexts, cached, strict=True))), fp8)
        return {
            "q": draw.normal(tokens, heads, 192, std=2),
            "gate": draw.normal(tokens, 8 + heads * 128)[:, 8:],
            "k_up": draw.normal(heads, 512, 128, std=512**-0.5),
            "v_up": draw.matrix(heads, 128, 512),
            "scale": 192**-0.5,
            "cache": paging["cache"],
            "page_table": paging["page_table"],
            "contexts": contexts,
            "cached": cached,
            "out": draw.normal(tokens, heads * 128),
            "lse": draw.normal(tokens, heads, dtype=torch.float32) if lse else None,
            **options,
        }


mla_prefill = MlaPrefill()
