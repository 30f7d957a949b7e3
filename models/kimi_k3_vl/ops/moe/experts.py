"""This rank's part of the routed experts' weighted sum, from packed MXFP4."""

import functools
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.config.environment import pdl
from kimi_k3_vl.config.thresholds import (
    MAX_FUSED_PUSH_TOKENS,
    MAX_SHARED_SM_CHANNELS,
    MAX_SHARED_SM_TOKENS,
    MAX_WIDE_TOKENS,
)
from kimi_k3_vl.ops.comm.lamport import Outbox, example_outbox, share_of
from kimi_k3_vl.ops.core.build import Kernel
from kimi_k3_vl.ops.core.launch import multiprocessors, run, run_cuda
from kimi_k3_vl.ops.core.maths import situ_of
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require
from kimi_k3_vl.ops.moe.mxfp4 import Experts, to_blocks
from kimi_k3_vl.ops.moe.select_experts import GROUP, Routing, select_experts

# A reference unpacks this many packed bytes at once.
_DECODED_BYTES = {"cpu": 1 << 19, "cuda": 1 << 27}
_THIN, _GROUPED = {"width": 192, "count": 896}, {"width": 768, "count": 896}
_EIGHTH = {"width": 384, "count": 896, "peers": 8}
_FEW = {"width": 224, "count": 32, "local": range(8, 16), "latent": 1920}


class RoutedExperts(Op):
    """Sends Σ weight · down(SiTU(gate(latent), up(latent))) over the local experts to `outbox`."""

    MUTATES = ("outbox",)
    # The kernel rounds the activation after weighting it and the reference before, which moves
    # every term by up to half an ulp; a wide step also rounds each expert's output.
    ULPS, RMS_ULPS = 4, 2
    CELLS = (
        Cell("16 thin experts", tokens=1, **_THIN),
        Cell("a small step of thin experts", tokens=8, **_THIN),
        Cell("two token tiles of thin experts", tokens=16, **_THIN),
        Cell("padding in four token tiles", tokens=32, real=19, scatter=True, **_THIN),
        Cell("a wide step of thin experts", tokens=64, scatter=True, **_THIN),
        Cell("one token in an expert group", tokens=1, local=range(224), **_GROUPED),
        Cell("a small step in a group", tokens=7, local=range(672, 896), **_GROUPED),
        Cell("two token tiles in a group", tokens=9, local=range(224, 448), **_GROUPED),
        Cell("four token tiles in a group", tokens=27, local=range(224), **_GROUPED),
        Cell("the widest step", tokens=MAX_WIDE_TOKENS, local=range(224), scatter=True, **_GROUPED),
        Cell("a small step on 8 ranks", tokens=3, **_EIGHTH),
        Cell("two token tiles on 8 ranks", tokens=12, **_EIGHTH),
        Cell("four token tiles on 8 ranks", tokens=32, scatter=True, **_EIGHTH),
        Cell("a wide step on 8 ranks", tokens=33, **_EIGHTH),
        Cell("hardly any local expert", tokens=1, width=32, count=896, local=range(1), latent=128),
        Cell(
            "a padded scatter of several groups",
            tokens=30,
            peers=13,
            scatter=True,
            **_FEW,
        ),
        Cell("full groups", tokens=60, scatter=True, **_FEW),
    )

    def launch(
        self, routing: Routing, weights: Experts, clamps: tuple[float, float], outbox: Outbox
    ) -> None:
        hidden = routing.empty_hidden(weights)
        run(
            _kernel("experts_up", routing, hidden, len(routing.ids) > MAX_FUSED_PUSH_TOKENS),
            routing.device, routing.latent, routing.weights, routing.group_experts,
            routing.group_pairs, weights.gate_up, hidden, *clamps, multiprocessors(routing.device),
        )  # fmt: skip
        launch_down(routing, hidden, weights, outbox)

    def reference(
        self, routing: Routing, weights: Experts, clamps: tuple[float, float], outbox: Outbox
    ) -> None:
        outbox.put(weighted_sum(routing, weights, clamps))

    def is_valid(
        self, routing: Routing, weights: Experts, clamps: tuple[float, float], outbox: Outbox
    ) -> None:
        require(len(routing.group_pairs), "a routing of so many tokens has no groups")
        require(len(routing.local) == len(weights.down), "the routing is for other experts")
        require(not (routing.latent.abs() >= 2**27).any(), "the latent overflows its prescale")

    def example(
        self, draw: RandomInputs, scatter: bool = False, peers: int = 16, **shape: Any
    ) -> dict[str, Any]:
        given = example_experts(draw, **shape)
        latent = given["routing"].latent
        width = share_of(latent.shape[1], peers) if scatter else latent.shape[1]
        return given | {"outbox": example_outbox(latent, peers, width, scatter)}


