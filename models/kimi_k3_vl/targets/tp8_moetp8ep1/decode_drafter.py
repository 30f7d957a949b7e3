"""The drafter on the decode path: its call sites' tilings, and its exchanges."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kimi_k3_vl.config.thresholds import MAX_SMALL_TOKENS, MAX_WIDE_TOKENS
from kimi_k3_vl.distributed.exchange import OneShot, TwoShot
from kimi_k3_vl.layers.drafter import Drafter, Products
from kimi_k3_vl.ops.comm.lamport import Inbox, Outbox
from kimi_k3_vl.ops.gemm.gemv import Tiling, gemv

from .decode_gemv import Project, project_wide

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


@dataclass(frozen=True)
class DecodeProducts(Products):
    """Each site that sums has an exchange of its own, since no exchange may follow itself."""

    multiply: Project
    exchanges: dict[str, OneShot | TwoShot]

    def project(self, site: str, x: Tensor, weight: Tensor, fp32: bool = False) -> Tensor:
        return self.multiply(site, x, weight, fp32=fp32)

    def reduce(self, site: str, x: Tensor, weight: Tensor) -> Inbox:
        self.multiply(site, x, weight, self.exchanges[site].outbox)
        return self.exchanges[site].to_sum(len(x))


def _project_small(
    site: str, x: Tensor, weight: Tensor, outbox: Outbox | None = None, fp32: bool = False
) -> Tensor:
    return gemv(x, weight, SITES[site], outbox, fp32)


class DecodeDrafter(Drafter):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        comm, row = self.comm, (self.config.hidden_size, self.head.dtype, self.head.device)

        def products(multiply: Project, kind: type[OneShot | TwoShot], rows: int) -> Products:
            exchanges = {site: kind(comm, rows, *row) for site in ("out", "down", "fc")}
            return DecodeProducts(comm, multiply, exchanges)

        self._small = products(_project_small, OneShot, MAX_SMALL_TOKENS)
        self._wide = products(
            project_wide, TwoShot if comm.peer_memory else OneShot, MAX_WIDE_TOKENS
        )

    def classify(self, rows: int) -> Products:
        if rows > MAX_WIDE_TOKENS:
            return super().classify(rows)
        return self._small if rows <= MAX_SMALL_TOKENS else self._wide
