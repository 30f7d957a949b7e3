"""The dense MLP's activation."""

from typing import Any

from torch import Tensor

from kimi_k3_vl.ops.core.launch import run_cuda
from kimi_k3_vl.ops.core.maths import situ_of
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require


class Situ(Op):
    """SiTU of the two halves of `gate_up` [tokens, 2 * width]."""

    CELLS = (
        Cell("the real dense MLP", tokens=8, width=2112),
        Cell("the narrowest slice, in a prefill", tokens=300, width=8),
    )

    def launch(self, gate_up: Tensor, clamps: tuple[float, float]) -> Tensor:
        out = gate_up.new_empty(len(gate_up), gate_up.shape[1] // 2)
        run_cuda("situ", out.device, gate_up, *clamps, out)
        return out

    def reference(self, gate_up: Tensor, clamps: tuple[float, float]) -> Tensor:
        gate, up = gate_up.chunk(2, 1)
        return situ_of(gate, up, clamps).to(gate_up.dtype)

    def is_valid(self, gate_up: Tensor, clamps: tuple[float, float]) -> None:
        require(min(clamps) > 0, "SiTU's clamps must be positive")

    def example(self, draw: RandomInputs, tokens: int, width: int) -> dict[str, Any]:
        return {"gate_up": draw.normal(tokens, 2 * width, std=12), "clamps": (4.0, 25.0)}


situ = Situ()
