"""Timing GPU work, and finding where its time goes."""

import collections
import itertools
import re
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from kimi_k3_vl.ops.core.build import Kernel


def captured(work: Callable[[], Any]) -> Callable[[], None]:
    """The replay of a graph of `work`. It keeps `work`, and so the tensors that the graph reads."""
    work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()

    def replay(_: object = work) -> None:
        graph.replay()

    return replay


def median_ms(work: Callable[[], Any], repeats: int = 20, warm_ups: int = 3) -> float:
    times = []
    for _ in range(warm_ups + repeats):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return statistics.median(times[warm_ups:])


class GraphTimer:
    """Times many short graphs in a row, cheaply: they share their memory, and replay back to back.

    Whatever `work` sets up on first use must have been set up before.
    """

    _BUDGET_MS, _FEWEST, _MOST = 4, 3, 11

    def __init__(self) -> None:
        self._stream = torch.cuda.Stream()
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, work: Callable[[], Any]) -> float:
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            graph.capture_begin(self._graph.pool() if self._graph else None)
            try:
                work()
            finally:
                graph.capture_end()
        self._graph = graph  # A pool lives only as long as one of its graphs.
        first = median_ms(graph.replay, repeats=1, warm_ups=0)
        repeats = min(max(round(self._BUDGET_MS / first), self._FEWEST), self._MOST)
        events = [torch.cuda.Event(enable_timing=True) for _ in range(1 + repeats)]
        for event in events:
            graph.replay()
            event.record()
        events[-1].synchronize()
        return statistics.median(a.elapsed_time(b) for a, b in itertools.pairwise(events))


def breakdown(work: Callable[[], Any], launched: list[Kernel]) -> dict[str, tuple[int, float]]:
    """Launches and milliseconds by kernel. `launched` lists ours in order; the rest is torch's.

    Launches overlap, so each is charged the time from the end of the one before to its own end.
    """
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as trace:
        work()
        torch.cuda.synchronize()
    events = [event for event in trace.events() or () if event.device_type == DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.end)
    waiting: dict[str, collections.deque[Kernel]] = collections.defaultdict(collections.deque)
    for kernel in launched:
        waiting[kernel.name].append(kernel)
    ours = re.compile(
        "|".join(f"cutlass_{name}_|\\b{name}_kernel(?=.*Arguments)" for name in waiting)
    )
    totals: dict[str, tuple[int, float]] = {}
    before = min(event.time_range.start for event in events)
    for event in events:
        label = "torch"
        if match := ours.search(event.name):
            name = match[0].removeprefix("cutlass_").removesuffix("kernel")[:-1]
            label = _label(waiting[name].popleft())
        count, ms = totals.get(label, (0, 0.0))
        totals[label] = count + 1, ms + (event.time_range.end - before) / 1000
        before = event.time_range.end
    return totals


def _label(kernel: Kernel) -> str:
    shape = dict(kernel.constants)
    if kernel.name != "gemv":
        return kernel.name
    return f"gemv {shape['heads'] * shape['rows']}x{shape['k']}"
