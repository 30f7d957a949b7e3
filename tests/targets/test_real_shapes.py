"""The real config cut to four layers: 16 ranks on kernels against one rank on fp32 references."""

import dataclasses
import gc

import pytest
import torch

from kimi_k3_vl import routing
from kimi_k3_vl.bench import REAL_SIZE
from kimi_k3_vl.config.deployment import Deployment, Mapping
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.ops.core.launch import arch_of
from kimi_k3_vl.ops.core.op import interposed
from kimi_k3_vl.ops.moe.select_experts import Routing, select_experts
from kimi_k3_vl.runner.scheduler.output import ScheduledRequest, SchedulerOutput
from kimi_k3_vl.weights.synthetic import SyntheticWeights
from tests import oracle
from tests.ops.modes import references
from tests.targets.support import Cluster

REAL = ModelConfig.load(REAL_SIZE)
CONFIG = dataclasses.replace(REAL, is_kda=REAL.is_kda[:4])
REQUESTS = 12


def plans():
    """A generic prefill, short ones in one shot and in two, then decode steps."""
    generator, cached = torch.Generator().manual_seed(0), [0] * REQUESTS

    def row(request, count=1):
        tokens = torch.randint(CONFIG.vocab_size, (count,), generator=generator).tolist()
        cached[request] += count
        return ScheduledRequest(
            tokens, cached[request] - count, 1 + request, [1 + 2 * request, 2 + 2 * request]
        )

    yield SchedulerOutput(
        [row(0, 63), *(row(request, 7) for request in range(1, REQUESTS - 1))], []
    )
    yield SchedulerOutput([row(REQUESTS - 1, 5)], [row(1)])
    yield SchedulerOutput([row(2, 70)], [row(3)])
    for requests in (1, 8, REQUESTS):
        yield SchedulerOutput([], [row(request) for request in range(requests)])


def run_target(name, device):
    """Its logits, and the experts that each rank 0 call chose."""
    mapping = routing.target_mapping(name)
    mapping = dataclasses.replace(mapping, pp_size=16 // mapping.tp_size)
    deployment = Deployment(CONFIG, mapping, arch_of(device))
    cluster = Cluster(deployment, SyntheticWeights(CONFIG), device, requests=REQUESTS)
    chosen = []

    def record(op, args, kwargs):
        result = op.launch(*args, **kwargs)
        if isinstance(result, Routing):
            chosen.append(result.ids)
        return result

    with interposed(record):
        logits = torch.cat([cluster.step(plan) for plan in plans()])
    ranks = deployment.mapping.tp_size
    for call, ids in enumerate(chosen):
        assert torch.equal(ids, chosen[call - call % ranks])
    return logits, chosen[::ranks]


def release():
    gc.collect()
    torch.cuda.empty_cache()


@pytest.mark.whole_gpu
def test_both_targets_agree_with_the_unsharded_references(monkeypatch):
    device, results = torch.device("cuda", 0), {}
    if torch.cuda.get_device_properties(device).total_memory < 110e9:
        pytest.skip("16 ranks of four real layers need 110 GB")
    for name in routing.TARGETS:
        release()
        results[name] = run_target(name, device)
    release()
    unsharded = Deployment(CONFIG, Mapping(), "cpu", dtype="float32")
    cluster = Cluster(unsharded, SyntheticWeights(CONFIG), device, requests=REQUESTS, mode="off")
    for name, (logits, chosen) in results.items():
        monkeypatch.setattr(select_experts, "choose", lambda *_, left=chosen: left.pop(0).long())
        with references():
            want = torch.cat([cluster.step(plan) for plan in plans()])
        errors = oracle.row_errors(logits, want)
        print(f"{name}: median row {errors.median():.4f}, worst {errors.max():.4f}")
        oracle.assert_rows_within(logits, want, 0.035, median=0.02)
        assert not chosen
    del cluster
    release()
