"""What a rank sends to the others in a long step's MoE front."""

from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.ops.core.launch import run_cuda
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require


class PackFront(Op):
    """Turns fp32 [share of the latent | share of the logits] into rows of int32 words.

    The latent is rounded to `dtype` before it is sent, which saves two fifths of the bytes. The
    logits stay fp32, so the choice of experts is the same.
    """

    CELLS = (
        Cell("a share of 16 ranks", tokens=513, latent=224, logits=56),
        Cell("the narrowest shares", tokens=129, latent=8, logits=8),
    )

    def launch(self, front: Tensor, latent_share: int, dtype: torch.dtype) -> Tensor:
        out = front.new_empty(len(front), front.shape[1] - latent_share // 2, dtype=torch.int32)
        run_cuda("pack_front", out.device, front, latent_share, out)
        return out

    def reference(self, front: Tensor, latent_share: int, dtype: torch.dtype) -> Tensor:
        latent, logits = front[:, :latent_share].to(dtype), front[:, latent_share:]
        return torch.cat([latent.view(torch.int32), logits.view(torch.int32)], 1)

    def is_valid(self, front: Tensor, latent_share: int, dtype: torch.dtype) -> None:
        require(dtype == torch.bfloat16 or not front.is_cuda, "the kernel rounds to bfloat16")

    def example(self, draw: RandomInputs, tokens: int, latent: int, logits: int) -> dict[str, Any]:
        projected = draw.normal(tokens, latent + logits + 16, dtype=torch.float32)
        return {"front": projected[:, :-16], "latent_share": latent, "dtype": torch.bfloat16}


pack_front = PackFront()
