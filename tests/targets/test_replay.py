"""Graph replays of one real-width rank in loopback."""

import dataclasses
import inspect

import pytest
import torch

from kimi_k3_vl import routing
from kimi_k3_vl.batch import KdaCache
from kimi_k3_vl.bench import REAL_SIZE, timing
from kimi_k3_vl.bench.step import RankBench, Shape
from kimi_k3_vl.config import machine
from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.ops.core import launch
from kimi_k3_vl.ops.gemm import gemv
from kimi_k3_vl.ops.moe import experts
from kimi_k3_vl.runner.executor.inputs import Inputs

pytestmark = pytest.mark.gpu

REAL = ModelConfig.load(REAL_SIZE)
CONFIG = dataclasses.replace(REAL, is_kda=REAL.is_kda[:6], attn_res_block_size=2)
TARGET, REPLAYS = "tp16_moetp16ep1", 30


@pytest.fixture(scope="module")
def bench():
    return RankBench(Deployment(CONFIG, routing.target_mapping(TARGET), machine.local_arch()))


def inputs(bench, shape):
    plan, capacity = bench.plan(shape)
    return Inputs(capacity, bench.spec.page_stride, bench.device).load(plan), bench.caches(capacity)


def replayed(bench, requests):
    """The logits of successive replays, each of which moves the recurrent state on."""
    batch, caches = inputs(bench, Shape(requests, context=200))
    bench.model.forward(batch, caches).logits(batch)
    graph, history = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        logits = bench.model.forward(batch, caches).logits(batch)
    for _ in range(REPLAYS):
        before = torch.cuda.memory_stats()["allocation.all.allocated"]
        graph.replay()
        assert torch.cuda.memory_stats()["allocation.all.allocated"] == before
        history.append(logits[:, :1024].clone())
    assert history[-1].isfinite().all() and not torch.equal(history[0], history[-1])
    return torch.stack(history)


@pytest.mark.parametrize("requests", [1, 8, 33])
def test_replays_allocate_nothing_and_give_the_same_bits_without_pdl(bench, requests, monkeypatch):
    overlapped = replayed(bench, requests)
    for module in (launch, gemv, experts):
        monkeypatch.setattr(module, "pdl", lambda: False)
    assert torch.equal(replayed(bench, requests), overlapped)


def test_replays_give_the_same_bits_without_the_l2_prefetch(bench, monkeypatch):
    sites = inspect.getmodule(inspect.getmodule(routing.target_class(TARGET)).project_small).SITES
    results = []
    for size in (160, 0):
        monkeypatch.setitem(sites, "kda_in", dataclasses.replace(sites["kda_in"], l2_kib=size))
        results.append(replayed(bench, 2))
    assert torch.equal(*results)


def test_the_benchmarks_check_passes_and_catches_a_wrong_kernel(bench, monkeypatch):
    assert bench.check(Shape(1, context=200)) == CONFIG.top_k
    right = gemv.Gemv.launch
    monkeypatch.setattr(gemv.Gemv, "launch", lambda *a, **k: right(*a, **k) * 1.03)
    with pytest.raises(AssertionError, match="gemv differs"):
        bench.check(Shape(1, context=200))


@pytest.mark.parametrize(
    ("shape", "replays"),
    [("2x1@3000", 5000), ("8x1@3000", 5000), ("33x1@3000", 2000), ("1x512", 1000)],
)
def test_thousands_of_replays_from_one_state_give_the_same_bits(bench, shape, replays):
    """Without `fence_refill`, one step of 8 requests in a hundred differs."""
    batch, caches = inputs(bench, Shape.parse(shape, 0, CONFIG))
    pools = [pool for c in caches if isinstance(c, KdaCache) for pool in (c.conv, c.state)]
    start = [pool.clone() for pool in pools]
    want = bench.model.forward(batch, caches).logits(batch)
    differing = torch.zeros((), dtype=torch.int64, device=want.device)

    def step():
        for pool, content in zip(pools, start, strict=True):
            pool.copy_(content)
        differing.add_((bench.model.forward(batch, caches).logits(batch) != want).any())

    replay = timing.captured(step)
    for _ in range(replays):
        replay()
    assert differing == 0
