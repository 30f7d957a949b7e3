"""The drafter's residual update: reduce a sublayer's output, add it, and normalise."""

from typing import Any

from torch import Tensor

from kimi_k3_vl.ops.comm.lamport import Inbox, example_inbox
from kimi_k3_vl.ops.core.launch import run_cuda
from kimi_k3_vl.ops.core.maths import rms_norm
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require


class AddNorm(Op):
    """Adds Σ `inbox` to `residual`, if there is one, and returns the norm of the result."""

    MUTATES = ("residual",)
    CELLS = (
        Cell("the real block", tokens=7, hidden=7168, ranks=16),
        Cell("its context", tokens=8, hidden=7168, ranks=16, residual=False),
        Cell("after a wide all-gather", tokens=64, hidden=7168, ranks=1),
        Cell("the narrowest model's prompt", tokens=300, hidden=128, ranks=1, residual=False),
    )

    def launch(self, inbox: Inbox, residual: Tensor | None, norm: Tensor, eps: float) -> Tensor:
        out = norm.new_empty(len(inbox.parts), len(norm))
        run_cuda("add_norm", out.device, inbox.parts, inbox.timeout_ms, residual, norm, eps, out)
        return out

    def reference(self, inbox: Inbox, residual: Tensor | None, norm: Tensor, eps: float) -> Tensor:
        total = inbox.take_sum()
        return rms_norm(total if residual is None else residual.add_(total), norm, eps)

    def is_valid(self, inbox: Inbox, residual: Tensor | None, norm: Tensor, eps: float) -> None:
        require(eps > 0, "eps must be positive")

    def example(
        self, draw: RandomInputs, tokens: int, hidden: int, ranks: int, residual: bool = True
    ) -> dict[str, Any]:
        return {
            "inbox": example_inbox(draw.normal(tokens, ranks, hidden, std=ranks**-0.5)),
            "residual": draw.normal(tokens, hidden) if residual else None,
            "norm": draw.normal(hidden),
            "eps": 1e-5,
        }


add_norm = AddNorm()
