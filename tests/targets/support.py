"""A deployment's ranks in this process, without an engine around them."""

import torch

from kimi_k3_vl import routing
from kimi_k3_vl.config.cache import CacheSpec
from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.distributed.backends.in_process import InProcessRanks
from kimi_k3_vl.ops.core.launch import arch_of
from kimi_k3_vl.runner.executor.inputs import Inputs
from kimi_k3_vl.runner.memory.caches import LayerCaches
from kimi_k3_vl.runner.scheduler.output import Capacity, Drafting, ScheduledRequest, SchedulerOutput
from kimi_k3_vl.weights.checkpoint import Checkpoint
from tests import oracle

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


class Cluster:
    """`models`, `caches` and `inputs` are the first stage's."""

    def __init__(
        self, deployment, weights, device=CPU, requests=9, mode="require", peers=True, ranks=None
    ):
        model_class = routing.resolve(deployment, mode)
        capacity = Capacity(requests, 3 * requests, 192, 1024, drafting=Drafting(9, 9, 2))
        self.ranks = ranks or InProcessRanks(deployment.mapping.tp_size, device, peers)

        def load(stage):
            def build(comm):
                return comm.rank, model_class(deployment, weights, comm, device, stage.index)

            models, spec = dict(self.ranks.run(build)), CacheSpec.of(deployment, stage)
            caches = {rank: LayerCaches(spec, capacity, device) for rank in models}
            return models, caches, Inputs(capacity, spec.page_stride, device)

        self.stages = list(map(load, deployment.stages))
        self.models, self.caches, self.inputs = self.stages[0]

    @classmethod
    def of_oracle(cls, case, mapping, device=CPU, dtype=None, **options):
        folder, on_cpu = oracle.checkpoint(case), device.type == "cpu"
        config, arch = ModelConfig.load(folder), "cpu" if on_cpu else arch_of(device)
        deployment = Deployment(
            config, mapping, arch, dtype or ("float32" if on_cpu else "bfloat16")
        )
        return cls(deployment, Checkpoint(folder, config), device, **options)

    def forward(self, plan, aux_layers=None):
        """The last stage's batch, and the output of each of its ranks."""
        outputs = {}
        for models, caches, inputs in self.stages:
            batch = inputs.load(plan)
            verified = batch.verifies * (batch.num_tokens - batch.num_ctx_tokens)

            def work(comm, models=models, caches=caches, batch=batch, verified=verified):
                model, before = models[comm.rank], outputs.get(comm.rank)
                model.aux_layers = aux_layers or model.aux_layers
                own = caches[comm.rank].recording(verified)
                outputs[comm.rank] = model.forward(batch, own, before and before.hidden)

            self.ranks.run(work)
        return batch, outputs

    def logits(self, batch, outputs):
        return self.ranks.run(lambda comm: outputs[comm.rank].logits(batch))

    def step(self, plan):
        """The logits, which must have the same bytes on every rank."""
        first, *others = self.logits(*self.forward(plan))
        assert all(torch.equal(first.view(torch.int32), x.view(torch.int32)) for x in others)
        return first


def every_kind_of_step(case):
    """(kind, plan, the oracle's logits) for nine requests in a short prompt, then a long one."""
    want, cached = oracle.expected(case), [0] * 9
    ids = want["short.input_ids"].tolist()

    def row(request, count=1):
        start, cached[request] = cached[request], cached[request] + count
        return ScheduledRequest(ids[start : start + count], start, 1 + request, [1 + request])

    steps = [
        (
            "wide prefill",
            SchedulerOutput([row(request, 1 + request % 5) for request in range(9)], []),
        ),
        ("wide", SchedulerOutput([], [row(request) for request in range(9)])),
        ("decode", SchedulerOutput([], [row(request) for request in range(8)])),
        ("small", SchedulerOutput([row(0, 4)], [row(1), row(2)])),
        ("decode", SchedulerOutput([], [row(0)])),
    ]
    for kind, plan in steps:
        yield kind, plan, want["short.logits"][[r.cached + len(r.tokens) - 1 for r in plan.rows]]
    long, pages, last = (
        want["long.input_ids"].tolist(),
        [10, 11, 12],
        want["long.greedy_logits"][:1],
    )
    yield "generic", SchedulerOutput([ScheduledRequest(long, 0, 1, pages)], []), last
    # The widest step of the decode path ends the same prompt, whose start has no known logits.
    start = ScheduledRequest(long[:-128], 0, 2, pages)
    yield "wide prefill", SchedulerOutput([start], []), None
    end = ScheduledRequest(long[-128:], len(start.tokens), 2, pages)
    yield "wide prefill", SchedulerOutput([end], []), last


def assert_matches_oracle(cluster, case):
    on_gpu = cluster.ranks.device.type == "cuda"
    for _, plan, want in every_kind_of_step(case):
        limits = (0.03, 0.02) if on_gpu else (oracle.FP32_LIMIT,)
        logits = cluster.step(plan)
        if want is not None:
            oracle.assert_rows_within(logits, want, *limits)
