"""This rank's part of the routed experts' weighted sum, from packed MXFP4."""

from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.config.environment import pdl
from kimi_k3_vl.ops.comm.lamport import Outbox, example_outbox, share_of
from kimi_k3_vl.ops.core.build import Kernel
from kimi_k3_vl.ops.core.launch import multiprocessors, run, run_cuda
from kimi_k3_vl.ops.core.maths import situ_of
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require
from kimi_k3_vl.ops.moe.mxfp4 import Experts, to_blocks
from kimi_k3_vl.ops.moe.select_experts import GROUP, Routing, select_experts

_DECODED_BYTES = {"cpu": 1 << 19, "cuda": 1 << 27}  # packed bytes that a reference unpacks at once


class RoutedExperts(Op):
    """Sends Σ weight · down(SiTU(gate(latent), up(latent))) over the local experts to `outbox`."""

    MUTATES = ("outbox",)
    # The kernel rounds the activation after weighting it and the reference before, which moves
    # every term by up to half an ulp; a wide step also rounds each expert's output.
    ULPS, RMS_ULPS = 4, 2
    CELLS = (
        Cell("16 thin experts", tokens=1, width=192, count=896, local=range(896)),
        Cell("a small step of thin experts", tokens=8, width=192, count=896, local=range(896)),
        Cell("a wide step of thin experts", tokens=64, width=192, count=896, local=range(896)),
        Cell("one token in an expert group", tokens=1, width=768, count=896, local=range(224)),
        Cell("a small step in a group", tokens=7, width=768, count=896, local=range(672, 896)),
        Cell("a wide step in a group", tokens=9, width=768, count=896, local=range(224, 448)),
        Cell("hardly any local expert", tokens=1, width=32, count=896, local=range(1), latent=128),
        Cell("full groups", tokens=60, width=224, count=32, local=range(8, 16), latent=1920),
        Cell("padding", tokens=32, width=192, count=896, real=19),
    )

    def launch(
        self, routing: Routing, weights: Experts, clamps: tuple[float, float], outbox: Outbox
    ) -> None:
        (tokens, top_k), latent, device = routing.ids.shape, routing.latent.shape[1], routing.device
        width, blocks = 8 * weights.gate_up.shape[1], multiprocessors(device)
        plan = routing.group_experts, routing.group_pairs
        hidden = routing.latent.new_empty(len(routing.group_pairs), GROUP, width)
        shape = {"latent": latent, "width": width, "exclusive_sm": tokens > GROUP, "pdl": pdl()}
        run(
            Kernel.of("experts_up", top_k=top_k, **shape), device, routing.latent, routing.weights,
            *plan, weights.gate_up, hidden, *clamps, blocks,
        )  # fmt: skip
        peers = len(outbox.rows) if tokens <= GROUP else 0
        down = Kernel.of("experts_down", peers=peers, **shape)
        if peers:
            run(down, device, hidden, *plan, weights.down, outbox.rows[0], outbox.offsets, tokens)
            return
        each = hidden.new_empty(tokens, top_k, latent)
        run(down, device, hidden, *plan, weights.down, each.flatten(0, 1), None, blocks)
        run_cuda(
            "push", device, each, 0, routing.ids, routing.local.start, len(routing.local),
            outbox.rows[0], outbox.offsets, outbox.scatter,
        )  # fmt: skip

    def reference(
        self, routing: Routing, weights: Experts, clamps: tuple[float, float], outbox: Outbox
    ) -> None:
        outbox.put(weighted_sum(routing, weights, clamps))

    def is_valid(
        self, routing: Routing, weights: Experts, clamps: tuple[float, float], outbox: Outbox
    ) -> None:
        tokens = len(routing.ids)
        require(len(routing.group_pairs), "a routing of so many tokens has no groups")
        require(tokens <= len(outbox.rows[0]), "the outbox has too few rows")
        require(tokens > GROUP or not outbox.scatter, "a small step cannot scatter")
        require(len(routing.local) == len(weights.down), "the routing is for other experts")
        require(not (routing.latent.abs() >= 2**27).any(), "the latent overflows its prescale")

    def example(self, draw: RandomInputs, **shape: Any) -> dict[str, Any]:
        given = example_experts(draw, **shape)
        latent = given["routing"].latent
        wide = len(latent) > GROUP
        width = share_of(latent.shape[1], 16) if wide else latent.shape[1]
        return given | {"outbox": example_outbox(latent, 16, width, scatter=wide)}


def weighted_sum(routing: Routing, weights: Experts, clamps: tuple[float, float]) -> Tensor:
    latent = routing.latent.flatten(1)[:, : routing.router.latent_size]
    ids = routing.ids - routing.local.start
    total = torch.zeros_like(latent, dtype=torch.float32)
    used = ids[(ids >= 0) & (ids < len(routing.local))].unique()
    at_once = max(1, _DECODED_BYTES[latent.device.type] // weights.gate_up[0].numel())
    for experts in used.split(at_once) if len(used) else ():
        chosen = ids == experts[:, None, None]  # [experts, tokens, top_k]
        routed, weight = chosen.any(-1), routing.weights.where(chosen, 0).sum(-1)
        # Each expert takes its own tokens first, and then enough others to fill the batch.
        tokens = routed.byte().argsort(1, descending=True)[:, : int(routed.sum(1).max())]
        gate_up, down = weights.matrices(experts)
        gate, up = (latent[tokens].float()[:, None] @ gate_up.mT).unbind(1)
        each = situ_of(gate, up, clamps).to(latent.dtype).float() @ down.mT
        own = routed.gather(1, tokens)
        total.index_add_(0, tokens[own], (each * weight.gather(1, tokens)[..., None])[own])
    return total.to(latent.dtype)


def example_experts(
    draw: RandomInputs,
    tokens: int,
    width: int,
    count: int,
    local: range | None = None,
    latent: int = 3584,
    **choice: int,
) -> dict[str, Any]:
    def blocks(*shape: int) -> Tensor:
        *rows, columns = shape
        return to_blocks(
            draw.integers(0, 256, *rows, columns // 2, dtype=torch.uint8),
            draw.integers(119, 124, *rows, columns // 32, dtype=torch.uint8),
        )

    given = select_experts.example(
        draw, tokens, experts=count, latent=latent, local=local, **choice
    )
    routing = (
        select_experts.launch(**given)
        if draw.device.type == "meta"
        else select_experts.reference(**given)
    )
    held = len(routing.local)
    weights = Experts.from_blocks(blocks(held, 2, width, latent), blocks(held, latent, width))
    return {"routing": routing, "weights": weights, "clamps": (4.0, 25.0)}


experts = RoutedExperts()
