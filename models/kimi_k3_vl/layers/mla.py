"""Gated multi-head latent attention over the paged cache. No rotary embedding is applied."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kimi_k3_vl.batch import Batch, MlaCache
from kimi_k3_vl.comm import Communicator
from kimi_k3_vl.layers.shard import Shard
from kimi_k3_vl.ops.mailbox import Inbox
from kimi_k3_vl.ops.mla_append import mla_append, normalise_latents
from kimi_k3_vl.ops.mla_decode import mla_decode
from kimi_k3_vl.ops.paging import places

_QUERIES_AT_ONCE = 1024  # bounds the causal mask
# cuDNN is left out because it compiles a plan for every new length.
_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Mla:
    """A projected row is [this rank's share of q_a and kv_a | its heads' output gate]."""

    def __init__(self, shard: Shard, name: str, comm: Communicator) -> None:
        config, self._comm = shard.config, comm
        latents = shard.share(f"{name}.q_a_proj.weight", f"{name}.kv_a_proj_with_mqa.weight")
        self.share = len(latents)
        self.in_proj = torch.cat([latents, shard.heads(f"{name}.g_proj.weight")])
        self.q_norm = shard.whole(f"{name}.q_a_layernorm.weight")
        self.kv_norm = shard.whole(f"{name}.kv_a_layernorm.weight")
        self.q_b = shard.heads(f"{name}.q_b_proj.weight")
        kv_b = shard.heads(f"{name}.kv_b_proj.weight").unflatten(
            0, (-1, config.nope_dim + config.v_dim)
        )
        self.k_up = kv_b[:, : config.nope_dim].mT.contiguous()  # [heads, kv_rank, nope_dim]
        self.v_up = kv_b[:, config.nope_dim :].clone()  # [heads, v_dim, kv_rank]
        self.out_proj = shard.heads(f"{name}.o_proj.weight", axis=1)
        self.scale = (config.nope_dim + config.rope_dim) ** -0.5

    def __call__(self, x: Tensor, batch: Batch, cache: MlaCache) -> Tensor:
        """This rank's partial output."""
        projected = F.linear(x, self.in_proj)
        latents = self._comm.all_gather(projected[:, : self.share].contiguous())
        latents = latents.transpose(0, 1).flatten(1)
        return F.linear(
            self.attend(latents, projected[:, self.share :], batch, cache), self.out_proj
        )

    def attend(self, latents: Tensor, gate: Tensor, batch: Batch, cache: MlaCache) -> Tensor:
        outputs = [
            self.prefill(latents[rows], gate[rows], cache, batch.page_table[request], cached)
            for request, rows, cached in batch.contexts()
        ]
        if batch.num_contexts < len(batch.kv_lens):
            rows, requests = slice(batch.num_ctx_tokens, None), slice(batch.num_contexts, None)
            paging = cache, batch.page_table[requests], batch.kv_lens[requests]
            q_a = mla_append(Inbox.of(latents[rows]), self.q_norm, self.kv_norm, *paging)
            own, shared = self.split_query(F.linear(q_a, self.q_b))
            absorbed = torch.einsum("thn,hcn->thc", own, self.k_up).contiguous()
            outputs.append(mla_decode(absorbed, shared, gate[rows], self.v_up, self.scale, *paging))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def split_query(self, q: Tensor) -> tuple[Tensor, Tensor]:
        """The part that meets each head's own keys, and the part that meets the shared key."""
        heads, _, nope_dim = self.k_up.shape
        q = q.unflatten(1, (heads, -1))
        return q[..., :nope_dim], q[..., nope_dim:]

    def prefill(
        self, latents: Tensor, gate: Tensor, cache: MlaCache, pages: Tensor, cached: int
    ) -> Tensor:
        """One request's tokens, which follow `cached` others."""
        (heads, rank, _), length = self.k_up.shape, cached + len(latents)
        q_a, rows = normalise_latents(latents, self.q_norm, self.kv_norm, cache)
        cache.pages[places(cache, pages, cached, length)] = rows
        rows = cache.pages[places(cache, pages, 0, length)]
        latent, shared_key = rows[:, :rank], rows[:, rank:]
        q = F.linear(q_a, self.q_b).unflatten(1, (heads, -1)).transpose(0, 1)[None]
        k = torch.cat([latent @ self.k_up, shared_key.expand(heads, -1, -1)], -1)[None]
        v = (latent @ self.v_up.mT)[None]
        positions, outputs = torch.arange(length, device=q.device), []
        for start in range(cached, length, _QUERIES_AT_ONCE):
            stop = min(start + _QUERIES_AT_ONCE, length)
            with sdpa_kernel(_BACKENDS):
                out = F.scaled_dot_product_attention(
                    q[:, :, start - cached : stop - cached], k[:, :, :stop], v[:, :, :stop],
                    attn_mask=positions[:stop] <= positions[start:stop, None], scale=self.scale,
                )  # fmt: skip
            outputs.append(out[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs) * gate.sigmoid()
