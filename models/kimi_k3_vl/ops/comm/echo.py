"""Loopback's all-gather of a long step."""

from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.ops.core.launch import run_cuda
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require

_SHIFT_BYTES = 128


class Echo(Op):
    """Writes `x` [rows, width] to each `out[p]`, rolled p times by a little over a row.

    Plain copies would be tokens that choose the same experts, which a real rank never sees.
    Integers are rolled by exactly a row, since their columns may be words of different types.
    """

    MUTATES = ("out",)
    CELLS = (
        Cell("a share of a chunk", rows=64, width=7168, dtype=torch.bfloat16),
        Cell("fewer rows than ranks", rows=5, width=280, dtype=torch.float32),
        Cell("a packed MoE front", rows=65, width=168, dtype=torch.int32),
    )

    def launch(self, x: Tensor, out: Tensor) -> None:
        words, shift = x.flatten().view(torch.int32), _shift_bytes(x) // 4
        run_cuda("echo", x.device, words, out.flatten(1).view(torch.int32), shift)

    def reference(self, x: Tensor, out: Tensor) -> None:
        for peer, part in enumerate(out):
            part.copy_(x.roll(peer * _shift_bytes(x) // x.itemsize))

    def is_valid(self, x: Tensor, out: Tensor) -> None:
        require(out.is_contiguous(), "the output must be contiguous")

    def example(
        self, draw: RandomInputs, rows: int, width: int, dtype: torch.dtype
    ) -> dict[str, Any]:
        out = draw.normal(16, rows, width, dtype=dtype)
        return {"x": draw.normal(rows, width, std=100, dtype=dtype), "out": out}


def _shift_bytes(x: Tensor) -> int:
    return x[0].nbytes + (_SHIFT_BYTES if x.is_floating_point() else 0)


echo = Echo()
