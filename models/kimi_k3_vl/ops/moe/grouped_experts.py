"""This rank's part of the routed experts' weighted sum, for many tokens."""

from typing import Any

from torch import Tensor

from kimi_k3_vl.config.thresholds import MAX_WIDE_TOKENS
from kimi_k3_vl.ops.core.launch import multiprocessors, run_cuda
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require
from kimi_k3_vl.ops.moe.experts import example_experts, weighted_sum
from kimi_k3_vl.ops.moe.mxfp4 import Experts
from kimi_k3_vl.ops.moe.select_experts import Routing

_LONGEST_RUN = 96  # This is `kPairs` of `csrc/moe/grouped_gemm.cu`.
_FEWEST = MAX_WIDE_TOKENS + 1
_SMALL = {"width": 224, "count": 32, "local": range(8, 16), "latent": 1920}
_FEW_PAIRS = _SMALL | {"count": 64}


class GroupedExperts(Op):
    """Writes to `out` what `experts` sends, by a grouped GEMM over the same packed weights.

    With `portable`, Hopper runs the `mma.sync` form that Blackwell always does. The kernels take
    block scales up to 2^27.
    """

    MUTATES = ("out",)
    ULPS, RMS_ULPS = 4, 2  # Each expert's output is rounded before it is weighted.
    CELLS = (
        Cell("the fewest tokens, on thin experts", tokens=_FEWEST, width=192, count=896),
        Cell("a short chunk in a group", tokens=1024, width=768, count=896, local=range(224, 448)),
        Cell(
            "the widest runs, on thin experts", tokens=2500, width=192, count=448, local=range(96)
        ),
        Cell("several runs an expert, and half a stage", tokens=700, **_SMALL),
        Cell("Blackwell's form", tokens=700, portable=True, **_SMALL),
        Cell("Blackwell's form, on few pairs", tokens=140, portable=True, **_FEW_PAIRS),
        Cell("one local expert", tokens=_FEWEST, width=32, count=896, local=range(1), latent=128),
    )

    def launch(
        self, routing: Routing, weights: Experts, clamps: tuple[float, float], out: Tensor,
        portable: bool = False,
    ) -> None:  # fmt: skip
        ids, local, device = routing.ids, routing.local, routing.device
        counts, pairs = routing.router.counts, ids.new_empty(len(local), len(ids))
        runs = ids.new_empty(1 + len(local) + ids.numel() // _LONGEST_RUN, 4)
        # Down begins before gate and up has ended, so `each` must not reuse what that reads.
        hidden = out.new_empty(ids.numel(), 8 * weights.gate_up.shape[1])
        each = out.new_empty(ids.numel(), out.shape[1])
        # Until the sum, `out` holds the latent in the order that the product reads.
        run_cuda("grouped_sort", device, routing.latent, ids, local.start, counts, pairs, out)
        run_cuda("grouped_plan", device, counts, _LONGEST_RUN, runs)
        for x, matrix, y in ((out, weights.gate_up, hidden), (hidden, weights.down, each)):
            run_cuda(
                "grouped_gemm", device, y is hidden, x, matrix, runs, pairs, *clamps, y,
                multiprocessors(device), portable,
            )  # fmt: skip
        each = each.unflatten(0, ids.shape)
        run_cuda("grouped_sum", device, each, ids, routing.weights, local.start, len(local), out)

    def reference(
        self, routing: Routing, weights: Experts, clamps: tuple[float, float], out: Tensor,
        portable: bool = False,
    ) -> None:  # fmt: skip
        out.copy_(weighted_sum(routing, weights, clamps))

    def is_valid(self, routing: Routing, weights: Experts, *_: Any, **__: Any) -> None:
        require(len(routing.ids) >= _FEWEST, "a routing of so few tokens is for `experts`")
        require(len(routing.local) == len(weights.down), "the routing is for other experts")
        require(not routing.router.counts.any(), "another launch is using the experts' counts")

    def example(self, draw: RandomInputs, portable: bool = False, **shape: Any) -> dict[str, Any]:
        given = example_experts(draw, **shape)
        out = draw.normal(shape["tokens"], given["routing"].router.latent_size)
        return given | {"out": out, "portable": portable}


grouped_experts = GroupedExperts()
