"""Kimi Delta Attention over pooled state."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_k3_vl.batch import Batch, KdaCache
from kimi_k3_vl.ops.comm.lamport import share_of
from kimi_k3_vl.ops.kda.kda_decode import KdaCore, kda_decode
from kimi_k3_vl.ops.kda.kda_prefill import Span, kda_prefill
from kimi_k3_vl.ops.kda.kda_verify import kda_verify
from kimi_k3_vl.weights.safetensors import CheckpointError
from kimi_k3_vl.weights.shard import Shard, pad_to


class Kda:
    def __init__(self, shard: Shard, name: str) -> None:
        config = shard.config
        rows = [shard.shard_heads(f"{name}.{part}_proj.weight") for part in "qkvg"]
        rows += [
            shard.replicated(f"{name}.f_a_proj.weight"),
            shard.shard_heads(f"{name}.b_proj.weight"),
        ]
        self.in_proj = pad_to(torch.cat(rows), share_of(sum(map(len, rows)), 1))
        self.out_proj = shard.shard_heads(f"{name}.o_proj.weight", axis=1)
        a_log = shard.replicated(f"{name}.A_log")
        if not a_log.is_meta and a_log[config.kda_heads :].any():
            raise CheckpointError(
                f"{config.tensor_prefix}{name}.A_log has values past its {config.kda_heads} heads; "
                "it must hold one value a head, then zeros"
            )
        self.core = KdaCore(
            conv=torch.cat(
                [shard.shard_heads(f"{name}.{part}_conv1d.weight")[:, 0] for part in "qkv"]
            ),
            f_b=shard.shard_heads(f"{name}.f_b_proj.weight"),
            decay_rate=a_log[: config.kda_heads].view(shard.size, -1)[shard.rank].exp(),
            dt_bias=shard.shard_heads(f"{name}.dt_bias"),
            norm=shard.replicated(f"{name}.o_norm.weight"),
            decay_bound=config.decay_bound,
            eps=config.eps,
        )

    def __call__(
        self, x: Tensor, batch: Batch, cache: KdaCache, out: Tensor | None = None
    ) -> Tensor:
        """This rank's partial output. `out` may be `x`."""
        heads = self.attend(F.linear(x, self.in_proj), batch, cache)
        return torch.mm(heads, self.out_proj.T, out=out)

    def attend(self, projected: Tensor, batch: Batch, cache: KdaCache) -> Tensor:
        slots, outputs = batch.state_slots, []
        spans = [Span(batch.seq_lens[i], not cached) for i, cached in enumerate(batch.cached_lens)]
        if spans:
            contexts = projected[: batch.num_ctx_tokens]
            outputs.append(kda_prefill(contexts, self.core, cache, slots[: len(spans)], spans))
        if batch.num_contexts < len(slots):
            rows = slice(batch.num_ctx_tokens, None)
            path = self.verify if batch.verifies else self.decode
            outputs.append(path(projected[rows], cache, slots[batch.num_contexts :]))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def decode(self, projected: Tensor, cache: KdaCache, slots: Tensor) -> Tensor:
        return kda_decode(projected, self.core, cache, slots)

    def verify(self, projected: Tensor, cache: KdaCache, slots: Tensor) -> Tensor:
        return kda_verify(projected, self.core, cache, slots)
