"""The decode path's exchanges. All layers share them, and they are made before any capture."""

from dataclasses import dataclass

import torch

from kimi_k3_vl.distributed.context_parallel import ContextGroup, decode_group
from kimi_k3_vl.distributed.exchange import OneShot, TwoShot
from kimi_k3_vl.layers.model import KimiK3
from kimi_k3_vl.ops.comm.lamport import share_of


@dataclass(frozen=True)
class Exchanges:
    """In the order of a layer. No exchange may follow itself, so each sublayer has its own."""

    mla_latents: OneShot
    mla_group: ContextGroup | None  # A cache that is sharded by token adds two exchanges here.
    attention: OneShot | TwoShot
    moe_front: OneShot
    moe_latent: OneShot | TwoShot
    feed_forward: OneShot | TwoShot
    logits: OneShot

    @classmethod
    def create(cls, model: KimiK3, tokens: int, two_shot: bool) -> "Exchanges":
        config, comm = model.config, model.comm
        dtype, device = model.no_rows.dtype, model.no_rows.device
        reduction = TwoShot if two_shot else OneShot

        def gathering(dtype: torch.dtype, *widths: int) -> OneShot:
            share = sum(share_of(width, comm.size) for width in widths)
            return OneShot(comm, tokens, share, dtype, device)

        return cls(
            mla_latents=gathering(dtype, config.q_rank + config.kv_rank + config.rope_dim),
            mla_group=decode_group(comm, model.dcp_size, config, model.no_rows, tokens),
            attention=reduction(comm, tokens, config.hidden_size, dtype, device),
            moe_front=gathering(torch.float32, config.latent_size, config.num_experts),
            moe_latent=reduction(comm, tokens, config.latent_size, dtype, device),
            feed_forward=reduction(comm, tokens, config.hidden_size, dtype, device),
            logits=gathering(torch.float32, config.vocab_size),
        )
