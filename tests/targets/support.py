"""A deployment's ranks in this process, without an engine around them."""

import torch

from kimi_k3_vl import routing
from kimi_k3_vl.checkpoint import Checkpoint
from kimi_k3_vl.config import ModelConfig
from kimi_k3_vl.deployment import Deployment
from kimi_k3_vl.ops.launch import arch_of
from kimi_k3_vl.runner.caches import CacheLayout
from kimi_k3_vl.runner.inputs import Inputs
from kimi_k3_vl.runner.plan import Limits
from kimi_k3_vl.runner.ranks import InProcessRanks
from tests import oracle

CPU = torch.device("cpu")


class Cluster:
    def __init__(self, deployment, weights, device=CPU, requests=4, mode="require", peers=True):
        model_class, layout = routing.resolve(deployment, mode), CacheLayout(deployment)
        limits = Limits(requests, 3 * requests, 192, 1024)
        self.ranks = InProcessRanks(deployment.mapping.tp_size, device, peers)
        self.models = self.ranks.run(lambda comm: model_class(deployment, weights, comm, device))
        self.caches = [layout.allocate(limits, device) for _ in self.models]
        self.inputs = Inputs(limits, layout.page_stride, device)

    @classmethod
    def of_oracle(cls, case, mapping, device=CPU, dtype=None, **options):
        folder, on_cpu = oracle.checkpoint(case), device.type == "cpu"
        config, arch = ModelConfig.load(folder), "cpu" if on_cpu else arch_of(device)
        deployment = Deployment(
            config, mapping, arch, dtype or ("float32" if on_cpu else "bfloat16")
        )
        return cls(deployment, Checkpoint(folder, config), device, **options)

    def forward(self, batch):
        return self.ranks.run(lambda c: self.models[c.rank].forward(batch, self.caches[c.rank]))

    def step(self, plan):
        """The logits, which must have the same bytes on every rank."""
        first, *others = self.forward(self.inputs.load(plan))
        assert all(torch.equal(first.view(torch.int32), x.view(torch.int32)) for x in others)
        return first
