"""The drafter on the decode path: its projections, and its exchanges."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from kimi_k3_vl.config.thresholds import MAX_WIDE_TOKENS
from kimi_k3_vl.distributed.exchange import OneShot, TwoShot, all_reduces
from kimi_k3_vl.layers.drafter import Drafter, Products
from kimi_k3_vl.ops.comm.lamport import Inbox

from .decode_gemv import Project


@dataclass(frozen=True)
class DecodeProducts(Products):
    """Each site that sums has an exchange of its own, since no exchange may follow itself."""

    multiply: Project
    exchanges: dict[str, OneShot | TwoShot]

    def project(self, site: str, x: Tensor, weight: Tensor, fp32: bool = False) -> Tensor:
        return self.multiply(f"draft_{site}", x, weight, fp32=fp32)

    def reduce(self, site: str, x: Tensor, weight: Tensor) -> Inbox:
        self.multiply(f"draft_{site}", x, weight, self.exchanges[site].outbox)
        return self.exchanges[site].to_sum(len(x))


class DecodeDrafter(Drafter):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self.project = Project(self.arch)
        row = self.config.hidden_size, self.head.dtype, self.head.device
        self._sums = {site: all_reduces(self.comm, *row) for site in ("out", "down", "fc")}

    def classify(self, rows: int) -> Products:
        if rows > MAX_WIDE_TOKENS:
            return super().classify(rows)
        exchanges = {site: by_rows[rows] for site, by_rows in self._sums.items()}
        return DecodeProducts(self.comm, self.project, exchanges)
