"""This rank's slices of the weights. The decode path and the generic path read the same storage."""

import torch

from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.config.requirements import enforce
from kimi_k3_vl.distributed.communicator import Communicator
from kimi_k3_vl.weights.checkpoint import WeightSource
from kimi_k3_vl.weights.shard import Shard

from . import requirements


def open_shard(
    deployment: Deployment, source: WeightSource, comm: Communicator, device: torch.device
) -> Shard:
    """Refuses any layout but this target's before a byte is read."""
    enforce(requirements.criteria(deployment))
    return Shard(deployment, source, comm, device)
