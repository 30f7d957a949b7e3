"""Timing GPU work, and finding where its time goes."""

import collections
import re
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity, profile

from kimi_k3_vl.ops.core.build import Kernel


def captured(work: Callable[[], Any]) -> Callable[[], None]:
    """The replay of a graph of `work`."""
    work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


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
