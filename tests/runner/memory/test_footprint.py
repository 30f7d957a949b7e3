"""The footprint against what the model's own code allocates, at the published widths."""

import dataclasses
import gc
import json

import pytest
import torch

from kimi_k3_vl import LLM, SamplingParams, routing
from kimi_k3_vl.bench import REAL_SIZE
from kimi_k3_vl.config.cache import CacheSpec
from kimi_k3_vl.config.deployment import Deployment, Mapping, pages_for
from kimi_k3_vl.config.drafter import DrafterConfig
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.config.vision import VisionConfig
from kimi_k3_vl.distributed.backends.loopback import Loopback
from kimi_k3_vl.layers.drafter import Drafter
from kimi_k3_vl.layers.model import KimiK3
from kimi_k3_vl.layers.vision import VisionEncoder
from kimi_k3_vl.runner.executor.inputs import Inputs
from kimi_k3_vl.runner.memory.caches import LayerCaches
from kimi_k3_vl.runner.memory.footprint import Footprint
from kimi_k3_vl.runner.memory.plan import MemoryPlan
from kimi_k3_vl.runner.scheduler.output import Capacity, ScheduledRequest, SchedulerOutput
from kimi_k3_vl.weights.synthetic import SyntheticWeights
from tests import oracle
from tests.runner.memory.allocations import META, Allocations

REAL, TINY = ModelConfig.load(REAL_SIZE), ModelConfig.load(oracle.HERE / "tiny")
FEW = dataclasses.replace(REAL, is_kda=(True, False, True))  # dense, then two with experts
TOWER = VisionConfig(0, 14, (64, 64), 1024, 27, 12, 128, 4096, 7168, 1e-5)  # the published one
COUNTERS = 8192  # bytes of offsets, arrival counts and lookup tables, which the footprint omits


def build(model_class, deployment, rank=0):
    comm = Loopback(deployment.mapping.tp_size, rank=rank)
    with Allocations() as seen:
        model = model_class(deployment, SyntheticWeights(deployment.config), comm, META)
        gc.collect()
        return model, seen.live


@pytest.mark.parametrize(
    ("config", "mapping", "dtype"),
    [
        (FEW, Mapping(16, moe_tp_size=4), "bfloat16"),
        (FEW, Mapping(24, moe_tp_size=8), "bfloat16"),  # uneven experts, and padded shares
        (ModelConfig.load(oracle.HERE / "heads128"), Mapping(2), "float32"),
    ],
)
def test_weights_slots_and_pages_are_exact(config, mapping, dtype):
    deployment = Deployment(config, mapping, "cpu", dtype)
    footprint = Footprint(deployment)
    _, resident = build(KimiK3, deployment, rank=mapping.tp_size - 1)
    assert 0 <= resident - footprint.weights() <= COUNTERS
    with Allocations() as seen:
        LayerCaches(footprint.cache, Capacity(3, 10, 640, 64, snapshots=2), META)
    assert (
        0
        <= seen.peak - (6 * footprint.cache.slot_bytes + 11 * footprint.cache.page_bytes)
        <= COUNTERS
    )


@pytest.mark.parametrize("target", routing.TARGETS)
def test_a_targets_workspaces_and_the_peak_of_a_chunk_are_bounded_closely(target):
    # As many snapshots as the published model has, in fewer layers.
    config = dataclasses.replace(REAL, is_kda=(True, *[False] * 7), attn_res_block_size=1)
    config = dataclasses.replace(config, vocab_size=1024)  # since the meta device copies the head
    deployment = Deployment(config, routing.target_mapping(target), "sm_90")
    footprint, layout = Footprint(deployment), CacheSpec.of(deployment)
    model, resident = build(routing.target_class(target), deployment)
    assert resident - footprint.weights() == pytest.approx(footprint.workspaces(), rel=0.01)
    pages = list(range(1, 1 + pages_for(81920)))
    capacity = Capacity(1, len(pages), 81920, 8192)
    caches, inputs = LayerCaches(layout, capacity, META), Inputs(capacity, layout.page_stride, META)

    def peak(tokens, cached):
        batch = inputs.load(SchedulerOutput([ScheduledRequest([0] * tokens, cached, 1, pages)], []))
        with Allocations() as seen:
            model.forward(batch, caches)
        return seen.peak

    assert peak(8192, 0) >= peak(8192, 73728)
    assert peak(8192, 0) <= footprint.activations(8192, 0) <= 1.6 * peak(8192, 0)
    assert peak(100, 73728) <= footprint.activations(100, 0)


