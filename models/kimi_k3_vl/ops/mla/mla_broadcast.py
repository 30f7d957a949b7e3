"""The start of attention over a sharded cache: each rank's queries go to all that share it."""

from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.ops.comm.lamport import Outbox, example_outbox
from kimi_k3_vl.ops.core.launch import run_cuda
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require


class MlaBroadcast(Op):
    """Sends [tokens, heads * (kv_rank + rope_dim)]: each head's `absorbed`, then its `q_pe`."""

    MUTATES = ("outbox",)
    ULPS = RMS_ULPS = 0
    CELLS = (
        Cell("the real step", tokens=1, heads=12, peers=8),
        Cell("the widest step, to the most peers", tokens=128, heads=3, peers=32),
        Cell("two peers", tokens=5, heads=1, peers=2),
    )

    def launch(self, absorbed: Tensor, q_pe: Tensor, outbox: Outbox) -> None:
        run_cuda("mla_broadcast", absorbed.device, absorbed, q_pe, outbox.rows[0], outbox.offsets)

    def reference(self, absorbed: Tensor, q_pe: Tensor, outbox: Outbox) -> None:
        outbox.put(torch.cat([absorbed, q_pe], 2).flatten(1))

    def is_valid(self, absorbed: Tensor, q_pe: Tensor, outbox: Outbox) -> None:
        require(not outbox.scatter, "every peer gets the whole row")

    def example(self, draw: RandomInputs, tokens: int, heads: int, peers: int) -> dict[str, Any]:
        absorbed = draw.normal(tokens, heads, 512)
        absorbed[..., 0], absorbed[..., 1] = 0.0, -0.0  # This pair is the sentinel.
        return {
            "absorbed": absorbed,
            "q_pe": draw.normal(tokens, heads, 192)[..., 128:],
            "outbox": example_outbox(absorbed, peers, heads * 576),
        }


mla_broadcast = MlaBroadcast()
