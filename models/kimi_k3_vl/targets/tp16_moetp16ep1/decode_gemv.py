"""The decode path's projections: which kernel and tiling each call site takes."""

from typing import Protocol

import torch.nn.functional as F
from torch import Tensor

from kimi_k3_vl.layers.mlp import DenseMlp
from kimi_k3_vl.ops.gemv import Tiling, gemv
from kimi_k3_vl.ops.mailbox import Inbox, Outbox
from kimi_k3_vl.ops.maths import linear_fp32
from kimi_k3_vl.ops.push import push
from kimi_k3_vl.ops.situ import situ

# A launch fills its ring while the projection before it still runs, so the rings of neighbours in
# this order must fit one SM together. A ring is never larger than its block's weights.
SITES = {
    "kda_in": Tiling(ring_kib=108),
    "mla_in": Tiling(ring_kib=108),
    "mla_query": Tiling(),
    "mla_absorb": Tiling(),
    "attention_out": Tiling(),
    "dense_in": Tiling(ring_kib=108),
    "dense_out": Tiling(),
    "moe_front": Tiling(ring_kib=116),
    "moe_tail": Tiling(),
    "head": Tiling(ring_kib=108),
}


class Project(Protocol):
    def __call__(
        self, site: str, x: Tensor, weight: Tensor, outbox: Outbox | None = None,
        fp32: bool = False, prefetch: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """`x @ weight.T`. The leading outputs go to `outbox`, and the rest are returned."""


def project_small(
    site: str, x: Tensor, weight: Tensor, outbox: Outbox | None = None, fp32: bool = False,
    prefetch: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return gemv(x, weight, SITES[site], outbox, fp32, prefetch)


def project_wide(
    site: str, x: Tensor, weight: Tensor, outbox: Outbox | None = None, fp32: bool = False,
    prefetch: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Above 8 tokens a GEMV would read its weights again, so the product is torch's."""
    out = linear_fp32(x, weight) if fp32 else F.linear(x, weight)
    if outbox is None:
        return out
    pushed = len(weight) if outbox.scatter else outbox.width
    push(Inbox.of(out[:, :pushed]), outbox)
    return out[:, pushed:]


def dense_mlp(
    project: Project, mlp: DenseMlp, x: Tensor, outbox: Outbox, prefetch: Tensor | None
) -> None:
    activation = situ(project("dense_in", x, mlp.in_proj), mlp.limits)
    project("dense_out", activation, mlp.out_proj, outbox, prefetch=prefetch)
