"""When a stage before the last must take in what the last stage sampled."""

from collections import deque
from typing import Generic, TypeVar

from kimi_k3_vl.runner.scheduler.output import SchedulerOutput

T = TypeVar("T")


class Unsettled(Generic[T]):
    """The steps whose feedback a stage has yet to receive, oldest first.

    Feedback is received in the compute stream, so each is put off until a step touches one of its
    slots, or until it must have arrived because a whole round of steps has followed.
    """

    def __init__(self, stages: int) -> None:
        self._stages, self._step = stages, 0
        self._steps: deque[tuple[int, set[int], T]] = deque()

    def due(self, plan: SchedulerOutput) -> list[T]:
        """Removes what must be settled before this step. An empty step settles everything."""
        self._step += 1
        touched = {row.slot for row in plan.rows}.union(*plan.restores, *plan.saves)
        touched.update(slot for _, _, slot in plan.snapshots)
        count = 0
        for place, (step, slots, _) in enumerate(self._steps, 1):
            if not plan.rows or step <= self._step - self._stages or slots & touched:
                count = place
        return [self._steps.popleft()[2] for _ in range(count)]

    def add(self, plan: SchedulerOutput, item: T) -> None:
        """Adds the step that `due` was last called for, if it samples."""
        if plan.sampled:
            slots = {row.slot for row in plan.sampled}.union(*deferred_saves(plan))
            self._steps.append((self._step, slots, item))


def deferred_saves(plan: SchedulerOutput) -> list[tuple[int, int]]:
    """A state with drafts can be saved only once it is known how many of them stand."""
    verifying = {row.slot for row in plan.generations} if plan.width > 1 else ()
    return [pair for pair in plan.saves if pair[0] in verifying]
