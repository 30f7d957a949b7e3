"""Cache managers with the host's two layouts of pages, and the metadata of a step."""

from dataclasses import dataclass

import torch

BLOCKS, SLOTS = 12, 5
DUMMY = 0  # the block and the slot that all padding requests share


@dataclass(frozen=True, slots=True)
class MambaLayerCache:
    conv: torch.Tensor
    temporal: torch.Tensor


class KimiK3HybridCacheManager:
    """Layers are interleaved in both pools, which are full of NaN but for the dummy's part."""

    __slots__ = (
        "__weakref__", "_conv", "_kda", "_mla", "_pages", "_state", "_v2",
        "kv_cache_pool_mapping", "layer_offsets",
    )  # fmt: skip

    def __init__(self, model_config, cache_config, device):
        text, dtype = model_config.pretrained_config, model_config.torch_dtype
        linear, layers = text.linear_attn_config, range(text.num_hidden_layers)
        self._kda = [layer for layer in layers if layer + 1 in linear["kda_layers"]]
        self._mla = [layer for layer in layers if layer not in self._kda]
        self._v2 = cache_config.use_kv_cache_manager_v2
        heads, dim = linear["num_heads"] // model_config.mapping.tp_size, linear["head_dim"]

        def pool(dtype, *shape):
            tensor = torch.full(shape, torch.nan, dtype=dtype, device=device)
            tensor[DUMMY] = 0
            return tensor

        slots, taps = (SLOTS, len(self._kda)), linear["short_conv_kernel_size"]
        self._conv = pool(dtype, *slots, 3 * heads * dim, taps - 1)
        self._state = pool(model_config.quant_config.mamba_ssm_cache_dtype, *slots, heads, dim, dim)
        page = cache_config.tokens_per_block, 1, text.kv_lora_rank + text.qk_rope_head_dim
        fp8 = model_config.quant_config.kv_cache_quant_algo == "FP8"
        self._pages = pool(torch.float8_e4m3fn if fp8 else dtype, BLOCKS, len(self._mla), 1, *page)
        # A local index is not the model's, and the MLA layers' pool is not the first.
        self.layer_offsets = {layer: local for local, layer in enumerate(self._kda + self._mla)}
        self.kv_cache_pool_mapping = torch.tensor(
            [[0, 0]] * len(self._kda) + [[1, 0]] * len(self._mla), dtype=torch.int32
        )

    def get_buffers(self, layer_idx, kv_layout="NHD"):
        position = self._mla.index(layer_idx)
        return self._pages.flatten(0, 1)[position:] if self._v2 else self._pages[:, position]

    def mamba_layer_cache(self, layer_idx):
        position = self._kda.index(layer_idx)
        return MambaLayerCache(self._conv[:, position], self._state[:, position])


@dataclass(slots=True)
class KVCacheParams:
    num_cached_tokens_per_seq: list[int]


@dataclass(slots=True)
class Mamba2Metadata:
    state_indices: torch.Tensor  # as long as the largest batch


@dataclass(slots=True)
class TrtllmAttentionMetadata:
    kv_cache_manager: KimiK3HybridCacheManager
    mamba_metadata: Mamba2Metadata
    kv_cache_params: KVCacheParams
    seq_lens: torch.Tensor
    num_contexts: int
    kv_lens_cuda_runtime: torch.Tensor
    kv_cache_block_offsets: torch.Tensor

    @property
    def num_seqs(self):
        return len(self.seq_lens)

    @property
    def num_tokens(self):
        return int(self.seq_lens.sum())

    @property
    def host_kv_cache_pool_mapping(self):
        return self.kv_cache_manager.kv_cache_pool_mapping
