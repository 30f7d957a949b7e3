"""The MoE's front: gather the latent and the logits, choose experts, and plan this rank's work."""

import collections
import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.config.environment import switch
from kimi_k3_vl.config.thresholds import MAX_FUSED_PUSH_TOKENS, MAX_WIDE_TOKENS
from kimi_k3_vl.ops.comm.lamport import Inbox, example_inbox, share_of
from kimi_k3_vl.ops.core.launch import multiprocessors, run_cuda
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require
from kimi_k3_vl.ops.moe.mxfp4 import UNIT_BYTES, Experts
from kimi_k3_vl.ops.moe.pack_front import pack_front

GROUP = 8  # This many tokens share one pass over an expert's weights, as the columns of an mma.
# Memory can deliver about a MiB a token, within these bounds, between the choice and the first copy
# of `experts_up`, since more tokens take longer to group.
_FEWEST_PREFETCHED_MIB, _MOST_PREFETCHED_MIB = 8, 32


@dataclass(frozen=True)
class Router:
    bias: Tensor  # float32 [experts]; it steers the choice, not the weights
    top_k: int
    scale: float
    latent_size: int
    local: range  # this rank's experts
    dtype: torch.dtype  # of activations
    # Both workspaces are int32, and zero between launches.
    arrivals: Tensor  # [1 + MAX_WIDE_TOKENS]: counts blocks, so that the last one knows itself
    counts: Tensor  # [local experts]: counts each one's pairs, in `grouped_experts`


