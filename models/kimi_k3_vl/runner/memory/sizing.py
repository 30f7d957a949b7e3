"""Which layers each stage gets, and how many slots and pages its pools get."""

import logging

from kimi_k3_vl.config import machine
from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.runner.executor.setup import Setup
from kimi_k3_vl.runner.memory.partition import partitioned
from kimi_k3_vl.runner.memory.plan import MemoryPlan
from kimi_k3_vl.runner.scheduler.output import Capacity

logger = logging.getLogger(__name__)


def plan_memory(setup: Setup, ranks: int, free_bytes: int | None) -> tuple[Deployment, Capacity]:
    """For `ranks` ranks on a device, before they load. `free_bytes` is None on a CPU."""
    options = setup.options
    plan = partitioned(MemoryPlan(setup.directory, options, setup.deployment, free_bytes, ranks))
    if free_bytes is not None:
        logger.debug("the plan for %.2f GB of free memory:\n%s", free_bytes / 1e9, plan.table())
    elif (weights := max(each.fixed["weights"] for each in plan.devices)) > (
        memory := machine.host_memory()
    ):
        raise ConfigError(
            f"the weights need {weights / 1e9:.1f} GB, but this machine has {memory / 1e9:.1f} GB "
            "and runs them on its CPU; `kimi-k3 explain --gpu-memory` shows what GPUs they need"
        )
    plan.check()
    return plan.deployment, Capacity(
        plan.slots, plan.pages, plan.max_seq_len, options.max_num_tokens, plan.snapshots
    )
