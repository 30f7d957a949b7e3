"""The decode path's attention, up to the input of the output projection."""

from typing import Any

from torch import Tensor

from kimi_k3_vl.batch import Batch
from kimi_k3_vl.layers.kda import Kda
from kimi_k3_vl.layers.mla import Mla
from kimi_k3_vl.layers.mla_sharded import sharded_decode
from kimi_k3_vl.ops.comm.gather import gather
from kimi_k3_vl.ops.kda.kda_decode import kda_decode
from kimi_k3_vl.ops.kda.kda_verify import kda_verify
from kimi_k3_vl.ops.mla.mla_append import mla_append
from kimi_k3_vl.ops.mla.mla_decode import mla_decode

from .decode_comm import Exchanges
from .decode_gemv import Project


def attend_one_token_each(
    project: Project, exchanges: Exchanges, layer: Kda | Mla, x: Tensor, batch: Batch, cache: Any
) -> Tensor:
    if isinstance(layer, Kda):
        return kda_decode(project("kda_in", x, layer.in_proj), layer.core, cache, batch.state_slots)
    return _attend_to_pages(project, exchanges, layer, x, batch, cache)


def attend_drafts(
    project: Project, exchanges: Exchanges, layer: Kda | Mla, x: Tensor, batch: Batch, cache: Any
) -> Tensor:
    if isinstance(layer, Kda):
        return kda_verify(project("kda_in", x, layer.in_proj), layer.core, cache, batch.state_slots)
    return _attend_to_pages(project, exchanges, layer, x, batch, cache)


def _attend_to_pages(
    project: Project, exchanges: Exchanges, layer: Mla, x: Tensor, batch: Batch, cache: Any
) -> Tensor:
    paging = cache, batch.page_table, batch.kv_lens
    gate = project("mla_in", x, layer.in_proj, exchanges.mla_latents.outbox)
    latents = exchanges.mla_latents.gathered(len(x))
    q_a = mla_append(latents, layer.q_norm, layer.kv_norm, *paging, shard=layer.token_shard)
    q_nope, q_pe = layer.split_query(project("mla_query", q_a, layer.q_b))
    absorbed = project("mla_absorb", q_nope, layer.k_up).unflatten(1, layer.k_up.shape[:2])
    if group := exchanges.mla_group:
        return sharded_decode(group, absorbed, q_pe, gate, layer.v_up, layer.scale, *paging)
    return mla_decode(absorbed, q_pe, gate, layer.v_up, layer.scale, *paging)


def attend_any_rows(
    project: Project, exchanges: Exchanges, layer: Kda | Mla, x: Tensor, batch: Batch, cache: Any
) -> Tensor:
    """The generic attention between this path's projections."""
    if isinstance(layer, Kda):
        return batch.attend(layer, cache, project("kda_in", x, layer.in_proj))
    gate = project("mla_in", x, layer.in_proj, exchanges.mla_latents.outbox)
    return batch.attend(layer, cache, gather(exchanges.mla_latents.gathered(len(x))), gate)
