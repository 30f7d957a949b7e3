"""Turns a plan into the model's batch, in buffers whose addresses a CUDA graph can rely on."""

import torch
from torch import Tensor

from kimi_k3_vl.batch import Batch, ImageRows
from kimi_k3_vl.runner.plan import RESERVED, Limits, Plan, pages_for


class Inputs:
    """Ranks in one process share these, as the model only reads them."""

    def __init__(self, limits: Limits, page_stride: int, device: torch.device) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        self._page_stride = page_stride
        self._input_ids = zeros(limits.max_num_tokens)
        self._kv_lens, self._slots = zeros(limits.slots), zeros(limits.slots)
        self._table = zeros(limits.slots, pages_for(limits.max_seq_len))

    def load(self, plan: Plan, whole_table: bool = False) -> Batch:
        """A batch that is captured needs the whole table: its replays may be of any length."""
        rows = plan.rows
        width = max(len(row.pages) for row in rows)
        pages = _int32([row.pages + [RESERVED] * (width - len(row.pages)) for row in rows])
        table = _fill(self._table[:, :width], pages * self._page_stride)
        images, device = plan.images, table.device
        return Batch(
            input_ids=_fill(self._input_ids, _int32([t for row in rows for t in row.tokens])),
            seq_lens=tuple(len(row.tokens) for row in rows),
            cached_lens=tuple(row.cached for row in plan.contexts),
            kv_lens=_fill(self._kv_lens, _int32([row.cached + len(row.tokens) for row in rows])),
            page_table=self._table[: len(rows)] if whole_table else table,
            state_slots=_fill(self._slots, _int32([row.slot for row in rows])),
            images=images and ImageRows(images.rows.to(device), images.embeddings.to(device)),
        )


def _int32(values: list) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def _fill(buffer: Tensor, values: Tensor) -> Tensor:
    # CUDA stages pageable memory before the call returns, so `values` may be freed at once.
    return buffer[: len(values)].copy_(values, non_blocking=True)
