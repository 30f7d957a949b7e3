"""The decode path's MoE: front, experts and tail, with an exchange after each."""

from collections.abc import Callable

from torch import Tensor

from kimi_k3_vl.layers.moe import LatentMoe
from kimi_k3_vl.ops.comm.lamport import Inbox, Outbox
from kimi_k3_vl.ops.moe.experts import experts
from kimi_k3_vl.ops.moe.latent_norm import latent_norm
from kimi_k3_vl.ops.moe.select_experts import select_experts
from kimi_k3_vl.ops.moe.token_experts import token_experts

from .decode_comm import Exchanges
from .decode_gemv import Project

Route = Callable[[LatentMoe, Inbox, Tensor | None, Outbox], None]


def route_one_token(moe: LatentMoe, front: Inbox, real_rows: Tensor | None, outbox: Outbox) -> None:
    """The experts' first kernel makes the router's choice itself, which saves a launch."""
    token_experts(front, moe.router, real_rows, moe.experts, moe.clamps, outbox)


def route_tokens(moe: LatentMoe, front: Inbox, real_rows: Tensor | None, outbox: Outbox) -> None:
    routing = select_experts(front, moe.router, real_rows, prefetch=moe.experts)
    experts(routing, moe.experts, moe.clamps, outbox)


def latent_moe(
    project: Project, exchanges: Exchanges, route: Route, moe: LatentMoe, x: Tensor,
    real_rows: Tensor | None,
) -> None:  # fmt: skip
    shared = project("moe_front", x, moe.in_proj, exchanges.moe_front.outbox, fp32=True)
    route(moe, exchanges.moe_front.gathered(len(x)), real_rows, exchanges.moe_latent.outbox)
    routed = exchanges.moe_latent.to_sum(len(x))
    tail = latent_norm(routed, moe.norm, moe.norm_start, moe.eps, shared, moe.clamps)
    project("moe_tail", tail, moe.out_proj, exchanges.feed_forward.outbox)
