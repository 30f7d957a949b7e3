"""The decode path's projections. `tilings.yaml` has each call site's tilings."""

from pathlib import Path

from torch import Tensor

from kimi_k3_vl.config.tilings import Tilings
from kimi_k3_vl.layers.mlp import DenseMlp
from kimi_k3_vl.ops.comm.lamport import Outbox
from kimi_k3_vl.ops.gemm.gemv import gemv
from kimi_k3_vl.ops.moe.situ import situ

SITES = (
    "kda_in", "mla_in", "mla_query", "mla_absorb", "attention_out", "dense_in", "dense_out",
    "moe_front", "moe_tail", "head", "draft_qkv", "draft_out", "draft_gate_up", "draft_down",
    "draft_head", "draft_markov", "draft_fc", "draft_context_kv",
)  # fmt: skip
# A residual update reads the results of the update before it without awaiting its own predecessor.
# That is safe because the projection after each update awaits it before it lets the next launch
# start. These sites never follow an update, so only they may release the next launch at once.
EARLY_SITES = ("mla_query", "mla_absorb", "attention_out", "dense_out", "moe_tail")


class Project:
    def __init__(self, arch: str) -> None:
        self.tilings = Tilings.load(Path(__file__).parent, arch, SITES, EARLY_SITES)

    def __call__(
        self, site: str, x: Tensor, weight: Tensor, outbox: Outbox | None = None,
        fp32: bool = False,
    ) -> Tensor:  # fmt: skip
        """`x @ weight.T`. The leading outputs go to `outbox`, and the rest are returned."""
        return gemv(x, weight, self.tilings.get(site, len(x)), outbox, fp32)


def dense_mlp(project: Project, mlp: DenseMlp, x: Tensor, outbox: Outbox) -> None:
    activation = situ(project("dense_in", x, mlp.in_proj), mlp.clamps)
    project("dense_out", activation, mlp.out_proj, outbox)
