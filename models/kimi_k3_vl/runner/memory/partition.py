"""The default split of the layers into pipeline stages. Imports no torch."""

import functools
from dataclasses import replace

from kimi_k3_vl.config.deployment import Stage
from kimi_k3_vl.runner.memory.plan import MemoryPlan

# A stage is as good as the pages that it can cache, and then as the bytes that it leaves.
_Room = tuple[int, int]


def partitioned(plan: MemoryPlan) -> MemoryPlan:
    """The plan with `pp_partition` set, so that the fullest stage has the most room for cache."""
    deployment, mapping = plan.deployment, plan.deployment.mapping
    if mapping.pp_partition or mapping.pp_size == 1:
        return plan
    config, stages = deployment.config, mapping.pp_size
    # Ranks that share a device hold every stage anyway, so only their bytes are balanced.
    alone = plan if plan.ranks == 1 else replace(plan, free=None, ranks=1)

    @functools.cache
    def room(start: int, stop: int) -> _Room:
        stage = Stage(min(start, 1), range(start, stop), stop == config.num_layers)
        needs = alone.needs([stage])
        pages = 0 if alone.free is None else alone.pages_on(needs, plan.slots)
        return max(0, pages), -sum(needs.fixed.values())

    # Dynamic programming finds the best split of each prefix into each number of stages.
    spare = config.num_layers - stages
    best: dict[int, tuple[_Room, tuple[int, ...]]] = {0: ((1 << 62, 0), ())}
    for count in range(1, stages + 1):
        stops = [config.num_layers] if count == stages else range(count, count + spare + 1)
        best = {
            stop: max(
                (min(worst, room(start, stop)), (*counts, stop - start))
                for start, (worst, counts) in best.items()
                if start < stop
            )
            for stop in stops
        }
    mapping = replace(mapping, pp_partition=best[config.num_layers][1])
    return replace(plan, deployment=replace(deployment, mapping=mapping))
