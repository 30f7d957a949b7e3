"""The host's step metadata and cache pools as the model's types. Nothing on the device is copied,
so a captured graph reads whatever the host writes there before a replay."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.batch import Batch, Caches, ImageRows, KdaCache, MlaCache
from kimi_k3_vl.config.cache import CacheSpec
from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE, Deployment
from kimi_k3_vl.errors import ConfigError


@dataclass(frozen=True)
class Pools:
    """One cache manager's pools. Holds no reference to the manager."""

    caches: Caches
    index: int  # This picks the MLA layers' pool among the host's page tables.

    @classmethod
    def of(cls, metadata: Any, deployment: Deployment) -> "Pools":
        manager, kinds = metadata.kv_cache_manager, list(enumerate(deployment.config.is_kda))
        # Some hosts let a chunk run past a snapshot, and expect the model to stage its state.
        if getattr(manager, "inforward_snapshot_rows", 0):
            raise ConfigError(
                "this host takes KDA snapshots inside the forward pass, which the targets do not "
                "write; set kv_cache_config.enable_block_reuse to false"
            )
        spec = CacheSpec.of(deployment)
        caches = [(_kda if is_kda else _mla)(manager, layer, spec) for layer, is_kda in kinds]
        indices = {
            int(metadata.host_kv_cache_pool_mapping[manager.layer_offsets[layer], 0])
            for layer, is_kda in kinds
            if not is_kda
        }
        if len(indices) > 1:
            raise ConfigError(
                f"the host keeps the MLA layers in {len(indices)} pools, but the targets need one "
                "page table; remove kv_cache_config.max_attention_window"
            )
        return cls(caches, min(indices, default=0))

    def batch(self, metadata: Any, input_ids: Tensor, images: ImageRows | None) -> Batch:
        requests, cached = metadata.num_seqs, metadata.kv_cache_params.num_cached_tokens_per_seq
        return Batch(
            input_ids=input_ids[: metadata.num_tokens],
            seq_lens=tuple(metadata.seq_lens.tolist()),
            cached_lens=tuple(map(int, cached[: metadata.num_contexts])),
            kv_lens=metadata.kv_lens_cuda_runtime[:requests],
            page_table=metadata.kv_cache_block_offsets[self.index, :requests, 0],
            state_slots=metadata.mamba_metadata.state_indices[:requests],
            images=images,
        )


def _kda(manager: Any, layer: int, spec: CacheSpec) -> KdaCache:
    pools = manager.mamba_layer_cache(layer)
    _expect(f"layer {layer}'s convolution window", pools.conv, spec.dtype, spec.conv)
    _expect(f"layer {layer}'s KDA state", pools.temporal, "float32", spec.state)
    return KdaCache(pools.conv, pools.temporal)


def _mla(manager: Any, layer: int, spec: CacheSpec) -> MlaCache:
    """V2 gives dense pages from this layer's first; V1, a strided view of the whole pool."""
    pool, width = manager.get_buffers(layer), spec.page[1]
    _expect(f"layer {layer}'s MLA page", pool, spec.page_dtype, (1, TOKENS_PER_PAGE, 1, width))
    page = TOKENS_PER_PAGE * width
    layers, gap = divmod(pool.stride(0), page)
    if (layers, gap) == (1, 0):
        return MlaCache(pool[:, 0, :, 0])
    offset, skew = divmod(pool.storage_offset(), page)
    if gap or skew or offset >= layers:
        raise ConfigError(
            f"layer {layer}'s MLA pages start at element {pool.storage_offset()} and are "
            f"{pool.stride(0)} apart, which is not an interleaving of pages of {page}"
        )
    shape = len(pool) * layers, TOKENS_PER_PAGE, width
    return MlaCache(pool.as_strided(shape, (page, width, 1), 0), offset)


def _expect(what: str, pool: Tensor, dtype: str, shape: tuple[int, ...]) -> None:
    dense = pool[0].is_contiguous()
    if pool.dtype != getattr(torch, dtype) or pool.shape[1:] != shape or not dense:
        raise ConfigError(
            f"the host holds {what} as {'dense' if dense else 'strided'} {pool.dtype} "
            f"{list(pool.shape[1:])}, but the targets need dense torch.{dtype} {list(shape)}; see "
            "kv_cache_config's dtype, mamba_ssm_cache_dtype and tokens_per_block"
        )
