"""What a forward pass gives, and the second step that turns chosen rows of it into logits."""

from dataclasses import dataclass

import torch
from torch import Tensor

from kimi_k3_vl.batch import Batch
from kimi_k3_vl.distributed.communicator import Communicator
from kimi_k3_vl.ops.core.maths import linear_fp32


@dataclass(frozen=True)
class LmHead:
    """The vocabulary-parallel output projection. Logits are float32."""

    weight: Tensor
    vocab_size: int
    comm: Communicator

    def shard(self, x: Tensor) -> Tensor:
        """The logits of this rank's share of the padded vocabulary."""
        return linear_fp32(x, self.weight)

    def __call__(self, x: Tensor) -> Tensor:
        """The logits of the whole vocabulary, on every rank."""
        return self.comm.all_gather(self.shard(x)).transpose(0, 1).flatten(1)[:, : self.vocab_size]


@dataclass(frozen=True)
class ModelOutput:
    """Before the last stage, `hidden` is what crosses the boundary, and the rest is unused."""

    hidden: Tensor  # [tokens, hidden], after the final norm
    aux_hidden: Tensor  # [tokens, auxiliary layers * hidden], for a drafter
    # It uses the step's own kernels, so it takes at most as many rows as the step had.
    head: LmHead

    def logits(self, batch: Batch) -> Tensor:
        """The logits that a step samples from."""
        return self.head(self.last_rows(batch))

    def last_rows(self, batch: Batch) -> Tensor:
        """Each context's last row, and all generation rows. Padding rows are left out."""
        x = self.hidden[: batch.num_tokens]
        if batch.num_ctx_tokens == batch.num_contexts:
            return x
        lasts = [x[rows.stop - 1 : rows.stop] for _, rows, _ in batch.contexts()]
        return torch.cat([*lasts, x[batch.num_ctx_tokens :]])
