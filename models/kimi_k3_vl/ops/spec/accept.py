"""How many of a request's verified rows stand."""

from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.ops.core.launch import run_cuda
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require


class Accept(Op):
    """`ids` [requests, rows] are a bonus token at position `starts` and its drafts, and `chosen` is
    the target's token after each. Rows are kept up to the first draft that differs, and with a
    `period`, not past a length that is a multiple of it.

    Returns int32 [3, requests]: the next bonus token, the rows dropped, and the rows kept.
    """

    CELLS = (
        Cell("the real step", requests=1, rows=8),
        Cell("every count of seven drafts", requests=8, rows=8),
        Cell("every count of eight drafts", requests=9, rows=9),
        Cell("six drafts, around a page's end", requests=8, rows=7, period=64),
        Cell("the most drafts", requests=64, rows=16, period=64),
    )

    def launch(self, ids: Tensor, chosen: Tensor, starts: Tensor, period: int = 0) -> Tensor:
        out = ids.new_empty(3, len(ids))
        run_cuda("accept", out.device, ids, chosen, starts, period, out)
        return out

    def reference(self, ids: Tensor, chosen: Tensor, starts: Tensor, period: int = 0) -> Tensor:
        kept = 1 + (ids[:, 1:] == chosen[:, :-1]).cumprod(1).sum(1)
        if period:
            kept = kept.minimum(period - starts % period)
        bonus_tokens = chosen.gather(1, kept[:, None] - 1)[:, 0]
        return torch.stack([bonus_tokens, ids.shape[1] - kept, kept]).int()

    def is_valid(self, ids: Tensor, chosen: Tensor, starts: Tensor, period: int = 0) -> None:
        require(period >= 0 and (starts >= 0).all(), "a length is negative")

    def example(
        self, draw: RandomInputs, requests: int, rows: int, period: int = 0
    ) -> dict[str, Any]:
        """Request i has its draft i + 1 wrong, and those after it right again."""
        chosen = draw.integers(0, 163840, requests, rows, dtype=torch.int32)
        order = torch.arange(max(requests, rows), device=draw.device)
        wrong = order[:requests, None] % rows + 1 == order[:rows]
        return {
            "ids": chosen.roll(1, 1) + wrong,
            "chosen": chosen,
            "starts": draw.integers(56, 66, requests, dtype=torch.int32),
            "period": period,
        }


accept = Accept()
