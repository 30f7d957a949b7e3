"""The MoE's front: gather the latent and the logits, choose experts, and plan this rank's work."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.config.thresholds import MAX_WIDE_TOKENS
from kimi_k3_vl.ops.comm.lamport import Inbox, example_inbox, share_of
from kimi_k3_vl.ops.core.launch import run_cuda
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require

GROUP = 8  # tokens that share one pass over an expert's weights: the columns of one mma


@dataclass(frozen=True)
class Router:
    bias: Tensor  # float32 [experts]; it steers the choice, not the weights
    top_k: int
    scale: float
    latent_size: int
    local: range  # this rank's experts
    dtype: torch.dtype  # of activations
    # Both workspaces are int32, and zero between launches.
    arrivals: Tensor  # [1]: counts the blocks that have finished, to find the last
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
    group_experts: Tensor  # int32 [1 + max groups]: the count, then each local expert, ascending
    group_pairs: Tensor  # int32 [max groups, 8]: a pair, or -1

    @property
    def device(self) -> torch.device:
        return self.latent.device

    @property
    def local(self) -> range:
        return self.router.local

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


def pack_front(front: Tensor, latent_share: int, dtype: torch.dtype) -> Tensor:
    """A rank's part of the inbox, from its fp32 [share of the latent | share of the logits].

    A long step rounds the latent to `dtype` before it is sent, which saves two fifths of the bytes.
    The logits stay fp32, so the choice of experts is the same. Rows that mix the two types travel
    as int32 words.
    """
    if len(front) <= MAX_WIDE_TOKENS:
        return front.contiguous()
    logits = front[:, latent_share:].view(dtype)
    packed = front.new_empty(len(front), latent_share + logits.shape[1], dtype=dtype)
    packed[:, :latent_share], packed[:, latent_share:] = front[:, :latent_share], logits
    return packed.view(torch.int32)


def _unpack_front(parts: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    share = share_of(router.latent_size, parts.shape[1])
    if not parts.is_floating_point():
        parts = parts.view(router.dtype)
    return parts[..., :share], parts[..., share:].view(torch.float32)


class SelectExperts(Op):
    """Each part of `inbox` is a rank's [share of the latent | share of the logits], as
    `pack_front` gives them.

    `real_rows`, an int32 [1], counts the rows that are not padding. The later ones get the id -1
    and the weight 0, so they read no expert.
    """

    CELLS = (
        Cell("one token over all experts", tokens=1),
        Cell("an expert group", tokens=8, local=range(224, 448)),
        Cell("the widest step", tokens=64),
        Cell("several groups an expert", tokens=60, experts=32, local=range(8, 16)),
        Cell("a prefill, which gets no groups", tokens=700),
        Cell("padded slices", tokens=5, experts=20, latent=128, top_k=3, local=range(15, 20)),
        Cell("the limits, on one rank", tokens=9, experts=1024, top_k=32, ranks=1),
        Cell("all scores tied", tokens=2, spread=0),
        Cell("padding in a small step", tokens=8, real=3),
        Cell("padding in a wide step", tokens=32, real=17, ranks=8),
        Cell("padding in a prefill", tokens=128, real=66, ranks=8),
    )

    def launch(self, inbox: Inbox, router: Router, real_rows: Tensor | None = None) -> Routing:
        shares, logits = _unpack_front(inbox.parts, router)
        out = Routing.empty(shares, router)
        parts, latent = (logits, None) if out.latent is shares else (inbox.parts, out.latent)
        run_cuda(
            "select_experts", inbox.device, parts, inbox.timeout_ms, router.bias, router.scale,
            router.local.start, len(router.local), real_rows, router.arrivals, latent, out.ids,
            out.weights, out.group_experts, out.group_pairs,
        )  # fmt: skip
        return out

    def reference(self, inbox: Inbox, router: Router, real_rows: Tensor | None = None) -> Routing:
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

    def is_valid(self, inbox: Inbox, router: Router, real_rows: Tensor | None = None) -> None:
        require(router.arrivals.item() == 0, "another launch is using the arrival counter")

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
        parts = torch.stack([pack_front(front, share, torch.bfloat16) for front in fronts], 1)
        zeros = functools.partial(torch.zeros, dtype=torch.int32, device=draw.device)
        router = Router(
            bias=draw.normal(experts, std=0.02 * spread, dtype=torch.float32),
            top_k=top_k,
            scale=1.5,
            latent_size=latent,
            local=local,
            dtype=torch.bfloat16,
            arrivals=zeros(1),
            counts=zeros(len(local)),
        )
        return {
            "inbox": example_inbox(parts, polled=ranks > 1 and tokens <= MAX_WIDE_TOKENS),
            "router": router,
            "real_rows": None if real is None else zeros(1) + real,
        }


def _group(routing: Routing) -> None:
    (tokens, top_k), local = routing.ids.shape, routing.local
    pairs_of: dict[int, list[int]] = {}
    for pair, expert in enumerate(routing.ids.flatten().tolist()):
        if expert in local:
            pairs_of.setdefault(expert - local.start, []).append(pair)
    experts, groups = [], []
    for expert, pairs in sorted(pairs_of.items()):
        for start in range(0, len(pairs), GROUP):
            experts.append(expert)
            groups.append([-1] * GROUP)
            for column, pair in enumerate(pairs[start : start + GROUP]):
                groups[-1][pair // top_k if tokens <= GROUP else column] = pair
    routing.group_experts[: 1 + len(experts)] = torch.tensor([len(experts), *experts])
    routing.group_pairs[: len(groups)] = torch.tensor(groups).view(-1, GROUP)


def _canonical_groups(routing: Routing) -> Tensor:
    """The plan as sorted (expert, pair) keys, since a wide step orders an expert's pairs freely."""
    count = int(routing.group_experts[0])
    experts, pairs = routing.group_experts[1 : 1 + count, None].long(), routing.group_pairs[:count]
    keys = (experts * 2**32 + pairs).flatten()
    return keys if len(routing.ids) <= GROUP else keys.sort().values


select_experts = SelectExperts()