@dataclass(frozen=True)
class Routing:
    """A pair is `token * top_k + choice`. A group is up to 8 pairs of one local expert; in a step
    of at most 8 tokens a pair's column is its token. Only kernels read the groups.

    A long step gets no groups, since `grouped_experts` sorts its pairs, and its latent is not
    copied: it stays in the ranks' shares, as [tokens, ranks, share].
    """

    router: Router
    latent: Tensor  # [tokens, latent]
    ids: Tensor  # int32 [tokens, top_k], best first
    weights: Tensor  # float32 [tokens, top_k]
    group_experts: Tensor  # int32 [1 + max groups]: the count, then each one's local expert
    group_pairs: Tensor  # int32 [max groups, 8]: a pair, or -1

    @property
    def device(self) -> torch.device:
        return self.latent.device

    @property
    def local(self) -> range:
        return self.router.local

    def empty_hidden(self, weights: Experts) -> Tensor:
        """Room for the activation of each column of each group."""
        return self.latent.new_empty(len(self.group_pairs), GROUP, 8 * weights.gate_up.shape[1])

    @classmethod
    def empty(cls, shares: Tensor, router: Router) -> "Routing":
        tokens, experts, integers = len(shares), len(router.local), router.arrivals.new_empty
        pairs, latent, groups = tokens * router.top_k, shares, 0
        if tokens <= MAX_WIDE_TOKENS:
            latent = shares.new_empty(tokens, router.latent_size, dtype=router.dtype)
            groups = min(pairs, experts + (pairs // GROUP if tokens > GROUP else 0))
        return cls(
            router=router,
            latent=latent,
            ids=integers(tokens, router.top_k),
            weights=router.bias.new_empty(tokens, router.top_k),
            group_experts=integers(1 + groups),
            group_pairs=integers(groups, GROUP),
        )


def _unpack_front(parts: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    share = share_of(router.latent_size, parts.shape[1])
    if not parts.is_floating_point():
        parts = parts.view(router.dtype)
    return parts[..., :share], parts[..., share:].view(torch.float32)


class SelectExperts(Op):
    """Each part of `inbox` is a rank's [share of the latent | share of the logits]: in fp32 for
    a decode step, and as `pack_front` gives them for a long one.

    `real_rows`, an int32 [1], counts the rows that are not padding. The later ones get the id -1
    and the weight 0, so they read no expert. A decode step starts to load the chosen experts of
    `prefetch` into L2.
    """

    CELLS = (
        Cell("one token over all experts", tokens=1),
        Cell("an expert group", tokens=8, local=range(224, 448)),
        Cell("the largest cluster", tokens=16, experts=64, local=range(16, 48)),
        Cell("an odd cluster, at the limits", tokens=13, experts=1024, top_k=32, ranks=8),
        Cell("four groups an expert", tokens=32, experts=40, top_k=32, local=range(5, 40)),
        Cell("the widest step", tokens=MAX_WIDE_TOKENS),
        Cell("several groups an expert", tokens=60, experts=32, local=range(8, 16)),
        Cell("a prefill, which gets no groups", tokens=700),
        Cell("padded slices", tokens=5, experts=20, latent=128, top_k=3, local=range(15, 20)),
        Cell("the limits, on one rank", tokens=9, experts=1024, top_k=32, ranks=1),
        Cell("all scores tied", tokens=2, spread=0),
        Cell("all scores tied in a prefill", tokens=130, experts=1001, top_k=32, spread=0),
        Cell("padding in a small step", tokens=8, real=3),
        Cell("padding in a wide step", tokens=32, real=17, ranks=8),
        Cell("padding in a prefill", tokens=256, real=66, ranks=8),
    )

    def launch(
        self, inbox: Inbox, router: Router, real_rows: Tensor | None = None,
        prefetch: Experts | None = None,
    ) -> Routing:  # fmt: skip
        shares, logits = _unpack_front(inbox.parts, router)
        out = Routing.empty(shares, router)
        parts, latent = (logits, None) if out.latent is shares else (inbox.parts, out.latent)
        enabled = switch("KIMI_K3_L2_PREFETCH", default=True)
        gate_up = prefetch.gate_up.flatten(1) if prefetch and enabled else None
        mib = min(max(len(out.ids), _FEWEST_PREFETCHED_MIB), _MOST_PREFETCHED_MIB)
        run_cuda(
            "select_experts", inbox.device, parts, inbox.timeout_ms, router.bias, router.scale,
            router.local.start, len(router.local), real_rows, router.arrivals, latent, out.ids,
            out.weights, out.group_experts, out.group_pairs, gate_up,
            multiprocessors(inbox.device), mib << 20,
        )  # fmt: skip
        return out

    def reference(
        self, inbox: Inbox, router: Router, real_rows: Tensor | None = None,
        prefetch: Experts | None = None,
    ) -> Routing:  # fmt: skip
        shares, logits = _unpack_front(inbox.take(), router)
        out = Routing.empty(shares, router)
        if out.latent is not shares:
            out.latent.copy_(shares.flatten(1)[:, : router.latent_size])
        scores = logits.flatten(1)[:, : len(router.bias)].sigmoid()
        ids = self.choose(scores + router.bias, router.top_k)
        chosen = scores.gather(1, ids)
        out.ids.copy_(ids)
        out.weights.copy_(chosen / (chosen.sum(1, keepdim=True) + 1e-20) * router.scale)
        if real_rows is not None:
            padding = torch.arange(len(ids), device=ids.device)[:, None] >= real_rows
            out.ids.masked_fill_(padding, -1)
            out.weights.masked_fill_(padding, 0)
        if len(out.group_pairs):
            _group(out)
        return out

    def choose(self, scores: Tensor, top_k: int) -> Tensor:
        """Ties go to the lower id, so that all ranks agree."""
        return scores.sort(dim=1, descending=True, stable=True).indices[:, :top_k]

    def is_valid(self, inbox: Inbox, router: Router, *_: Any, **__: Any) -> None:
        require(not router.arrivals.any(), "another launch is using the arrival counters")

    def compare(self, got: Routing, want: Routing) -> None:
        for name in ("latent", "ids", "weights"):
            super().compare(getattr(got, name), getattr(want, name))
        if len(want.group_pairs):
            super().compare(_canonical_groups(got), _canonical_groups(want))

    def example(
        self, draw: RandomInputs, tokens: int, experts: int = 896, latent: int = 3584,
        top_k: int = 16, ranks: int = 16, local: range | None = None, spread: float = 1,
        real: int | None = None,
    ) -> dict[str, Any]:  # fmt: skip
        share, local = share_of(latent, ranks), local or range(experts)
        width = share + share_of(experts, ranks)
        fronts = draw.normal(ranks, tokens, width, std=spread, dtype=torch.float32)
        if tokens > MAX_WIDE_TOKENS:
            fronts = torch.stack([pack_front.reference(x, share, torch.bfloat16) for x in fronts])
        parts = fronts.transpose(0, 1).contiguous()
        zeros = functools.partial(torch.zeros, dtype=torch.int32, device=draw.device)
        router = Router(
            bias=draw.normal(experts, std=0.02 * spread, dtype=torch.float32),
            top_k=top_k,
            scale=1.5,
            latent_size=latent,
            local=local,
            dtype=torch.bfloat16,
            arrivals=zeros(1 + MAX_WIDE_TOKENS),
            counts=zeros(len(local)),
        )
        return {
            "inbox": example_inbox(parts, polled=ranks > 1 and tokens <= MAX_WIDE_TOKENS),
            "router": router,
            "real_rows": None if real is None else zeros(1) + real,
            "prefetch": Experts(*zeros(2, len(local), 4, 1, UNIT_BYTES, dtype=torch.uint8)),
        }


def _group(routing: Routing) -> None:
    """An expert's pairs fill its levels of 8 columns in order, and each level is a group."""
    (tokens, top_k), local = routing.ids.shape, routing.local
    groups: dict[tuple[int, int], list[int]] = collections.defaultdict(lambda: [-1] * GROUP)
    placed: collections.Counter[int] = collections.Counter()
    for pair, expert in enumerate(routing.ids.flatten().tolist()):
        if expert in local:
            level, column = divmod(pair // top_k if tokens <= GROUP else placed[expert], GROUP)
            groups[level, expert - local.start][column] = pair
            placed[expert] += 1
    order = sorted(groups)
    routing.group_experts[: 1 + len(order)] = torch.tensor([len(order), *(e for _, e in order)])
    routing.group_pairs[: len(order)] = torch.tensor([groups[key] for key in order]).view(-1, GROUP)


def _canonical_groups(routing: Routing) -> Tensor:
    """The plan as sorted (expert, pair) keys, since a wide step orders them freely."""
    count = int(routing.group_experts[0])
    experts, pairs = routing.group_experts[1 : 1 + count, None].long(), routing.group_pairs[:count]
    keys = (experts * 2**32 + pairs).flatten()
    return keys if len(routing.ids) <= MAX_FUSED_PUSH_TOKENS else keys.sort().values


select_experts = SelectExperts()
