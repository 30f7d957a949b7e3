"""The drafter on the decode path: its call sites' tilings, and its exchanges."""

from typing import Any

from torch import Tensor

from kimi_k3_vl.config.thresholds import MAX_SMALL_TOKENS, MAX_WIDE_TOKENS
from kimi_k3_vl.distributed.exchange import OneShot, TwoShot
from kimi_k3_vl.layers.drafter import Drafter
from kimi_k3_vl.ops.comm.lamport import Inbox
from kimi_k3_vl.ops.gemm.gemv import Tiling, gemv

from .decode_gemv import project_wide

# As in `decode_gemv`, the rings of neighbours must fit one SM together.
SITES = {
    "qkv": Tiling(paired=True),
    "out": Tiling(),
    "gate_up": Tiling(ring_kib=116, paired=True),
    "down": Tiling(ring_kib=100),
    "head": Tiling(ring_kib=108),
    "markov": Tiling(),
    "fc": Tiling(),
    "context_kv": Tiling(paired=True),
}


class DecodeDrafter(Drafter):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        rest = self.config.hidden_size, self.head.dtype, self.head.device
        wide = TwoShot if self.comm.peer_memory else OneShot
        # No exchange may follow itself, so each site has its own.
        self._exchanges = {
            site: (
                OneShot(self.comm, MAX_SMALL_TOKENS, *rest),
                wide(self.comm, MAX_WIDE_TOKENS, *rest),
            )
            for site in ("out", "down", "fc")
        }

    def project(self, site: str, x: Tensor, weight: Tensor, fp32: bool = False) -> Tensor:
        if len(x) > MAX_SMALL_TOKENS:
            return super().project(site, x, weight, fp32)
        return gemv(x, weight, SITES[site], None, fp32)

    def reduce(self, site: str, x: Tensor, weight: Tensor) -> Inbox:
        small, wide = self._exchanges[site]
        if len(x) <= MAX_SMALL_TOKENS:
            gemv(x, weight, SITES[site], small.outbox)
            return small.to_sum(len(x))
        if len(x) <= MAX_WIDE_TOKENS:
            project_wide(site, x, weight, wide.outbox)
            return wide.to_sum(len(x))
        return super().reduce(site, x, weight)
