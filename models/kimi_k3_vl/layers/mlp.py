"""The dense MLP of the first layers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_k3_vl.ops.moe.situ import situ
from kimi_k3_vl.weights.shard import Shard


class DenseMlp:
    def __init__(self, shard: Shard, name: str) -> None:
        self.in_proj = torch.cat([shard.share(f"{name}.{x}_proj.weight") for x in ("gate", "up")])
        self.out_proj = shard.share(f"{name}.down_proj.weight", axis=1)
        self.limits = shard.config.situ_limits

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """This rank's partial output. `out` may be `x`."""
        return torch.mm(situ(F.linear(x, self.in_proj), self.limits), self.out_proj.T, out=out)
