"""The decode path's exchanges. All layers share them, and they are made before any capture."""

from dataclasses import dataclass

import torch

from kimi_k3_vl.config.thresholds import MAX_WIDE_TOKENS
from kimi_k3_vl.distributed.context_parallel import ContextGroup, decode_group
from kimi_k3_vl.distributed.exchange import OneShot, TwoShot, all_reduces
from kimi_k3_vl.layers.model import KimiK3
from kimi_k3_vl.ops.comm.lamport import share_of


@dataclass(frozen=True)
class Exchanges:
    """They come in a layer's order. No exchange may follow itself, so each sublayer has one."""

    mla_latents: OneShot
    mla_group: ContextGroup | None  # A cache that is sharded by token adds two exchanges here.
    attention: OneShot | TwoShot
    moe_front: OneShot
    moe_latent: OneShot | TwoShot
    feed_forward: OneShot | TwoShot
    logits: OneShot

    @classmethod
    def by_tokens(cls, model: KimiK3) -> dict[int, "Exchanges"]:
        """The exchanges of a step of each token count."""
        config, comm = model.config, model.comm
        dtype, device = model.no_rows.dtype, model.no_rows.device

        def all_gather(dtype: torch.dtype, *widths: int) -> OneShot:
            share = sum(share_of(width, comm.size) for width in widths)
            return OneShot(comm, MAX_WIDE_TOKENS, share, dtype, device)

        latents = all_gather(dtype, config.q_rank + config.kv_rank + config.rope_dim)
        group = decode_group(comm, model.dcp_size, config, model.no_rows, MAX_WIDE_TOKENS)
        attention = all_reduces(comm, config.hidden_size, dtype, device)
        moe_front = all_gather(torch.float32, config.latent_size, config.num_experts)
        moe_latent = all_reduces(comm, config.latent_size, dtype, device)
        feed_forward = all_reduces(comm, config.hidden_size, dtype, device)
        logits = all_gather(torch.float32, config.vocab_size)
        return {
            n: cls(latents, group, attention[n], moe_front, moe_latent[n], feed_forward[n], logits)
            for n in attention
        }
