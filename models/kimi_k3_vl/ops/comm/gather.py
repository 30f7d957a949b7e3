"""The end of an all-gather whose result no fused kernel consumes."""

from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.ops.comm.lamport import Inbox, example_inbox
from kimi_k3_vl.ops.core.launch import run_cuda
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require


class Gather(Op):
    """The parts of `inbox`, side by side: [tokens, ranks * width]."""

    ULPS = RMS_ULPS = 0
    CELLS = (
        Cell("the real logits", tokens=8, width=10240, polled=True),
        Cell("after a general collective", tokens=64, width=8, polled=False),
    )

    def launch(self, inbox: Inbox) -> Tensor:
        tokens, ranks, width = inbox.parts.shape
        out = inbox.parts.new_empty(tokens, ranks * width)
        run_cuda("gather", out.device, inbox.parts, inbox.timeout_ms, out)
        return out

    def reference(self, inbox: Inbox) -> Tensor:
        return inbox.take().flatten(1)

    def is_valid(self, inbox: Inbox) -> None:
        require(len(inbox.parts), "there must be a token")

    def example(self, draw: RandomInputs, tokens: int, width: int, polled: bool) -> dict[str, Any]:
        return {"inbox": example_inbox(draw.normal(tokens, 16, width, dtype=torch.float32), polled)}


gather = Gather()
