"""The first half of an argmax over a vocabulary that is split between ranks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_k3_vl.ops.comm.lamport import Outbox, example_outbox
from kimi_k3_vl.ops.core.launch import run_cuda
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require

CANDIDATE_WIDTH = 4  # float32: a logit, its id, and the rest of a 16-byte vector


class LocalArgmax(Op):
    """Pushes each row's best of `logits + bias`, which are fp32 [rows, ids from `first_id` on].

    Ties go to the lowest id. Padding counts as -inf, and NaN as +inf, so that a host sees it.
    """

    MUTATES = ("outbox",)
    ULPS = RMS_ULPS = 0
    CELLS = (
        Cell("a step of the Markov chain", rows=1, share=10240, first_id=153600, bias=True),
        Cell("eight requests' chains", rows=8, share=10240, first_id=0, bias=True),
        Cell("eight drafts of eight requests", rows=72, share=10240, first_id=10240),
        Cell("a share that ends in padding", rows=7, share=48, first_id=163840 - 19),
        Cell("a share of padding", rows=3, share=8, first_id=163840),
        Cell("one rank", rows=8, share=163840, first_id=0),
    )

    def launch(
        self, logits: Tensor, bias: Tensor | None, first_id: int, vocab_size: int, outbox: Outbox
    ) -> None:
        run_cuda(
            "local_argmax", logits.device, logits, bias, first_id, vocab_size, outbox.rows[0],
            outbox.offsets,
        )  # fmt: skip

    def reference(
        self, logits: Tensor, bias: Tensor | None, first_id: int, vocab_size: int, outbox: Outbox
    ) -> None:
        scores = (logits if bias is None else logits + bias).nan_to_num(
            torch.inf, torch.inf, -torch.inf
        )
        scores[:, max(0, vocab_size - first_id) :] = -torch.inf
        best, index = scores.max(1)
        outbox.put(F.pad(torch.stack([best, (first_id + index).float()], 1), (0, 2)))

    def is_valid(
        self, logits: Tensor, bias: Tensor | None, first_id: int, vocab_size: int, outbox: Outbox
    ) -> None:
        require(first_id + logits.shape[1] <= 2**24, "an id must be exact in float32")

    def example(
        self, draw: RandomInputs, rows: int, share: int, first_id: int, bias: bool = False
    ) -> dict[str, Any]:
        def tying(*shape: int) -> Tensor:
            return draw.normal(*shape, dtype=torch.float32).round()

        logits = tying(rows, 2, share)[:, 1]
        logits[2:3, 5] = torch.nan
        return {
            "logits": logits,
            "bias": tying(rows, share) if bias else None,
            "first_id": first_id,
            "vocab_size": 163840,
            "outbox": example_outbox(logits, 16, CANDIDATE_WIDTH),
        }


local_argmax = LocalArgmax()
