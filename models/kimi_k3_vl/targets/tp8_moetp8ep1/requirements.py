"""What this target needs of a deployment, beyond `requirements.criteria`. Imports no torch."""

from collections.abc import Iterator

from kimi_k3_vl.config import requirements
from kimi_k3_vl.config.deployment import Deployment, Mapping
from kimi_k3_vl.config.requirements import Criterion

# >>> tp8_moetp8ep1: its parallel layout (replaces 1 line)
MAPPING = Mapping(tp_size=8, moe_tp_size=8, moe_ep_size=1)
# <<< tp8_moetp8ep1


def criteria(deployment: Deployment) -> Iterator[Criterion]:
    yield from requirements.layout(deployment, MAPPING)
