"""One hop of an exchange: sum what arrived, and send it on."""

from typing import Any

import torch

from kimi_k3_vl.ops.comm.lamport import Inbox, Outbox, example_inbox, example_outbox, share_of
from kimi_k3_vl.ops.core.launch import run_cuda
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require


class Push(Op):
    """Sends the sum of `inbox`'s parts to `outbox`. A single part may be float32."""

    MUTATES = ("outbox",)
    ULPS = RMS_ULPS = 0  # The order of the sum is fixed.
    CELLS = (
        Cell("a wide step's scatter", tokens=64, width=7168, parts=1, scatter=True),
        Cell("its reduction and gather", tokens=9, width=448, parts=16),
        Cell("a reduction of 8 ranks", tokens=28, width=896, parts=8),
        Cell("every size of batch", tokens=2, width=8, parts=27),
        Cell("a scatter with padding", tokens=17, width=200, parts=1, scatter=True),
        Cell("a wide MoE front", tokens=33, width=280, parts=1, dtype=torch.float32),
    )

    def launch(self, inbox: Inbox, outbox: Outbox) -> None:
        run_cuda(
            "push", inbox.device, inbox.parts, inbox.timeout_ms, None, 0, 0, outbox.rows[0],
            outbox.offsets, outbox.scatter,
        )  # fmt: skip

    def reference(self, inbox: Inbox, outbox: Outbox) -> None:
        outbox.put(inbox.take_sum())

    def is_valid(self, inbox: Inbox, outbox: Outbox) -> None:
        require(len(inbox.parts) <= len(outbox.rows[0]), "the outbox has too few rows")

    def example(
        self, draw: RandomInputs, tokens: int, width: int, parts: int, scatter: bool = False,
        dtype: torch.dtype = torch.bfloat16,
    ) -> dict[str, Any]:  # fmt: skip
        x = draw.normal(tokens, parts, width, dtype=dtype)
        return {
            "inbox": example_inbox(x, polled=parts > 1),
            "outbox": example_outbox(x, 16, share_of(width, 16) if scatter else width, scatter),
        }


push = Push()