def launch_down(routing: Routing, hidden: Tensor, weights: Experts, outbox: Outbox) -> None:
    """Multiplies the activations by the down matrices, and pushes each token's sum."""
    (tokens, top_k), latent, device = routing.ids.shape, routing.latent.shape[1], routing.device
    room = outbox.width * (len(outbox.rows) if outbox.scatter else 1)
    require(latent <= room and tokens <= len(outbox.rows[0]), "the rows do not fit the outbox")
    channels = top_k * hidden.shape[2] * len(routing.local) / len(routing.router.bias)
    most_shared = MAX_SHARED_SM_TOKENS if channels <= MAX_SHARED_SM_CHANNELS else GROUP
    down = functools.partial(_kernel, "experts_down", routing, hidden, tokens > most_shared)
    inputs = hidden, routing.group_experts, routing.group_pairs, weights.down
    if tokens <= MAX_FUSED_PUSH_TOKENS:
        tiles = next(n for n in (1, 2, 4) if tokens <= GROUP * n)
        kernel = down(peers=len(outbox.rows), token_tiles=tiles)
        share = outbox.width if outbox.scatter else 0
        run(kernel, device, *inputs, outbox.rows[0], outbox.offsets, tokens, share)
        return
    each, blocks = hidden.new_empty(tokens, top_k, latent), multiprocessors(device)
    run(down(peers=0, token_tiles=1), device, *inputs, each.flatten(0, 1), None, blocks, 0)
    run_cuda(
        "push", device, each, 0, routing.ids, routing.local.start, len(routing.local),
        outbox.rows[0], outbox.offsets, outbox.scatter,
    )  # fmt: skip


def _kernel(name: str, routing: Routing, hidden: Tensor, exclusive_sm: bool, **more: int) -> Kernel:
    return Kernel.of(
        name, latent=routing.latent.shape[1], width=hidden.shape[2], top_k=routing.ids.shape[1],
        pdl=pdl(), exclusive_sm=exclusive_sm, **more,
    )  # fmt: skip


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


def example_weights(draw: RandomInputs, count: int, width: int, latent: int) -> Experts:
    def blocks(*shape: int) -> Tensor:
        *rows, columns = shape
        return to_blocks(
            draw.integers(0, 256, *rows, columns // 2, dtype=torch.uint8),
            draw.integers(119, 124, *rows, columns // 32, dtype=torch.uint8),
        )

    return Experts.from_blocks(blocks(count, 2, width, latent), blocks(count, latent, width))


def example_experts(
    draw: RandomInputs,
    tokens: int,
    width: int,
    count: int,
    local: range | None = None,
    latent: int = 3584,
    **choice: int,
) -> dict[str, Any]:
    given = select_experts.example(
        draw, tokens, experts=count, latent=latent, local=local, **choice
    )
    routing = (
        select_experts.launch(**given)
        if draw.device.type == "meta"
        else select_experts.reference(**given)
    )
    weights = example_weights(draw, len(routing.local), width, latent)
    return {"routing": routing, "weights": weights, "clamps": (4.0, 25.0)}


experts = RoutedExperts()
