"""The latent mixture of experts, with its shared expert."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_k3_vl.comm import Communicator
from kimi_k3_vl.layers.mlp import DenseMlp
from kimi_k3_vl.layers.shard import Shard
from kimi_k3_vl.ops.experts import experts
from kimi_k3_vl.ops.latent_norm import latent_norm
from kimi_k3_vl.ops.mailbox import Inbox, Outbox
from kimi_k3_vl.ops.maths import linear_fp32
from kimi_k3_vl.ops.route import Router, route

_TOKENS_AT_ONCE = 2048  # bounds the experts' scratch, which is top_k rows a token


class LatentMoe:
    """Every dense matrix is split over the ranks, and they are fused into two.

    The front's rows are [latent down | router | shared gate | shared up]; the first two are
    gathered. The tail's columns are [latent up | shared down].
    """

    def __init__(self, shard: Shard, name: str, comm: Communicator) -> None:
        config, self._comm = shard.config, comm
        down = shard.share(f"{name}.routed_expert_down_proj.weight")
        gate = shard.share(f"{name}.gate.weight")
        up = shard.share(f"{name}.routed_expert_up_proj.weight", axis=1)
        shared = DenseMlp(shard, f"{name}.shared_experts")
        self.share = len(down) + len(gate)
        self.in_proj = torch.cat([down, gate, shared.in_proj])
        self.out_proj = torch.cat([up, shared.out_proj], 1)
        self.router = Router(
            bias=shard.whole(f"{name}.gate.e_score_correction_bias"),
            top_k=config.top_k,
            scale=config.routed_scale,
            latent_size=config.latent_size,
            local=shard.experts,
            dtype=shard.dtype,
            arrivals=torch.zeros(1, dtype=torch.int32, device=shard.device),
        )
        self.experts = shard.read_experts(f"{name}.experts")
        self.norm = shard.share(f"{name}.routed_expert_norm.weight")
        self.norm_start = shard.rank * len(self.norm)
        self.limits, self.eps = config.situ_limits, config.eps

    def __call__(self, x: Tensor) -> Tensor:
        """This rank's partial output."""
        front = linear_fp32(x, self.in_proj)
        gathered = self._comm.all_gather(front[:, : self.share].contiguous()).transpose(0, 1)
        routed = x.new_empty(len(x), self.router.latent_size)
        for parts, out in zip(*(t.split(_TOKENS_AT_ONCE) for t in (gathered, routed)), strict=True):
            experts(route(Inbox(parts), self.router), self.experts, self.limits, Outbox.to(out))
        reduced = Inbox.of(self._comm.all_reduce(routed))
        shared = front[:, self.share :]
        tail = latent_norm(reduced, self.norm, self.norm_start, self.eps, shared, self.limits)
        return F.linear(tail, self.out_proj)
