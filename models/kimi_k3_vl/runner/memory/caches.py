"""A rank's KDA and MLA pools, interleaved and strided as TensorRT-LLM's are."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from kimi_k3_vl.batch import KdaCache, MlaCache
from kimi_k3_vl.config.deployment import TOKENS_PER_PAGE, Deployment
from kimi_k3_vl.layers.drafter import cache_shape
from kimi_k3_vl.ops.spec.draft_paging import DraftCache
from kimi_k3_vl.runner.scheduler.output import RESERVED, Capacity

_ALIGNMENT = 16


class LayerCaches(list[KdaCache | MlaCache]):
    """Each layer's views, the bytes of the slots behind them, and the drafter's pages."""

    def __init__(
        self, views: Iterable[KdaCache | MlaCache], slots: Tensor, draft: DraftCache
    ) -> None:
        super().__init__(views)
        self._slots, self.draft = slots, draft

    def copy_slot(self, source: int, target: int) -> None:
        self._slots[target].copy_(self._slots[source])


class CacheLayout:
    """A slot holds every KDA layer's state and window in turn; a page, every MLA layer's rows.

    The drafter's rows of a page lie in a pool of their own.
    """

    def __init__(self, deployment: Deployment) -> None:
        config = deployment.config
        heads, dim = config.kda_heads // deployment.mapping.tp_size, config.kda_head_dim
        self._is_kda = config.is_kda
        self._dtype: torch.dtype = getattr(torch, deployment.dtype)
        self._state = (heads, dim, dim)
        self._conv = (3 * heads * dim, config.conv_taps - 1)
        self._page = (TOKENS_PER_PAGE, config.kv_rank + config.rope_dim)
        self._state_bytes = math.prod(self._state) * torch.float32.itemsize
        self._conv_bytes = math.prod(self._conv) * self._dtype.itemsize
        self._layer_bytes = _aligned(self._state_bytes) + _aligned(self._conv_bytes)
        self.slot_bytes = sum(config.is_kda) * self._layer_bytes
        # A page table counts single layers' pages, so its entries are multiples of this.
        self.page_stride = max(1, config.is_kda.count(False))
        drafter = deployment.drafter
        self._draft_page = cache_shape(drafter, deployment.mapping.tp_size) if drafter else (0,)
        elements = self.page_stride * math.prod(self._page) + math.prod(self._draft_page)
        self.page_bytes = elements * self._dtype.itemsize

    def allocate(self, capacity: Capacity, device: torch.device) -> LayerCaches:
        slots = torch.empty(
            (1 + capacity.slots + capacity.snapshots, sum(self._is_kda), self._layer_bytes),
            dtype=torch.uint8,
            device=device,
        )
        pages = torch.empty(
            (1 + capacity.pages, self.page_stride, *self._page), dtype=self._dtype, device=device
        )
        # Padding rows are never prefilled, so they read whatever is here.
        slots[RESERVED], pages[RESERVED] = 0, 0
        kda = (self._kda_cache(layer) for layer in slots.unbind(1))
        mla = (MlaCache(pages.flatten(0, 1), offset) for offset in range(self.page_stride))
        views = (next(kda) if is_kda else next(mla) for is_kda in self._is_kda)
        draft = DraftCache(pages.new_empty(len(pages), *self._draft_page), self.page_stride)
        return LayerCaches(views, slots, draft)

    def _kda_cache(self, layer: Tensor) -> KdaCache:
        state = layer.narrow(1, 0, self._state_bytes)
        conv = layer.narrow(1, _aligned(self._state_bytes), self._conv_bytes)
        return KdaCache(
            conv=conv.view(self._dtype).unflatten(1, self._conv),
            state=state.view(torch.float32).unflatten(1, self._state),
        )


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
