"""CUDA graphs of generation-only steps, for each batch size and each kind of cycle."""

import gc
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kimi_k3_vl.batch import Batch
from kimi_k3_vl.config.options import CudaGraphConfig
from kimi_k3_vl.runner.executor.inputs import Inputs
from kimi_k3_vl.runner.scheduler.output import SamplingMode, SchedulerOutput

_LARGEST_BY_DEFAULT = 64

# A step, which yields wherever the host must be able to act, and last of all its result.
Stages = Callable[[SamplingMode | None, Batch], Iterator[Any]]


def graph_sizes(config: CudaGraphConfig | None, max_batch_size: int) -> list[int]:
    """Every size to 8, where a padding row would read experts of its own, then multiples of 8."""
    if config is None:
        return []
    if config.batch_sizes is not None:
        return sorted({min(size, max_batch_size) for size in config.batch_sizes})
    largest = min(config.max_batch_size or _LARGEST_BY_DEFAULT, max_batch_size)
    return [*(size for size in range(1, largest) if size < 8 or size % 8 == 0), largest]


class Graphs:
    """A graph holds one stage of every rank in this process."""

    def __init__(self, inputs: Inputs, padding: bool) -> None:
        self._inputs, self._padding = inputs, padding
        self._captured: dict[tuple[SamplingMode | None, int], list[tuple[Any, Any]]] = {}

    def sizes(self, cycle: SamplingMode | None = None) -> list[int]:
        return sorted(size for kind, size in self._captured if kind is cycle)

    def capture(
        self, plans: list[SchedulerOutput], stages: Stages, barrier: Callable[[], object]
    ) -> None:
        """The plans have padding rows only, so that no request's state is touched."""
        gc.collect()  # freeing another engine's graph during a capture would invalidate it
        stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        # The smaller reuse the largest's memory.
        for plan in sorted(plans, key=lambda plan: -sum(len(row.tokens) for row in plan.rows)):
            batch = self._inputs.load(plan, whole_table=True)
            torch.cuda.synchronize()
            barrier()
            with torch.cuda.stream(stream):  # whatever is set up on first use must not be captured
                graphs = [torch.cuda.CUDAGraph() for _ in stages(plan.cycle, batch)]
            torch.cuda.synchronize()
            step, captured = stages(plan.cycle, batch), []
            for graph in graphs:
                # NCCL's watchdog thread makes CUDA calls that the default mode would reject.
                with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                    captured.append((graph, next(step)))
            self._captured[plan.cycle, len(plan.generations)] = captured

    def replay(self, plan: SchedulerOutput) -> Iterator[Any] | None:
        """The plan's stages, or None if no graph takes it.

        What they yield may end in padding rows, and is valid until the next replay.
        """
        count = len(plan.generations)
        size = next((size for size in self.sizes(plan.cycle) if size >= count), None)
        if plan.contexts or size is None or (size > count and not self._padding):
            return None
        self._inputs.load(plan.padded(size))
        return (graph.replay() or result for graph, result in self._captured[plan.cycle, size])

    def clear(self) -> None:
        self._captured.clear()
