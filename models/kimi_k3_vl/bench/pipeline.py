"""Times one rank of each stage in turn, since two real-size stages do not fit one GPU."""

import statistics
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from kimi_k3_vl import routing
from kimi_k3_vl.bench.cycle import CycleBench
from kimi_k3_vl.bench.step import Shape
from kimi_k3_vl.config import requirements
from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.config.drafter import DrafterConfig
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.config.options import Options
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.ops.core.launch import arch_of
from kimi_k3_vl.runner.memory.partition import partitioned
from kimi_k3_vl.runner.memory.plan import MemoryPlan

Row = dict[str, Any]

_SETTABLE = ("kv_cache_config.dtype", "decode_context_parallel_size", "pp_partition")
_SUMMED = {"ms", "floor_ms", "verify_ms", "cycle_ms", "sampled_ms", "launches"}
_COMBINED: dict[str, Callable[..., Any]] = {
    "experts_per_layer": statistics.mean,
    "resident_gb": max,
    "activations_gb": max,
    **dict.fromkeys(_SUMMED, sum),
}


def options_for(target: str, stages: int, assignments: Iterable[str]) -> Options:
    """Refuses an option that the timed step would not follow."""
    assignments = list(assignments)
    for key in (text.partition("=")[0].strip() for text in assignments):
        if key not in _SETTABLE:
            raise ConfigError(f"--set: a timed step follows only {', '.join(_SETTABLE)}, not {key}")
    mapping = routing.target_mapping(target)
    layout = {
        "tensor_parallel_size": mapping.tp_size,
        "pipeline_parallel_size": stages,
        "moe_tensor_parallel_size": mapping.moe_tp_size,
        "moe_expert_parallel_size": mapping.moe_ep_size,
    }
    return Options.load(None, layout, assignments)


def deployment_for(
    target: str, directory: Path, stages: int = 1, drafter: DrafterConfig | None = None,
    assignments: Iterable[str] = (),
) -> Deployment:  # fmt: skip
    """The target on this GPU, with the layers split as a server would. `assignments` set options,
    as `--set` does."""
    options = options_for(target, stages, assignments)
    deployment = options.deployment(ModelConfig.load(directory), arch_of(torch.device("cuda")))
    deployment = replace(deployment, speculation=drafter.kind if drafter else None, drafter=drafter)
    requirements.check(deployment)
    memory = torch.cuda.mem_get_info()[1]
    plan = partitioned(MemoryPlan(directory, options, deployment, memory))
    if (weights := max(device.fixed["weights"] for device in plan.devices)) > memory:
        raise ConfigError(
            f"a rank's weights take {weights / 1e9:.0f} GB of this GPU's {memory / 1e9:.0f}: "
            "give --pp more stages"
        )
    return plan.deployment


def measure(
    deployment: Deployment, shapes: list[Shape], drafters: list[DrafterConfig], peer_memory: bool
) -> list[Row]:
    """A row for each shape, whose times are the sums over the stages. With `drafters`, one for
    each shape, it times whole cycles."""
    stages = range(deployment.mapping.pp_size)
    rows: list[list[Row]] = []
    bench = None
    for stage in stages:
        bench = None  # This frees the stage before.
        bench = CycleBench(deployment, stage, peer_memory)
        rows.append(bench.measure_cycles(shapes, drafters) if drafters else bench.measure(shapes))
    # Profiling slows every later launch of a graph, so it comes after all the timing.
    for stage in reversed(stages):
        bench = bench or CycleBench(deployment, stage, peer_memory)
        for index, (row, shape) in enumerate(zip(rows[stage], shapes, strict=True)):
            row |= bench.profile_cycle(shape, drafters[index]) if drafters else bench.profile(shape)
        bench = None
    return [_combine(parts) for parts in zip(*rows, strict=True)]


def _combine(stages: tuple[Row, ...]) -> Row:
    row = dict(stages[0])
    for name in row.keys() & _COMBINED.keys():
        row[name] = round(_COMBINED[name]([stage[name] for stage in stages]), 3)
    row["stage_ms"] = [round(stage.get("ms") or stage["cycle_ms"], 3) for stage in stages]
    if "cycle_ms" in row:
        row["ratio"] = round(row["cycle_ms"] / row["verify_ms"], 3)
    kernels: dict[str, Counter[str]] = {}
    for stage in stages:
        for name, cost in stage["kernels"].items():
            kernels.setdefault(name, Counter()).update(cost)
    row["kernels"] = {name: {k: round(v, 3) for k, v in c.items()} for name, c in kernels.items()}
    return row
