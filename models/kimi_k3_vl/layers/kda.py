"""Kimi Delta Attention over pooled state."""

import functools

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
        heads = batch.attend(self, cache, F.linear(x, self.in_proj))
        return torch.mm(heads, self.out_proj.T, out=out)

    def attend(
        self, projected: Tensor, batch: Batch, cache: KdaCache, out: Tensor | None = None
    ) -> Tensor:
        """The heads' gated outputs, [tokens, heads * dim], in `out` if it is given."""
        slots, contexts = batch.state_slots, batch.num_contexts
        generate = kda_verify if batch.verifies else kda_decode
        if not contexts:
            return generate(projected, self.core, cache, slots, out)
        spans = _spans(batch.seq_lens, batch.cached_lens, batch.snapshots)
        if contexts == len(batch.seq_lens):
            return kda_prefill(projected, self.core, cache, slots, spans, out)
        out, rows = self.core.output_for(projected, out), batch.num_ctx_tokens
        kda_prefill(projected[:rows], self.core, cache, slots[:contexts], spans, out[:rows])
        generate(projected[rows:], self.core, cache, slots[contexts:], out[rows:])
        return out


@functools.lru_cache(maxsize=4)  # Every layer of a step asks for the same spans.
def _spans(
    seq_lens: tuple[int, ...], cached_lens: tuple[int, ...],
    snapshots: tuple[tuple[int, int, int], ...],
) -> tuple[Span, ...]:  # fmt: skip
    wanted: list[list[tuple[int, int]]] = [[] for _ in cached_lens]
    for request, offset, slot in sorted(snapshots):
        wanted[request].append((offset, slot))
    return tuple(
        Span(seq_lens[i], not cached, tuple(wanted[i])) for i, cached in enumerate(cached_lens)
    )
