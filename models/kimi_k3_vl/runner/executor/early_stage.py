"""A stage before the last. It sends its residual stream on, and later learns what was sampled."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from kimi_k3_vl.batch import Batch
from kimi_k3_vl.distributed.ranks import Channel
from kimi_k3_vl.runner.executor.feedback import Unsettled, deferred_saves
from kimi_k3_vl.runner.executor.inputs import LENGTH
from kimi_k3_vl.runner.executor.piecewise import Outputs
from kimi_k3_vl.runner.executor.stage import StageRunner
from kimi_k3_vl.runner.scheduler.output import SchedulerOutput
from kimi_k3_vl.runner.transfer import upload

_Records = dict[int, Tensor]  # These are each rank's KDA records of a step's drafts.


class EarlyStage(StageRunner):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._unsettled = Unsettled[tuple[SchedulerOutput, _Records]](self._last + 1)

    def execute(self, plan: SchedulerOutput, images: Tensor | None) -> None:
        for earlier in self._unsettled.due(plan):
            self._settle(*earlier)
        if not plan.rows:
            return
        (batch, phases), index = self.start(plan, images), self.stage.index
        # The next step overwrites the outputs and the records, so a step in flight has copies.
        for planes in next(phases):
            self.ranks.links.send(planes.clone(), Channel.FORWARD, index, index + 1)
        records: _Records = {}
        if rows := plan.num_verified:
            padded = batch.num_tokens - batch.num_ctx_tokens
            for rank, caches in self.caches.items():
                kept = caches.records(padded)[:, :rows]
                records[rank] = kept.clone(memory_format=torch.contiguous_format)
        deferred = deferred_saves(plan)
        self.copy_slots([pair for pair in plan.saves if pair not in deferred])
        self._unsettled.add(plan, (plan, records))

    def phases(self, plan: SchedulerOutput, batch: Batch, outputs: Outputs) -> Iterator[Any]:
        yield [output.hidden for output in outputs.values()]

    def _settle(self, plan: SchedulerOutput, records: _Records) -> None:
        """Takes a step's new lengths, tokens and drafts, and commits the rows that were
        accepted."""
        carried = self.inputs.carried
        slots = upload([row.slot for row in plan.sampled], torch.int32, carried.device)
        feedback = carried.new_empty(len(slots), carried.shape[1])
        self.ranks.links.receive(feedback, Channel.FEEDBACK, self._last, self.stage.index)
        if records:
            verified = slice(len(slots) - len(plan.generations), None)
            kept = feedback[verified, LENGTH] - carried[slots[verified], LENGTH]
            for rank, caches in self.caches.items():
                caches.commit(records[rank], slots[verified], kept)
            self.copy_slots(deferred_saves(plan))
        carried[slots] = feedback
