"""The latent mixture of experts, with its shared expert."""

import torch
from torch import Tensor

from kimi_k3_vl.config.deployment import TOKENS_AT_ONCE
from kimi_k3_vl.config.thresholds import MAX_WIDE_TOKENS
from kimi_k3_vl.distributed.communicator import Communicator
from kimi_k3_vl.layers.mlp import DenseMlp
from kimi_k3_vl.ops.comm.lamport import Inbox, Outbox
from kimi_k3_vl.ops.core.maths import linear_fp32
from kimi_k3_vl.ops.moe.experts import experts
from kimi_k3_vl.ops.moe.grouped_experts import grouped_experts
from kimi_k3_vl.ops.moe.latent_norm import latent_norm
from kimi_k3_vl.ops.moe.pack_front import pack_front
from kimi_k3_vl.ops.moe.select_experts import Router, select_experts
from kimi_k3_vl.weights.shard import Shard


class LatentMoe:
    """Every dense matrix is split over the ranks, and they are fused into two.

    The front's rows are [latent down | router | shared gate | shared up]; the first two are
    gathered. The tail's columns are [latent up | shared down].
    """

    def __init__(self, shard: Shard, name: str, comm: Communicator) -> None:
        config, self._comm = shard.config, comm
        down = shard.shard_padded(f"{name}.routed_expert_down_proj.weight")
        gate = shard.shard_padded(f"{name}.gate.weight")
        up = shard.shard_padded(f"{name}.routed_expert_up_proj.weight", axis=1)
        shared = DenseMlp(shard, f"{name}.shared_experts")
        self.share = len(down) + len(gate)
        self.in_proj = torch.cat([down, gate, shared.in_proj])
        self.out_proj = torch.cat([up, shared.out_proj], 1)
        self.experts = shard.read_experts(f"{name}.experts")
        self.router = Router(
            bias=shard.replicated(f"{name}.gate.e_score_correction_bias"),
            top_k=config.top_k,
            scale=config.routed_scale,
            latent_size=config.latent_size,
            local=shard.experts,
            dtype=shard.dtype,
            arrivals=torch.zeros(1 + MAX_WIDE_TOKENS, dtype=torch.int32, device=shard.device),
            counts=torch.zeros(len(shard.experts), dtype=torch.int32, device=shard.device),
        )
        self.norm = shard.shard_padded(f"{name}.routed_expert_norm.weight")
        self.norm_start = shard.rank * len(self.norm)
        self.clamps, self.eps = config.situ_clamps, config.eps

    def __call__(
        self, x: Tensor, out: Tensor | None = None, real_rows: Tensor | None = None
    ) -> Tensor:
        """This rank's partial output. `out` may be `x`. Rows from `real_rows` on, an int32 [1] on
        the device, are padding, which goes to no expert."""
        front = linear_fp32(x, self.in_proj)
        routed = x.new_empty(len(x), self.router.latent_size)
        for start in range(0, len(x), TOKENS_AT_ONCE):
            rows = slice(start, start + TOKENS_AT_ONCE)
            real = real_rows - start if start and real_rows is not None else real_rows
            self._run_experts(front[rows, : self.share], real, routed[rows])
        reduced = Inbox.of(self._comm.all_reduce(routed))
        shared = front[:, self.share :]
        tail = latent_norm(reduced, self.norm, self.norm_start, self.eps, shared, self.clamps)
        return torch.mm(tail, self.out_proj.T, out=out)

    def _run_experts(self, front: Tensor, real_rows: Tensor | None, out: Tensor) -> None:
        """Gathers the front from all ranks, and writes the local experts' weighted sum to `out`."""
        long = len(out) > MAX_WIDE_TOKENS
        part = pack_front(front, len(self.norm), out.dtype) if long else front.contiguous()
        gathered = self._comm.all_gather(part, part.new_empty(self._comm.size, *part.shape))
        inbox = Inbox(gathered.transpose(0, 1))
        routing = select_experts(inbox, self.router, real_rows, self.experts)
        if long:
            grouped_experts(routing, self.experts, self.clamps, out)
        else:
            experts(routing, self.experts, self.clamps, Outbox.to(out))
