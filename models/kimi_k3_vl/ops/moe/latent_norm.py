"""The input of the MoE's tail: this rank's share of the normed latent, and the shared expert."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_k3_vl.ops.comm.lamport import Inbox, example_inbox
from kimi_k3_vl.ops.core.launch import run_cuda
from kimi_k3_vl.ops.core.maths import situ_of, unit
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require


class LatentNorm(Op):
    """Normalises Σ `inbox` over its whole width, and keeps the `len(norm)` columns from `start`,
    which are zero past the end. Beside them goes the SiTU of `shared`, fp32 [tokens, gate | up].
    """

    CELLS = (
        Cell("the real step", tokens=1, latent=3584, ranks=16, start=0, share=224, width=384),
        Cell("its last rank", tokens=8, latent=3584, ranks=16, start=3360, share=224, width=384),
        Cell("a wide step", tokens=64, latent=3584, ranks=1, start=448, share=224, width=384),
        Cell("a prefill", tokens=65, latent=3584, ranks=1, start=448, share=224, width=384),
        Cell("a share of padding", tokens=3, latent=128, ranks=32, start=128, share=8, width=8),
        Cell("one rank", tokens=2, latent=256, ranks=1, start=0, share=256, width=6144),
    )

    def launch(
        self, inbox: Inbox, norm: Tensor, start: int, eps: float, shared: Tensor,
        clamps: tuple[float, float],
    ) -> Tensor:  # fmt: skip
        out = norm.new_empty(len(shared), len(norm) + shared.shape[1] // 2)
        run_cuda(
            "latent_norm", out.device, inbox.parts, inbox.timeout_ms, norm, start, eps, shared,
            *clamps, out,
        )  # fmt: skip
        return out

    def reference(
        self, inbox: Inbox, norm: Tensor, start: int, eps: float, shared: Tensor,
        clamps: tuple[float, float],
    ) -> Tensor:  # fmt: skip
        mine = unit(inbox.take_sum(), eps)[:, start : start + len(norm)].to(norm.dtype)
        gate, up = shared.chunk(2, 1)
        latent = norm * F.pad(mine, (0, len(norm) - mine.shape[1]))
        return torch.cat([latent, situ_of(gate, up, clamps).to(norm.dtype)], 1)

    def is_valid(self, inbox: Inbox, norm: Tensor, start: int, *_: Any, **__: Any) -> None:
        require(start >= 0 and start % 8 == 0, "a share must start on a 16-byte vector")

    def example(
        self,
        draw: RandomInputs,
        tokens: int,
        latent: int,
        ranks: int,
        start: int,
        share: int,
        width: int,
    ) -> dict[str, Any]:
        return {
            "inbox": example_inbox(draw.normal(tokens, ranks, latent)),
            "norm": draw.normal(share),
            "start": start,
            "eps": 1e-5,
            "shared": draw.normal(tokens, 8 + 2 * width, std=2, dtype=torch.float32)[:, 8:],
            "clamps": (4.0, 25.0),
        }


latent_norm = LatentNorm()
