"""The end of attention over a sharded cache: the ranks' partial results, values and gate."""

import math
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.ops.comm.lamport import Inbox, example_inbox
from kimi_k3_vl.ops.core.launch import multiprocessors, run_cuda
from kimi_k3_vl.ops.core.op import Cell, Op, RandomInputs, require
from kimi_k3_vl.ops.mla.mla_partial import with_lse
from kimi_k3_vl.ops.mla.splits import gated_values


class MlaCombine(Op):
    """Merges by their log-sum-exp the rows that each rank's `mla_partial` sent for this rank's
    heads. Returns [tokens, heads * v_dim] as `mla_decode` does."""

    MUTATES = ("out",)
    RMS_ULPS = 2  # With many rows, the kernel also rounds the merged latents.
    CELLS = (
        Cell("the real step", tokens=1, heads=12, ranks=8),
        Cell("the widest step", tokens=128, heads=6, ranks=16),
        Cell("the most ranks", tokens=3, heads=3, ranks=32),
        Cell("an append, after a general collective", tokens=301, heads=1, ranks=2, polled=False),
    )

    def launch(self, inbox: Inbox, gate: Tensor, v_up: Tensor, out: Tensor | None = None) -> Tensor:
        (tokens, ranks, _), (heads, _, rank), device = inbox.parts.shape, v_up.shape, gate.device
        sums = torch.empty(tokens * ranks, heads, rank, dtype=torch.float32, device=device)
        lse, out = (
            sums.new_empty(sums.shape[:2]),
            gate.new_empty(gate.shape) if out is None else out,
        )
        run_cuda("mla_receive", device, inbox.parts, inbox.timeout_ms, sums, lse)
        run_cuda(
            "mla_output", device, sums, lse, None, (), v_up, gate, out, multiprocessors(device)
        )
        return out

    def reference(
        self, inbox: Inbox, gate: Tensor, v_up: Tensor, out: Tensor | None = None
    ) -> Tensor:
        heads, _, rank = v_up.shape
        latents, terms = inbox.take().float().unflatten(2, (heads, -1)).tensor_split([rank], 3)
        weights = (terms.sum(3, keepdim=True) * math.log(2)).softmax(1)
        return gated_values((weights * latents).sum(1).transpose(0, 1), gate, v_up, out)

    def is_valid(self, inbox: Inbox, gate: Tensor, v_up: Tensor, out: Tensor | None = None) -> None:
        require(len(inbox.parts), "there must be a token")

    def example(
        self, draw: RandomInputs, tokens: int, heads: int, ranks: int, polled: bool = True
    ) -> dict[str, Any]:
        latents = draw.normal(tokens, ranks, heads, 512)
        # The terms after the first matter at this size, and the last rank has no token.
        lse = 300 + draw.normal(tokens, ranks, heads, 1, dtype=torch.float32)
        latents[0, -1], lse[0, -1] = 0, -torch.inf
        return {
            "inbox": example_inbox(with_lse(latents, lse, latents.dtype).flatten(2), polled),
            "gate": draw.normal(tokens, 8 + heads * 128)[:, 8:],
            "v_up": draw.matrix(heads, 128, 512),
        }


mla_combine = MlaCombine()
