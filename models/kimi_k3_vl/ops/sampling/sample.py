"""Drawing a token from each row of logits, after min-p, top-k and top-p."""

from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.ops.core.launch import run_cuda
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require

_BEST_WEIGHT = 2.0**40

# The cells' rows take these in turn: the temperature, top-k, top-p and min-p.
_EXAMPLES = (
    (1, 2**31, 0.95, 0),
    (1, 2**31, 1, 0),
    (1, 1, 1, 0),
    (0.6, 50, 0.9, 0),
    (1.5, 5000, 1, 0),
    (1, 2**31, 1, 0.05),
    (0.8, 2**31, 0, 0),
    (2, 40000, 0.99, 0.001),
    (1e-5, 2**31, 0.5, 0),
    (1e30, 3, 1, 0),
)


class Sample(Op):
    """Inverts the cumulative distribution that is left after min-p, top-k and then top-p.

    `logits` is fp32 [rows, vocabulary]. `settings` is fp64 [rows, 5]: the temperature, top-k,
    top-p, min-p, and a uniform number. The result is int64 [rows].

    A row that top-k or top-p cuts is summed from its best logit down, with ties by lowest id, and
    any other in the order of its ids. Weights are whole multiples of 2^-40 of the best token's. A
    NaN has no weight, and a row with no weight at all gives id 0.
    """

    CELLS = (
        Cell("one request", rows=1, size=163840),
        Cell("a full batch", rows=64, size=163840),
        Cell("nearly equal logits", rows=10, size=163840, std=0.01),
        Cell("more ties than a block has threads", rows=20, size=163840, grain=2),
        Cell("equal logits", rows=10, size=163840, std=0),
        Cell("rows that are masked or not finite", rows=20, size=163840, masked=True),
        Cell("a small and odd vocabulary", rows=200, size=37),
        Cell("the largest vocabulary", rows=10, size=2**19),
    )

    def launch(self, logits: Tensor, settings: Tensor) -> Tensor:
        tokens = logits.new_empty(len(logits), dtype=torch.int64)
        run_cuda("sample", logits.device, logits, settings, tokens)
        return tokens

    def reference(self, logits: Tensor, settings: Tensor) -> Tensor:
        size = logits.shape[1]
        temperature, top_k, top_p, min_p, uniform = settings.T[..., None]
        logits = logits.float().masked_fill(logits.isnan(), -torch.inf)
        gaps = (logits.amax(1, keepdim=True) - logits).abs()
        ratios = (-gaps * (1 / temperature).float()).exp()
        weights = (ratios.where(ratios >= min_p.float(), 0) * _BEST_WEIGHT).long()
        order = gaps.where((top_k < size) | (top_p < 1), 0).argsort(stable=True)
        sums = weights.gather(1, order).cumsum(1)

        def reaching(target: Tensor, total: Tensor) -> Tensor:
            return torch.searchsorted(sums, target.long().clamp(min=1).minimum(total))

        total = sums.gather(1, top_k.clamp(max=size).long() - 1)
        total = sums.gather(1, reaching((top_p * total).ceil(), total)).where(top_p < 1, total)
        drawn = order.gather(1, reaching((uniform * total).long() + 1, total))
        return drawn.where(total > 0, 0)[:, 0]

    def is_valid(self, logits: Tensor, settings: Tensor) -> None:
        require((settings[:, 0] > 0).all(), "a temperature must be positive")
        require((settings[:, 1] >= 1).all(), "top-k must keep a token")
        shares = settings[:, 2:]
        require(((shares >= 0) & (shares <= 1)).all(), "top-p, min-p and a draw lie in [0, 1]")

    def example(
        self, draw: RandomInputs, rows: int, size: int, std: float = 3, grain: float = 0,
        masked: bool = False,
    ) -> dict[str, Any]:  # fmt: skip
        logits = draw.normal(rows, 2, size, std=std, dtype=torch.float32)[:, 1]
        if grain:
            logits = (logits / grain).round() * grain
        if masked:
            logits.masked_fill_(draw.normal(rows, size) < 3, -torch.inf)
            logits[10, 5], logits[11, 7], logits[12] = torch.nan, torch.inf, -torch.inf
        chosen = [_EXAMPLES[row % len(_EXAMPLES)] for row in range(rows)]
        settings = torch.tensor(chosen, dtype=torch.float64, device=draw.device)
        uniforms = draw.integers(0, 2**53, rows, 1, dtype=torch.int64).double() / 2**53
        return {"logits": logits, "settings": torch.cat([settings, uniforms], 1)}


sample = Sample()
