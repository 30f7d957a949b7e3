"""What this target needs of a deployment, beyond `requirements.criteria`. Imports no torch."""

from collections.abc import Iterator

from kimi_k3_vl.config import requirements
from kimi_k3_vl.config.deployment import Deployment, Mapping
from kimi_k3_vl.config.requirements import Criterion

# >>> tp16_moetp16ep1: its parallel layout (replaces 1 line)
MAPPING = Mapping(tp_size=16, moe_tp_size=16, moe_ep_size=1)
# <<< tp16_moetp16ep1


def criteria(deployment: Deployment) -> Iterator[Criterion]:
    yield from requirements.layout(deployment, MAPPING)
    # >>> tp16_moetp16ep1: it has no decode_drafter (replaces 0 lines)
    yield Criterion(
        "speculative_config.decoding_type",
        deployment.speculation,
        deployment.speculation is None,
        "set moe_tensor_parallel_size and moe_expert_parallel_size to 4, or remove it",
    )
    # <<< tp16_moetp16ep1