def test_a_sharded_fp8_cache_is_counted_and_its_scratch_does_not_grow_with_the_context():
    config = dataclasses.replace(REAL, is_kda=(False,), vocab_size=1024)
    mapping = dataclasses.replace(routing.target_mapping("tp8_moetp8ep1"), dcp_size=8)
    deployment = Deployment(config, mapping, "sm_90", kv_dtype="fp8")
    footprint = Footprint(deployment)
    model, resident = build(routing.target_class("tp8_moetp8ep1"), deployment)
    assert resident - footprint.weights() == pytest.approx(footprint.workspaces(), rel=0.01)
    pages = range(1, 1 + pages_for(400_000))
    capacity = Capacity(8, len(pages), 400_000, 8192)
    caches, inputs = LayerCaches(footprint.cache, capacity, META), Inputs(capacity, 1, META)
    assert caches[0].pages[0].nbytes == footprint.cache.page_bytes == 8 * 576

    def peak(requests, tokens, cached):
        rows = [ScheduledRequest([0] * tokens, cached, 1, pages)] * requests
        with Allocations() as seen:
            model.forward(inputs.load(SchedulerOutput(rows, [])), caches)
        return seen.peak

    assert peak(1, 300, 393_000) <= 1.01 * peak(1, 300, 131_000) <= footprint.activations(300, 1)
    assert peak(8, 170, 393_000) <= footprint.activations(8 * 170, 8)


@pytest.mark.parametrize(("case", "ranks"), [("dspark", 16), ("dflash", 2)])
def test_a_drafters_weights_and_pages_are_exact(case, ranks):
    config = DrafterConfig.load(oracle.HERE / "drafters" / case)
    deployment = Deployment(TINY, Mapping(ranks), "cpu", speculation=config.kind, drafter=config)
    footprint, like = Footprint(deployment), torch.empty(0, dtype=torch.bfloat16, device=META)
    with Allocations() as seen:
        drafter = Drafter(config, SyntheticWeights(TINY), Loopback(ranks, False), like, like, 1)
    assert drafter.layers and 0 <= seen.live - footprint.drafter() <= COUNTERS
    with Allocations() as seen:
        LayerCaches(footprint.cache, Capacity(0, 9, 640, 64), META)
    assert 0 <= seen.peak - footprint.cache.slot_bytes - 10 * footprint.cache.page_bytes <= COUNTERS


def test_the_towers_weights_are_exact():
    with Allocations() as seen:
        tower = VisionEncoder(TOWER, SyntheticWeights(REAL), META, torch.bfloat16)
    assert len(tower.blocks) == 27
    assert seen.live == Footprint(Deployment(REAL, Mapping(16), "sm_90")).tower(TOWER)


@pytest.mark.gpu
def test_the_largest_image_stays_within_its_estimate():
    device, config = torch.device("cuda", 0), dataclasses.replace(TOWER, num_layers=1)
    tower = VisionEncoder(config, SyntheticWeights(REAL), device, torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    tower(torch.zeros(256, 256, 3, 14, 14, dtype=torch.uint8))
    peak = torch.cuda.max_memory_allocated() - before
    estimate = Footprint(Deployment(REAL, Mapping(16), "sm_90")).image(config, 256 * 256)
    assert peak <= estimate <= 2 * peak


@pytest.mark.gpu
def test_an_engine_at_its_limits_stays_within_its_plan(tmp_path):
    raw = json.loads((REAL_SIZE / "config.json").read_text())
    raw["text_config"] |= {"num_hidden_layers": 4, "attn_res_block_size": 1}
    (tmp_path / "config.json").write_text(json.dumps(raw))
    options = {"tensor_parallel_size": 16, "moe_expert_parallel_size": 4, "modeling_v2": "require"}
    options |= {"loopback": True, "load_format": "dummy", "kv_cache_config": {"max_tokens": 32768}}
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    with LLM(tmp_path, **options) as llm:
        params = SamplingParams(max_tokens=4, top_p=0.9, logprobs=5, ignore_eos=True)
        llm.generate([[1] * 16384, *[[2] * 8] * 31], params)
        options, capacity = llm.engine.options, llm.engine.capacity
    deployment = options.deployment(ModelConfig.load(tmp_path), "sm_90")
    plan = MemoryPlan(tmp_path, options, deployment, 10**12)
    peak = torch.cuda.max_memory_reserved() - before
    assert (plan.slots, plan.pages) == (capacity.slots, capacity.pages)
    assert peak <= sum(plan.parts(plan.devices[0]).values()) <= 1.4 * peak
