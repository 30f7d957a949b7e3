"""Turns a plan into the model's batch, in buffers whose addresses a CUDA graph can rely on."""

import torch
from torch import Tensor

from kimi_k3_vl.batch import Batch, ImageRows
from kimi_k3_vl.config.deployment import pages_for
from kimi_k3_vl.runner.sampling.sampler import DRAWS_WIDTH
from kimi_k3_vl.runner.scheduler.output import Capacity, SchedulerOutput
from kimi_k3_vl.runner.transfer import staged


class Inputs:
    """Ranks in one process share these, as the model only reads them."""

    def __init__(self, capacity: Capacity, page_stride: int, device: torch.device) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        self._page_stride, self._drafting = page_stride, capacity.drafting
        # By row of the last step: the token that it ended on, and how many drafts it dropped.
        self.carried = zeros(2, capacity.slots)
        self.sampled, self.dropped = self.carried
        self.draws = torch.ones(capacity.slots, DRAWS_WIDTH, dtype=torch.float64, device=device)
        # One buffer, so that a step needs one copy. Each part starts on 16 bytes.
        self._part = -(-capacity.slots // 4) * 4
        self._buffer = zeros(3 * self._part + capacity.max_num_tokens)
        self._kv_lens, self._slots, self._sources, self._input_ids = self._buffer.split(
            [self._part] * 3 + [capacity.max_num_tokens]
        )
        self._table = zeros(capacity.slots, pages_for(capacity.max_seq_len))
        self._uploaded: list[list[int]] = [[] for _ in range(capacity.slots)]

    def load(self, plan: SchedulerOutput, whole_table: bool = False) -> Batch:
        """A batch that is captured needs the whole table: its replays may be of any length."""
        rows, images, device = plan.rows, plan.images, self._buffer.device
        ids = [token for row in rows for token in row.tokens]
        parts = [row.end for row in rows], [row.slot for row in rows], plan.sources
        _fill(self._buffer, [n for p in parts for n in p + [0] * (self._part - len(p))] + ids)
        if count := len(plan.sources):
            self._carry_over(plan, len(ids), self._sources[:count])
        if plan.draws:
            _fill(self.draws, plan.draws)
        for index, row in enumerate(rows):
            self._update_table(index, row.pages)
        width = None if whole_table else max(len(row.pages) for row in rows)
        return Batch(
            input_ids=self._input_ids[: len(ids)],
            seq_lens=tuple(len(row.tokens) for row in rows),
            cached_lens=tuple(row.cached for row in plan.contexts),
            kv_lens=self._kv_lens[: len(rows)],
            page_table=self._table[: len(rows), :width],
            state_slots=self._slots[: len(rows)],
            images=images and ImageRows(images.rows.to(device), images.embeddings.to(device)),
        )

    def _carry_over(self, plan: SchedulerOutput, tokens: int, sources: Tensor) -> None:
        """Completes the rows whose last results the host has not seen."""
        first = tokens - len(plan.generations) * plan.width
        fed = self._input_ids[first :: plan.width][: len(sources)]
        if not self._drafting:
            torch.index_select(self.sampled, 0, sources, out=fed)
            return
        anchors, dropped = self.carried.index_select(1, sources)
        fed.copy_(anchors)
        self._kv_lens.narrow(0, len(plan.contexts), len(sources)).sub_(dropped)

    def _update_table(self, index: int, pages: list[int]) -> None:
        if pages != (old := self._uploaded[index]):
            start = len(old) if pages[: len(old)] == old else 0
            _fill(self._table[index, start:], [page * self._page_stride for page in pages[start:]])
            self._uploaded[index] = list(pages)


def _fill(buffer: Tensor, values: list[int] | list[list[float]]) -> None:
    buffer[: len(values)].copy_(staged(values, buffer.dtype, buffer.device), non_blocking=True)
