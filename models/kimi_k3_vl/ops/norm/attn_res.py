"""The residual update: reduce a sublayer's output, add it, blend the blocks, and normalise."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.config.thresholds import MAX_WIDE_TOKENS
from kimi_k3_vl.ops.comm.lamport import Inbox, example_inbox
from kimi_k3_vl.ops.core.launch import multiprocessors, run_cuda
from kimi_k3_vl.ops.core.maths import rms_norm, unit
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require


@dataclass(frozen=True)
class Tap:
    """A copy for a drafter: of the blend before its norm, or else of the running sum."""

    out: Tensor  # [tokens, hidden]
    mixture: bool


class AttnRes(Op):
    """Writes `prefix + Σ inbox` to `updated`, which may be `prefix`, and returns the softmax blend
    of `block_residuals` [n, tokens, hidden] and that sum, normalised if there is a `norm`.

    Each row has its own cluster of blocks, or with `persistent` each block loops over rows. With
    a polled inbox, it reads `block_residuals` and `prefix` before its predecessor ends.
    """

    MUTATES = ("updated", "tap")
    CELLS = (
        Cell("the real step's last block", tokens=1, hidden=7168, ranks=16, block_residuals=8),
        Cell("a new block", tokens=8, hidden=7168, ranks=16, block_residuals=1, prefix=False),
        Cell(
            "a tap of the mixture", tokens=8, hidden=7168, ranks=16, block_residuals=2, mixture=True
        ),
        Cell(
            "a tap of the prefix", tokens=16, hidden=256, ranks=1, block_residuals=3, mixture=False
        ),
        Cell("after a wide all-gather", tokens=64, hidden=7168, ranks=1, block_residuals=4),
        Cell("more sources than a pass holds", tokens=3, hidden=128, ranks=32, block_residuals=11),
        Cell("the widest row", tokens=2, hidden=16384, ranks=3, block_residuals=2),
        Cell("the blend alone", tokens=33, hidden=512, ranks=1, block_residuals=2, norm=False),
        Cell("persistent", tokens=500, hidden=7168, ranks=1, block_residuals=8, persistent=True),
        Cell(
            "persistent, on a ragged row", tokens=9, hidden=1160, ranks=1, block_residuals=1,
            prefix=False, mixture=False, persistent=True,
        ),
        Cell(
            "persistent, on the widest row", tokens=140, hidden=16384, ranks=1, block_residuals=3,
            norm=False, mixture=True, persistent=True,
        ),
    )  # fmt: skip

    def launch(
        self, inbox: Inbox, prefix: Tensor | None, block_residuals: Tensor, query: Tensor,
        norm: Tensor | None, eps: float, updated: Tensor | None, persistent: bool = False,
        tap: Tap | None = None,
    ) -> Tensor:  # fmt: skip
        out = block_residuals.new_empty(block_residuals.shape[1:])
        blocks = multiprocessors(out.device) if persistent else 0
        run_cuda(
            "attn_res", out.device, inbox.parts, inbox.timeout_ms, prefix, block_residuals, query,
            norm, eps, updated, out, tap and tap.out, bool(tap and tap.mixture), blocks,
        )  # fmt: skip
        return out

    def reference(
        self, inbox: Inbox, prefix: Tensor | None, block_residuals: Tensor, query: Tensor,
        norm: Tensor | None, eps: float, updated: Tensor | None, persistent: bool = False,
        tap: Tap | None = None,
    ) -> Tensor:  # fmt: skip
        total = inbox.take_sum() if prefix is None else prefix + inbox.take_sum()
        if updated is not None:
            updated.copy_(total)
        sources = torch.cat([block_residuals, total[None]]).float()
        weights = (unit(sources, eps) * query).sum(-1, keepdim=True).softmax(0)
        blend = (weights * sources).sum(0).to(total.dtype)
        if tap:
            tap.out.copy_(blend if tap.mixture else total)
        return blend if norm is None else rms_norm(blend, norm, eps)

    def is_valid(
        self, inbox: Inbox, prefix: Tensor | None, block_residuals: Tensor, *_: Any, **__: Any
    ) -> None:
        require(len(block_residuals), "there must be a block residual: the embedding is the first")

    def example(
        self, draw: RandomInputs, tokens: int, hidden: int, ranks: int, block_residuals: int,
        prefix: bool = True, norm: bool = True, persistent: bool = False,
        mixture: bool | None = None,
    ) -> dict[str, Any]:  # fmt: skip
        parts = draw.normal(tokens, ranks, hidden, std=ranks**-0.5)
        return {
            "inbox": example_inbox(parts, polled=norm and tokens <= MAX_WIDE_TOKENS),
            "prefix": draw.normal(tokens, hidden) if prefix else None,
            "block_residuals": draw.normal(block_residuals, tokens, hidden),
            "query": draw.normal(hidden, std=hidden**-0.5, dtype=torch.float32),
            "norm": draw.normal(hidden) if norm else None,
            "eps": 1e-5,
            "updated": draw.normal(tokens, hidden),
            "persistent": persistent,
            "tap": None if mixture is None else Tap(draw.normal(tokens, 2, hidden)[:, 1], mixture),
        }


attn_res = AttnRes()
