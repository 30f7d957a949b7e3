"""The second half of an argmax over a vocabulary that is split between ranks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kimi_k3_vl.ops.comm.lamport import Inbox, example_inbox
from kimi_k3_vl.ops.core.launch import run_cuda
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require
from kimi_k3_vl.ops.spec.local_argmax import CANDIDATE_WIDTH


class Argmax(NamedTuple):
    ids: Tensor  # int32 [rows]
    logits: Tensor  # float32 [rows]
    embedded: Tensor | None  # each winner's row of the table


class GlobalArgmax(Op):
    """The best of the candidates that `local_argmax` sent. Ties go to the lowest id."""

    CELLS = (
        Cell("a step of the Markov chain", rows=1, ranks=16, width=256),
        Cell("eight requests' chains", rows=8, ranks=16, width=256),
        Cell("eight drafts of eight requests", rows=72, ranks=16),
        Cell("the most ranks, after a general collective", rows=7, ranks=32, width=8, polled=False),
    )

    def launch(self, inbox: Inbox, table: Tensor | None = None) -> Argmax:
        rows = len(inbox.parts)
        out = Argmax(
            inbox.parts.new_empty(rows, dtype=torch.int32),
            inbox.parts.new_empty(rows),
            None if table is None else table.new_empty(rows, table.shape[1]),
        )
        run_cuda("global_argmax", inbox.device, inbox.parts, inbox.timeout_ms, table, *out)
        return out

    def reference(self, inbox: Inbox, table: Tensor | None = None) -> Argmax:
        logits, ids = inbox.take()[..., :2].unbind(2)
        best = logits.amax(1)
        ids = ids.masked_fill(logits < best[:, None], torch.inf).amin(1).int()
        return Argmax(ids, best, None if table is None else table[ids])

    def is_valid(self, inbox: Inbox, table: Tensor | None = None) -> None:
        require(len(inbox.parts), "there must be a row")

    def compare(self, got: Argmax, want: Argmax) -> None:
        for name, ours, theirs in zip(Argmax._fields, got, want, strict=True):
            if theirs is not None and (ours is None or not torch.equal(ours, theirs)):
                raise AssertionError(f"global_argmax differs from its reference in {name}")

    def example(
        self, draw: RandomInputs, rows: int, ranks: int, width: int = 0, polled: bool = True
    ) -> dict[str, Any]:
        parts = draw.integers(0, 163840, rows, ranks, CANDIDATE_WIDTH, dtype=torch.float32)
        parts[..., 0] = draw.integers(-3, 2, rows, ranks, dtype=torch.float32)
        return {
            "inbox": example_inbox(parts, polled),
            "table": draw.normal(163840, width) if width else None,
        }


global_argmax = GlobalArgmax()
