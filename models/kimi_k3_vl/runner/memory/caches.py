"""A rank's KDA and MLA pools, interleaved and strided as TensorRT-LLM's are."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from kimi_k3_vl.batch import Caches, KdaCache, MlaCache
from kimi_k3_vl.config.cache import CacheSpec
from kimi_k3_vl.ops.kda.kda_commit import kda_commit
from kimi_k3_vl.ops.spec.draft_paging import DraftCache
from kimi_k3_vl.runner.scheduler.output import RESERVED, Capacity


class LayerCaches(list[KdaCache | MlaCache]):
    """Each layer's views of the pools, with the drafter's pages and the records of drafts."""

    def __init__(self, spec: CacheSpec, capacity: Capacity, device: torch.device) -> None:
        dtype, states = getattr(torch, spec.dtype), 1 + capacity.slots + capacity.snapshots
        shape: tuple[int, ...] = states, spec.kda_layers, spec.kda_layer_bytes
        self._slots = torch.empty(shape, dtype=torch.uint8, device=device)
        shape = 1 + capacity.pages, spec.mla_layers, *spec.page
        pages = torch.empty(shape, dtype=getattr(torch, spec.page_dtype), device=device)
        # Padding rows are never prefilled, so they read whatever is here.
        self._slots[RESERVED], pages[RESERVED] = 0, 0
        self._kda = [_kda_cache(spec, layer, dtype) for layer in self._slots.unbind(1)]
        kda = iter(self._kda)
        mla = (MlaCache(pages.flatten(0, 1), offset) for offset in range(spec.mla_layers))
        super().__init__(next(kda) if is_kda else next(mla) for is_kda in spec.is_kda)
        draft_pages = pages.new_empty(len(pages), *spec.draft_page, dtype=dtype)
        self.draft = DraftCache(draft_pages, spec.page_stride)
        self.draft.pages[RESERVED] = 0
        rows = capacity.drafting.requests * capacity.drafting.rows if capacity.drafting else 0
        shape = spec.kda_layers * rows, *spec.record
        self._records = torch.empty(shape, dtype=torch.float32, device=device)
        self._recording: dict[int, Caches] = {0: list(self)}

    def copy_slot(self, source: int, target: int) -> None:
        self._slots[target].copy_(self._slots[source])

    def records(self, rows: int) -> Tensor:
        """[KDA layers, rows, planes, channels]: what a step left of the rows that it verified."""
        return self._records[: len(self._kda) * rows].unflatten(0, (len(self._kda), rows))

    def recording(self, rows: int) -> Caches:
        """The caches for a step that verifies this many rows."""
        if rows not in self._recording:
            records = iter(self.records(rows))
            self._recording[rows] = [
                replace(cache, record=next(records)) if isinstance(cache, KdaCache) else cache
                for cache in self
            ]
        return self._recording[rows]

    def commit(self, records: Tensor, slots: Tensor, kept: Tensor) -> None:
        """Advances each slot by its first `kept` verified rows. MLA needs only the new length."""
        if self._kda:
            kda_commit(records, self._kda, slots, kept)


def _kda_cache(spec: CacheSpec, layer: Tensor, dtype: torch.dtype) -> KdaCache:
    def part(offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        return layer.narrow(1, offset, size).view(dtype).unflatten(1, shape)

    return KdaCache(part(spec.conv_offset, spec.conv, dtype), part(0, spec.state, torch.float32))
