"""Advice on parallel layouts. Each is routed and planned before it is named. Imports no torch."""

import math
from collections.abc import Iterator
from dataclasses import replace

from kimi_k3_vl import routing
from kimi_k3_vl.config import requirements
from kimi_k3_vl.config.deployment import Mapping
from kimi_k3_vl.config.requirements import Criterion
from kimi_k3_vl.config.topology import network_cost
from kimi_k3_vl.runner.memory.partition import partitioned
from kimi_k3_vl.runner.memory.plan import MemoryPlan

_DCP = "decode_context_parallel_size"


def decision_with_advice(plan: MemoryPlan) -> tuple[routing.Decision, list[str]]:
    """Routing's decision, in which meeting a target's criteria is enough to be served by it.

    A target that no setting could reach is left out of it, and has a line in the list instead.
    """
    decision, now = routing.route(plan.deployment), plan.deployment.mapping
    if decision.target:
        return decision, []
    reachable, unreachable = {}, []
    for name, criteria in decision.by_target.items():
        mapping = routing.target_mapping(name)
        if (dcp_size := math.gcd(mapping.tp_size, now.dcp_size)) != now.dcp_size:
            criteria += (requirements.one_of(_DCP, now.dcp_size, dcp_size),)
        if obstacles := _obstacles(plan, mapping):
            found = ", ".join(f"{each.setting} is {each.value}" for each in obstacles)
            unreachable.append(f"{name} cannot split this model: {found}")
        elif _fitted(plan, mapping, now.pp_size, now.pp_size) or not _could_fit(plan):
            reachable[name] = criteria
        elif fitted := _fitted(plan, mapping, max(now.pp_size, now.world_size // mapping.tp_size)):
            remedy = f"set it to {fitted.pp_size}{_without_partition(now)}, to fit the GPUs"
            stages = Criterion("pipeline_parallel_size", now.pp_size, False, remedy)
            reachable[name] = (*criteria, stages)
        else:
            unreachable.append(f"{name} does not fit these GPUs in any number of stages")
    return replace(decision, by_target=reachable), unreachable


def new_target_advice(plan: MemoryPlan) -> str | None:
    """The command that gives this tensor-parallel size a target, if no target has the layout."""
    now = plan.deployment.mapping
    for mapping in _splits(now.tp_size, now.expert_split):
        if not _obstacles(plan, mapping) and _fitted(plan, mapping, now.pp_size, now.pp_size):
            if (name := _name(mapping)) in routing.TARGETS:
                return None
            chosen = (
                now.moe_tp_size or now.moe_ep_size
            ) and mapping.expert_split == now.expert_split
            settings = "" if chosen else f", and set {_split_settings(mapping)}"
            return f"to give it a target, run `kimi-k3 new-target {name}`{settings}"
    return None


def node_warning(plan: MemoryPlan, gpus_per_node: int | None) -> str | None:
    """What a group that spans nodes costs, and a layout of as many GPUs that avoids it."""
    if not gpus_per_node or not (cost := network_cost(plan.deployment, gpus_per_node)):
        return None
    now = plan.deployment.mapping
    sizes = [size for size in range(gpus_per_node, 0, -1) if gpus_per_node % size == 0]
    targets = map(routing.target_mapping, routing.TARGETS)
    candidates = sorted((m for m in targets if m.tp_size in sizes), key=lambda m: -m.tp_size)
    for mapping in (*candidates, *(m for size in sizes for m in _splits(size))):
        stages = max(1, now.world_size // mapping.tp_size)
        if not _obstacles(plan, mapping) and (fitted := _fitted(plan, mapping, stages)):
            name = _name(mapping)
            make = "" if name in routing.TARGETS else f"run `kimi-k3 new-target {name}`, and "
            dcp = f"{_DCP} to {fitted.dcp_size}, " * (fitted.dcp_size != now.dcp_size)
            return (
                f"{cost}; to keep every exchange inside a node, {make}set tensor_parallel_size to "
                f"{fitted.tp_size}, pipeline_parallel_size to {fitted.pp_size}, "
                f"{dcp}{_split_settings(fitted)}{_without_partition(now)}"
            )
    return cost


def _obstacles(plan: MemoryPlan, mapping: Mapping) -> list[Criterion]:
    """What a target of this layout would refuse, apart from what every layout does."""
    deployment = replace(plan.deployment, mapping=mapping)
    always = {each.setting for each in _unmet_on_one_rank(plan)}
    criteria = *requirements.criteria(deployment), *requirements.layout(deployment, mapping)
    return [each for each in criteria if not each.met and each.setting not in always]


def _unmet_on_one_rank(plan: MemoryPlan) -> list[Criterion]:
    alone = replace(plan.deployment, mapping=Mapping())
    return [each for each in requirements.criteria(alone) if not each.met]


def _could_fit(plan: MemoryPlan) -> bool:
    """Some limits are refused whatever the memory, and that says nothing about a layout."""
    return _under(replace(plan, free=None), Mapping()).fits


def _fitted(
    plan: MemoryPlan, mapping: Mapping, least: int, most: int | None = None
) -> Mapping | None:
    """The layout with few stages, in this range, at which the model fits the GPUs."""
    now, layers = plan.deployment.mapping, plan.deployment.config.num_layers
    mapping = replace(mapping, dcp_size=math.gcd(mapping.tp_size, now.dcp_size))
    # Beyond the first few counts, only powers of two are tried.
    counts = {*range(least, 2 * least + 3), *(2**n for n in range(layers.bit_length())), layers}
    least, most = min(least, layers), min(most or layers, layers)
    for stages in sorted(count for count in counts if least <= count <= most):
        given = now.pp_partition or ()
        keeps = stages == now.pp_size == len(given) and sum(given) == layers
        staged = replace(mapping, pp_size=stages, pp_partition=given if keeps else None)
        other = _under(plan, staged)
        # The search for the best split is slow for many stages, where an even one must do.
        if other.fits or (stages <= 2 * least + 2 and partitioned(other).fits):
            return staged
        if plan.free is None:
            break
    return None


def _under(plan: MemoryPlan, mapping: Mapping) -> MemoryPlan:
    return replace(plan, deployment=replace(plan.deployment, mapping=mapping))


def _splits(ranks: int, first: tuple[int, int] | None = None) -> Iterator[Mapping]:
    """Each way to split the experts over a group, from the most slices to the fewest."""
    splits = [(ranks // groups, groups) for groups in range(1, ranks + 1) if ranks % groups == 0]
    for moe_tp, moe_ep in sorted(splits, key=lambda split: split != first):
        if ranks <= requirements.MAX_GPU_RANKS:
            yield Mapping(ranks, moe_tp_size=moe_tp, moe_ep_size=moe_ep)


def _name(mapping: Mapping) -> str:
    return "tp{}_moetp{}ep{}".format(mapping.tp_size, *mapping.expert_split)


def _split_settings(mapping: Mapping) -> str:
    return "moe_tensor_parallel_size to {} and moe_expert_parallel_size to {}".format(
        *mapping.expert_split
    )


def _without_partition(mapping: Mapping) -> str:
    return ", without pp_partition" if mapping.pp_partition else ""
