"""What this target needs of a deployment, beyond `limits.criteria`. Imports no torch."""

from collections.abc import Iterator

from kimi_k3_vl import limits
from kimi_k3_vl.deployment import Deployment, Mapping
from kimi_k3_vl.limits import Criterion

MAPPING = Mapping(tp_size=16, moe_tp_size=4, moe_ep_size=4)


def criteria(deployment: Deployment) -> Iterator[Criterion]:
    yield from limits.layout(deployment, MAPPING)
