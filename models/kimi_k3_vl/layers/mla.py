"""Gated multi-head latent attention over the paged cache. No rotary embedding is applied."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kimi_k3_vl.batch import Batch, MlaCache
from kimi_k3_vl.config.deployment import TOKENS_AT_ONCE
from kimi_k3_vl.distributed.communicator import Communicator
from kimi_k3_vl.ops.comm.lamport import Inbox
from kimi_k3_vl.ops.mla.mla_append import mla_append
from kimi_k3_vl.ops.mla.mla_decode import mla_decode
from kimi_k3_vl.ops.mla.paging import cached_rows
from kimi_k3_vl.weights.shard import Shard

_CPU_FLASH = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_GPU_FLASH = torch.ops.aten._scaled_dot_product_flash_attention


class Mla:
    """A projected row is [this rank's share of q_a and kv_a | its heads' output gate]."""

    def __init__(self, shard: Shard, name: str, comm: Communicator) -> None:
        config, self._comm = shard.config, comm
        latents = shard.shard_padded(f"{name}.q_a_proj.weight", f"{name}.kv_a_proj_with_mqa.weight")
        self.share = len(latents)
        self.in_proj = torch.cat([latents, shard.shard_heads(f"{name}.g_proj.weight")])
        self.q_norm = shard.replicated(f"{name}.q_a_layernorm.weight")
        self.kv_norm = shard.replicated(f"{name}.kv_a_layernorm.weight")
        self.q_b = shard.shard_heads(f"{name}.q_b_proj.weight")
        kv_b = shard.shard_heads(f"{name}.kv_b_proj.weight").unflatten(
            0, (-1, config.nope_dim + config.v_dim)
        )
        self.k_up = kv_b[:, : config.nope_dim].mT.contiguous()  # [heads, kv_rank, nope_dim]
        self.v_up = kv_b[:, config.nope_dim :].clone()  # [heads, v_dim, kv_rank]
        self.out_proj = shard.shard_heads(f"{name}.o_proj.weight", axis=1)
        self.scale = (config.nope_dim + config.rope_dim) ** -0.5

    def __call__(
        self, x: Tensor, batch: Batch, cache: MlaCache, out: Tensor | None = None
    ) -> Tensor:
        """This rank's partial output. `out` may be `x`."""
        projected = F.linear(x, self.in_proj)
        latents = self._comm.all_gather(projected[:, : self.share].contiguous())
        latents = latents.transpose(0, 1).flatten(1)
        heads = batch.attend(self, cache, latents, projected[:, self.share :])
        return torch.mm(heads, self.out_proj.T, out=out)

    def attend(
        self, latents: Tensor, gate: Tensor, batch: Batch, cache: MlaCache,
        out: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """The gated heads, [tokens, heads * v_dim], which are written to `out` if it is given."""
        outputs = []
        for request, rows, cached in batch.contexts():
            pages = batch.page_table[request]
            for start in range(rows.start, rows.stop, TOKENS_AT_ONCE):
                span = slice(start, min(start + TOKENS_AT_ONCE, rows.stop))
                before = cached + start - rows.start
                outputs.append(self.prefill(latents[span], gate[span], cache, pages, before))
        if batch.num_contexts < len(batch.kv_lens):
            rows, requests = slice(batch.num_ctx_tokens, None), slice(batch.num_contexts, None)
            paging = cache, batch.page_table[requests], batch.kv_lens[requests]
            q_a = mla_append(Inbox.of(latents[rows]), self.q_norm, self.kv_norm, *paging)
            q_nope, q_pe = self.split_query(F.linear(q_a, self.q_b))
            absorbed = torch.einsum("thn,hcn->thc", q_nope, self.k_up).contiguous()
            outputs.append(mla_decode(absorbed, q_pe, gate[rows], self.v_up, self.scale, *paging))
        return outputs[0] if out is None and len(outputs) == 1 else torch.cat(outputs, out=out)

    def split_query(self, q: Tensor) -> tuple[Tensor, Tensor]:
        """`q_nope`, which meets each head's own keys, and `q_pe`, which meets the shared key."""
        heads, _, nope_dim = self.k_up.shape
        q = q.unflatten(1, (heads, -1))
        return q[..., :nope_dim], q[..., nope_dim:]

    def prefill(
        self, latents: Tensor, gate: Tensor, cache: MlaCache, pages: Tensor, cached: int
    ) -> Tensor:
        """One request's tokens, which follow `cached` others. Those are expanded a span at a time,
        so the scratch does not grow with the context."""
        length = cached + len(latents)
        paging = cache, pages[None], pages.new_full((1,), length)
        q_a = mla_append(Inbox.of(latents), self.q_norm, self.kv_norm, *paging)
        q = F.linear(q_a, self.q_b).unflatten(1, (len(self.k_up), -1)).transpose(0, 1)
        out, lse = self._attend_span(q, cached_rows(cache, pages, cached, length), causal=True)
        for start in range(0, cached, TOKENS_AT_ONCE):
            rows = cached_rows(cache, pages, start, min(start + TOKENS_AT_ONCE, cached))
            part, part_lse = self._attend_span(q, rows, causal=False)
            out = out.float().lerp_(part.float(), (part_lse - lse).sigmoid()[..., None])
            lse = lse.logaddexp(part_lse)
        gates = gate.sigmoid().unflatten(1, (len(q), -1))
        return gates.mul_(out.transpose(0, 1)).flatten(1)

    def _attend_span(self, q: Tensor, rows: Tensor, causal: bool) -> tuple[Tensor, Tensor]:
        """The heads' outputs, and the log-sum-exp of their scores."""
        (heads, v_dim, rank), nope_dim, width = self.v_up.shape, self.k_up.shape[2], q.shape[2]
        latent = rows[:, :rank].expand(heads, -1, -1)
        both = q.new_empty(heads, len(rows), v_dim + width)
        values, keys, k_pe = both.tensor_split([v_dim, v_dim + nope_dim], 2)
        torch.bmm(latent, self.v_up.mT, out=values)
        torch.bmm(latent, self.k_up, out=keys)
        k_pe.copy_(rows[:, rank:])
        # These are what torch's attention calls, and they also give the LSE. They want values as
        # wide as keys, so the values run on into the keys, and those columns are dropped.
        flash = _CPU_FLASH if q.device.type == "cpu" else _GPU_FLASH
        k, v = both[None, :, :, v_dim:], both[None, :, :, :width]
        out, lse, *_ = flash(q[None], k, v, is_causal=causal, scale=self.scale)
        return out[0, :, :, :v_dim], lse[0]
