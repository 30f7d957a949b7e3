"""CUDA graphs of generation-only steps, one for each batch size."""

import gc
from collections.abc import Callable

import torch
from torch import Tensor

from kimi_k3_vl.batch import Batch
from kimi_k3_vl.options import CudaGraphConfig
from kimi_k3_vl.runner.inputs import Inputs
from kimi_k3_vl.runner.plan import Plan

_LARGEST_BY_DEFAULT = 64


def graph_sizes(config: CudaGraphConfig | None, max_batch_size: int) -> list[int]:
    """Every size to 8, where a padding row would read experts of its own, then multiples of 8."""
    if config is None:
        return []
    if config.batch_sizes is not None:
        return sorted({min(size, max_batch_size) for size in config.batch_sizes})
    largest = min(config.max_batch_size or _LARGEST_BY_DEFAULT, max_batch_size)
    return [*(size for size in range(1, largest) if size < 8 or size % 8 == 0), largest]


class Graphs:
    """A graph holds the whole step of every rank in this process."""

    def __init__(self, inputs: Inputs, padding: bool) -> None:
        self._inputs, self._padding = inputs, padding
        self._captured: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}

    @property
    def sizes(self) -> list[int]:
        return sorted(self._captured)

    def capture(
        self, sizes: list[int], forward: Callable[[Batch], Tensor], barrier: Callable[[], object]
    ) -> None:
        """Runs padding rows only, so that no request's state is touched."""
        gc.collect()  # freeing another engine's graph during a capture would invalidate it
        stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
        for size in sorted(sizes, reverse=True):  # the smaller reuse the largest's memory
            batch = self._inputs.load(Plan([], []).padded(size), whole_table=True)
            torch.cuda.synchronize()
            barrier()
            with torch.cuda.stream(stream):
                forward(batch)  # whatever is set up on first use must not be captured
            torch.cuda.synchronize()
            graph = torch.cuda.CUDAGraph()
            # NCCL's watchdog thread makes CUDA calls that the default mode would reject.
            with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
                logits = forward(batch)
            self._captured[size] = graph, logits

    def replay(self, plan: Plan) -> Tensor | None:
        """The plan's logits, valid until the next replay, or None if no graph takes the plan."""
        count = len(plan.generations)
        size = next((size for size in self.sizes if size >= count), None)
        if plan.contexts or size is None or (size > count and not self._padding):
            return None
        self._inputs.load(plan.padded(size))
        graph, logits = self._captured[size]
        graph.replay()
        return logits[:count]

    def clear(self) -> None:
        self._captured.clear()
