"""A single token's routed experts, from the gathered front to the push, in two launches."""

from typing import Any

from torch import Tensor

from kimi_k3_vl.ops.comm.lamport import Inbox, Outbox, example_outbox
from kimi_k3_vl.ops.core.launch import multiprocessors, run_cuda
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require
from kimi_k3_vl.ops.moe.experts import example_weights, experts, launch_down
from kimi_k3_vl.ops.moe.mxfp4 import Experts
from kimi_k3_vl.ops.moe.select_experts import Router, Routing, select_experts


class TokenExperts(Op):
    """`select_experts` and then `experts`, for one token.

    With more tokens, grouping their choices needs a launch of its own. With one, each block of the
    experts' first kernel makes the choice itself, and keeps the latent in shared memory. So only
    the choice of the returned routing is set.
    """

    MUTATES = experts.MUTATES
    ULPS, RMS_ULPS = experts.ULPS, experts.RMS_ULPS
    CELLS = (
        Cell("16 thin experts", width=192),
        Cell("an expert group", width=768, local=range(448, 672)),
        Cell("8 ranks", width=384, ranks=8),
        Cell("hardly any local expert", width=32, local=range(1), latent=128),
        Cell("padding", width=64, experts=32, latent=256, real=0),
        Cell("padded slices", width=224, experts=20, top_k=3, local=range(1, 20), latent=1920),
        Cell("many tiles, on one rank", width=1024, experts=40, top_k=32, latent=640, ranks=1),
        Cell("the widest latent", width=96, experts=32, latent=16384),
        Cell("all scores tied", width=64, experts=64, latent=512, spread=0),
    )

    def launch(
        self, inbox: Inbox, router: Router, real_rows: Tensor | None, weights: Experts,
        clamps: tuple[float, float], outbox: Outbox,
    ) -> Routing:  # fmt: skip
        out = Routing.empty(inbox.parts, router)
        hidden = out.empty_hidden(weights)
        run_cuda(
            "select_and_up", inbox.device, inbox.parts, inbox.timeout_ms, router.bias, router.scale,
            router.local.start, len(router.local), real_rows, router.arrivals, out.latent, out.ids,
            out.weights, out.group_experts, out.group_pairs, weights.gate_up, *clamps, hidden,
            multiprocessors(inbox.device),
        )  # fmt: skip
        launch_down(out, hidden, weights, outbox)
        return out

    def reference(
        self, inbox: Inbox, router: Router, real_rows: Tensor | None, weights: Experts,
        clamps: tuple[float, float], outbox: Outbox,
    ) -> Routing:  # fmt: skip
        routing = select_experts.reference(inbox, router, real_rows)
        experts.reference(routing, weights, clamps, outbox)
        return routing

    def is_valid(
        self, inbox: Inbox, router: Router, real_rows: Tensor | None, weights: Experts, *_: Any,
        **__: Any,
    ) -> None:  # fmt: skip
        select_experts.is_valid(inbox, router)
        require(len(inbox.parts) == 1, "it takes one token")
        require(not (inbox.parts.abs() >= 2**27).any(), "the latent overflows its prescale")

    def compare(self, got: Routing, want: Routing) -> None:
        super().compare(got.ids, want.ids)
        super().compare(got.weights, want.weights)

    def example(self, draw: RandomInputs, width: int, **choice: Any) -> dict[str, Any]:
        given = select_experts.example(draw, 1, **choice)
        router, ranks = given["router"], given["inbox"].parts.shape[1]
        return {name: given[name] for name in ("inbox", "router", "real_rows")} | {
            "weights": example_weights(draw, len(router.local), width, router.latent_size),
            "clamps": (4.0, 25.0),
            "outbox": example_outbox(draw.normal(1, 1), ranks, router.latent_size),
        }


token_experts = TokenExperts()
