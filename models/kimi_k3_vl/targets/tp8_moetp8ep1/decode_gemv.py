"""The decode path's projections: which kernel and tiling each call site takes."""

from typing import Protocol

import torch.nn.functional as F
from torch import Tensor

from kimi_k3_vl.config.environment import switch
from kimi_k3_vl.layers.kda import Kda
from kimi_k3_vl.layers.mlp import DenseMlp
from kimi_k3_vl.ops.comm.lamport import Inbox, Outbox
from kimi_k3_vl.ops.comm.push import push
from kimi_k3_vl.ops.core.launch import on_side_stream
from kimi_k3_vl.ops.core.maths import linear_fp32
from kimi_k3_vl.ops.gemm.gemv import Tiling, gemv
from kimi_k3_vl.ops.moe.situ import situ

from .weights import split_kda_projection

_L2_KIB = 160 if switch("KIMI_K3_L2_PREFETCH", default=True) else 0
SPLIT_KDA_PROJECTION = switch("KIMI_K3_SPLIT_KDA_PROJECTION", default=False)

# A launch fills its ring as soon as it fits on an SM beside those that still run. A ring is never
# larger than its block's weights. 112 blocks push the hidden width in whole 128-byte lines.
# Between two residual updates, some launch must wait for its input before it releases the next.
SITES = {
    "kda_in": Tiling(blocks=115, ring_kib=116, l2_kib=_L2_KIB, release_percent=60),
    "kda_in_part": Tiling(ring_kib=56),
    "mla_in": Tiling(ring_kib=116, paired=True),
    "mla_query": Tiling(release_percent=-1),
    "mla_absorb": Tiling(release_percent=-1),
    "attention_out": Tiling(blocks=112, ring_kib=104, release_percent=-1),
    "dense_in": Tiling(ring_kib=108),
    "dense_out": Tiling(),
    "moe_front": Tiling(ring_kib=116, paired=True),
    "moe_tail": Tiling(blocks=112, release_percent=-1),
    "head": Tiling(ring_kib=108),
}


class Project(Protocol):
    def __call__(
        self, site: str, x: Tensor, weight: Tensor, outbox: Outbox | None = None,
        fp32: bool = False,
    ) -> Tensor:  # fmt: skip
        """`x @ weight.T`. The leading outputs go to `outbox`, and the rest are returned."""


def project_small(
    site: str, x: Tensor, weight: Tensor, outbox: Outbox | None = None, fp32: bool = False,
) -> Tensor:  # fmt: skip
    return gemv(x, weight, SITES[site], outbox, fp32)


def project_wide(
    site: str, x: Tensor, weight: Tensor, outbox: Outbox | None = None, fp32: bool = False,
) -> Tensor:  # fmt: skip
    """Above 8 tokens a GEMV would read its weights again, so the product is torch's."""
    out = linear_fp32(x, weight) if fp32 else F.linear(x, weight)
    if outbox is None:
        return out
    pushed = len(weight) if outbox.scatter else outbox.width
    push(Inbox.of(out[:, :pushed]), outbox)
    return out[:, pushed:]


def project_kda(project: Project, layer: Kda, x: Tensor) -> Tensor:
    if not (SPLIT_KDA_PROJECTION and project is project_small):
        return project("kda_in", x, layer.in_proj)
    (qkv, gates), out = split_kda_projection(layer), x.new_empty(len(x), len(layer.in_proj))
    with on_side_stream(
        x.device, lambda: gemv(x, qkv, SITES["kda_in_part"], out=out[:, : len(qkv)])
    ):
        gemv(x, gates, SITES["kda_in_part"], out=out[:, len(qkv) :])
    return out


def dense_mlp(project: Project, mlp: DenseMlp, x: Tensor, outbox: Outbox) -> None:
    activation = situ(project("dense_in", x, mlp.in_proj), mlp.clamps)
    project("dense_out", activation, mlp.out_proj, outbox)
