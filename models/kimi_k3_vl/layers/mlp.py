"""The dense MLP of the first layers."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_k3_vl.ops.moe.situ import situ
from kimi_k3_vl.weights.shard import Shard


class DenseMlp:
    def __init__(self, shard: Shard, name: str) -> None:
        self.in_proj = torch.cat(
            [shard.shard_padded(f"{name}.{x}_proj.weight") for x in ("gate", "up")]
        )
        self.out_proj = shard.shard_padded(f"{name}.down_proj.weight", axis=1)
        self.clamps = shard.config.situ_clamps

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """This rank's partial output. `out` may be `x`."""
        return torch.mm(situ(F.linear(x, self.in_proj), self.clamps), self.out_proj.T, out=out)
