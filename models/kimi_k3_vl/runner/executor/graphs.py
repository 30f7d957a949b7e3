"""Whole CUDA graphs, of steps whose shapes the host knows in advance."""

from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

# NCCL's watchdog thread makes CUDA calls that the default mode would reject.
CAPTURE_MODE = "thread_local"


class Graphs:
    """Work is a generator of phases. It yields wherever the host must be able to act, and last of
    all its result. Each phase becomes a graph, which holds every rank of the stage in this process.

    The graphs share their memory, so what one yields is valid only until another key's replay.
    """

    def __init__(self, barrier: Callable[[], None]) -> None:
        self._barrier = barrier
        self._captured: dict[Hashable, dict[int, list[tuple[Any, Any]]]] = {}
        self._static: dict[Hashable, Tensor] = {}
        self.stream, self.pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()

    def sizes(self, kind: Hashable) -> list[int]:
        return sorted(self._captured.get(kind, ()))

    def static_rows(self, key: Hashable, like: Tensor, width: int) -> Tensor:
        """A buffer outside the graphs' pool. The first call for a key must ask for the most
        rows."""
        if key not in self._static:
            self._static[key] = like.new_zeros(len(like), width)
        return self._static[key][: len(like)]

    def warm_up(self, work: Callable[[], Iterator[Any]]) -> int:
        """Runs the work once on the capturing stream, since whatever is set up on first use must
        not be captured. Returns the number of its phases."""
        torch.cuda.synchronize()
        self._barrier()
        with torch.cuda.stream(self.stream):
            phases = sum(1 for _ in work())
        torch.cuda.synchronize()
        return phases

    def capture(self, kind: Hashable, size: int, work: Callable[[], Iterator[Any]]) -> None:
        graphs = [torch.cuda.CUDAGraph() for _ in range(self.warm_up(work))]
        phases, captured = work(), []
        for graph in graphs:
            with torch.cuda.graph(graph, self.pool, self.stream, capture_error_mode=CAPTURE_MODE):
                captured.append((graph, next(phases)))
        self._captured.setdefault(kind, {})[size] = captured

    def replay(self, kind: Hashable, size: int) -> Iterator[Any]:
        return (graph.replay() or result for graph, result in self._captured[kind][size])
