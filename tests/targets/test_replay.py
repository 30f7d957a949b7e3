"""Graph replays of one real-width rank in loopback."""

import copy
import dataclasses

import pytest
import torch

from kimi_k3_vl import routing
from kimi_k3_vl.batch import KdaCache
from kimi_k3_vl.bench import REAL_SIZE, timing
from kimi_k3_vl.bench.step import RankBench, Shape
from kimi_k3_vl.config import machine
from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.config.tilings import AT_ONCE
from kimi_k3_vl.ops.core import launch
from kimi_k3_vl.ops.gemm import gemv
from kimi_k3_vl.ops.moe import experts
from kimi_k3_vl.runner.executor.inputs import Inputs

pytestmark = pytest.mark.gpu

REAL = ModelConfig.load(REAL_SIZE)
CONFIG = dataclasses.replace(REAL, is_kda=REAL.is_kda[:6], attn_res_block_size=2)
REPLAYS = 30


@pytest.fixture(scope="module", params=routing.TARGETS)
def bench(request):
    mapping = routing.target_mapping(request.param)
    return RankBench(Deployment(CONFIG, mapping, machine.local_arch()))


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


@pytest.mark.parametrize("requests", [2, 12])
def test_replays_give_the_same_bits_under_the_most_eager_schedule(bench, requests, monkeypatch):
    """Every launch prefetches all its weights, and releases the next as early as it may."""
    usual, eager = replayed(bench, requests), copy.deepcopy(bench.model.project.tilings)
    for site, tiles in eager.sites.items():
        release = AT_ONCE if site in eager.early_sites else 0
        changes = {"l2_kib": 4096, "pace": 4096, "release_percent": release}
        for tile, tiling in tiles.items():
            eager.set(site, tile, tiling.model_copy(update=changes))
    monkeypatch.setattr(bench.model.project, "tilings", eager)
    assert torch.equal(replayed(bench, requests), usual)


def test_the_benchmarks_check_passes_and_catches_a_wrong_kernel(bench, monkeypatch):
    experts_read = bench.check(Shape(1, context=200))
    if bench.deployment.mapping.moe_ep_size == 1:
        assert experts_read == CONFIG.top_k
    right = gemv.Gemv.launch
    monkeypatch.setattr(gemv.Gemv, "launch", lambda *a, **k: right(*a, **k) * 1.03)
    with pytest.raises(AssertionError, match="gemv differs"):
        bench.check(Shape(1, context=200))


@pytest.mark.parametrize(
    ("shape", "replays"),
    [
        ("2x1@3000", 5000),
        ("8x1@3000", 5000),
        ("33x1@3000", 2000),
        ("1x512", 1000),
        ("12x1", 500),
        ("100x1", 200),
    ],
)
def test_thousands_of_replays_from_one_state_give_the_same_bits(bench, shape, replays):
    """Without `fence_refill`, one step of 8 requests in a hundred differs."""
    batch, caches = inputs(bench, Shape.parse(shape, 1024, CONFIG))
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
