"""Turns a scheduled step into the model's batch, in buffers whose addresses a graph can rely on."""

from collections.abc import Sequence

import torch
from torch import Tensor

from kimi_k3_vl.batch import Batch
from kimi_k3_vl.config.deployment import pages_for
from kimi_k3_vl.runner.scheduler.output import Capacity, SchedulerOutput
from kimi_k3_vl.runner.transfer import staged

LENGTH, LAST_TOKEN = 0, 1  # These are columns of `Inputs.carried`. The drafts follow them.


class Inputs:
    """A stage's ranks in one process share these, as the model only reads them."""

    def __init__(self, capacity: Capacity, page_stride: int, device: torch.device) -> None:
        def zeros(*shape: int) -> Tensor:
            return torch.zeros(shape, dtype=torch.int32, device=device)

        self._page_stride, width = page_stride, pages_for(capacity.max_seq_len)
        # What each slot's last step left stays on the device, so that the next need not wait for
        # the host: the cached length, the token that was sampled, and the drafts after it.
        rows = capacity.drafting.rows if capacity.drafting else 1
        self.carried = zeros(1 + capacity.slots, LAST_TOKEN + rows)
        self.tables = zeros(1 + capacity.slots, width)
        self._step_tables = zeros(capacity.slots, width)
        # One buffer holds the rest, so that a step needs one copy. Each part starts on 16 bytes.
        self._part = -(-capacity.slots // 4) * 4
        sizes = [self._part] * 3 + [capacity.max_num_tokens]
        self._buffer = zeros(sum(sizes))
        count, self._kv_lens, self._slots, self.input_ids = self._buffer.split(sizes)
        self.num_tokens = count[:1]

    def load(self, plan: SchedulerOutput, whole_table: bool = False) -> Batch:
        """A batch that is captured needs the whole table, as its replays may be of any length."""
        rows, contexts = plan.rows, len(plan.contexts)
        ids = [token for row in rows for token in row.tokens]
        parts = [len(ids)], [row.end for row in rows], [row.slot for row in rows]
        fill(self._buffer, [n for p in parts for n in p + [0] * (self._part - len(p))] + ids)
        for row in rows:
            if row.pages:
                entries = [page * self._page_stride for page in row.pages]
                fill(self.tables[row.slot, row.first_page :], entries)
        slots, kv_lens = self._slots[: len(rows)], self._kv_lens[: len(rows)]
        tables = torch.index_select(self.tables, 0, slots, out=self._step_tables[: len(rows)])
        if plan.carried and plan.generations:
            carried = self.carried.index_select(0, slots[contexts:])
            fed = self.input_ids[len(ids) - len(carried) * plan.width : len(ids)]
            fed.view(-1, plan.width).copy_(carried[:, LAST_TOKEN : LAST_TOKEN + plan.width])
            torch.add(carried[:, LENGTH], plan.width, out=kv_lens[contexts:])
        return Batch(
            input_ids=self.input_ids[: len(ids)],
            seq_lens=tuple(len(row.tokens) for row in rows),
            cached_lens=tuple(row.cached for row in plan.contexts),
            kv_lens=kv_lens,
            page_table=tables[:, : None if whole_table else pages_for(max(parts[1]))],
            state_slots=slots,
            snapshots=tuple(plan.snapshots),
        )


def fill(buffer: Tensor, values: Sequence[int] | Sequence[Sequence[float]]) -> None:
    """Overwrites the start of a device buffer, without waiting for the device."""
    buffer[: len(values)].copy_(staged(values, buffer.dtype, buffer.device), non_blocking=True)
