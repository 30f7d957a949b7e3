"""No edit of a target's `tilings.yaml` can make a result wrong without an error."""

import contextlib
import copy
import random
import re

import pytest
import torch

from kimi_k3_vl import LLM, ConfigError, routing
from kimi_k3_vl.config import tilings
from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.config.thresholds import TOKEN_TILES
from kimi_k3_vl.config.tilings import AT_ONCE, Tiling
from kimi_k3_vl.distributed.backends.loopback import LoopbackRank
from kimi_k3_vl.ops.core.op import Cell, interposed
from kimi_k3_vl.ops.core.self_check import check_cell
from kimi_k3_vl.ops.gemm.gemv import gemv
from kimi_k3_vl.runner.scheduler.output import ScheduledRequest, SchedulerOutput
from kimi_k3_vl.targets.tp16_moetp4ep4.decode_gemv import Project
from kimi_k3_vl.weights.synthetic import SyntheticWeights
from tests import oracle
from tests.targets.support import CPU, GPU, Cluster

TARGET = "tp16_moetp4ep4"
TEXT = (routing.directory(TARGET) / tilings.FILE_NAME).read_text()


@pytest.fixture
def table(tmp_path, monkeypatch):
    """The file that every target reads in place of its own."""
    monkeypatch.setattr(tilings, "FILE_NAME", path := tmp_path / "tilings.yaml")
    path.write_text(TEXT)
    return path


def with_first_tile(site, line):
    return re.sub(rf"(  {site}:\n).*", rf"\1    {line}", TEXT, count=1)


def test_a_tiling_that_would_let_a_residual_be_read_early_stops_the_start(table):
    table.write_text(with_first_tile("kda_in", "8: {release_percent: -1}"))
    layout = {"tensor_parallel_size": 16, "moe_expert_parallel_size": 4}
    with pytest.raises(ConfigError, match=r"tilings\.yaml: sm_90, kda_in: release_percent is -1"):
        LLM(oracle.checkpoint("tiny"), modeling_v2="require", dtype="float32", **layout)


@pytest.mark.parametrize("target", routing.TARGETS)
def test_some_projection_awaits_each_residual_update_whatever_the_tilings(target):
    config, mapping = ModelConfig.load(oracle.HERE / "heads128"), routing.target_mapping(target)
    ranks = LoopbackRank(mapping.tp_size, CPU)
    cluster = Cluster(Deployment(config, mapping, "cpu"), SyntheticWeights(config), ranks=ranks)
    own = cluster.models[0].project.tilings
    for site in own.sites:
        for tile in TOKEN_TILES:
            with contextlib.suppress(ConfigError):
                own.set(site, tile, Tiling(release_percent=AT_ONCE))
    launches = []

    def note(op, args, kwargs):
        if op is gemv:
            launches.append("early" if args[2].release_percent < 0 else "waits")
        elif op.name in ("embed_norm", "attn_res"):
            launches.append("update")
        return op.run(*args, **kwargs)

    with interposed(note):
        cluster.step(SchedulerOutput([ScheduledRequest([1] * 20, 0, 1, [1])], []))
        cluster.step(SchedulerOutput([], [ScheduledRequest([2], 20, 1, [1])]))
        cluster.step(SchedulerOutput([], [ScheduledRequest([2, 3], 21, 1, [1])], width=2))
    _, *between = " ".join(launches).split("update")
    assert len(between) == 3 * (1 + 2 * config.num_layers) and "early" in launches
    assert all("waits" in each for each in between)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (with_first_tile("head", "8: {pace: 0}"), "head: pace is 0"),
        (with_first_tile("head", "8: {splits: 9}"), "head: splits is 9"),
        (with_first_tile("head", "8: {blocks: 1.5}"), "head: blocks is 1.5"),
        (with_first_tile("head", "8: {pipeline_kib: 300}"), "head: pipeline_kib is 300"),
        (with_first_tile("head", "8: {ring_kib: 96}"), "head: ring_kib is 96"),
        (with_first_tile("head", "8: 96"), "head: tile 8 must hold fields"),
        (with_first_tile("head", "12: {}"), "head: the keys must be among the tiles"),
        (TEXT.replace("  head:", "  haed:"), "has the unknown site haed"),
        (TEXT.partition("  draft_context_kv")[0], "lacks site draft_context_kv"),
        (TEXT.replace("sm_90:", "sm_100:"), "has no section sm_90"),
    ],
    ids=lambda value: "" if "\n" in value else value,
)
def test_a_faulty_table_is_refused_by_name(table, text, message):
    table.write_text(text)
    with pytest.raises(ConfigError, match=message):
        Project("sm_90")


def test_each_architecture_keeps_its_own_section(table):
    hopper, blackwell = Project("sm_90").tilings, Project("sm_100").tilings
    assert blackwell.sites == hopper.sites
    blackwell.set("kda_in", 32, Tiling(blocks=148))
    wanted = copy.deepcopy(blackwell.sites)
    table.write_text(blackwell.text())
    assert Project("sm_100").tilings.sites == wanted != hopper.sites
    assert Project("sm_100").tilings.get("kda_in", 17).blocks == 148
    assert Project("sm_90").tilings.sites == hopper.sites


@pytest.mark.gpu
def test_any_tiling_of_any_shape_gives_the_references_result():
    """It draws only what needs no build: all of `skinny_gemm`'s fields, and `gemv`'s schedule."""
    draw = random.Random(0)

    def schedule():
        return {
            "l2_kib": draw.choice([0, 7, 160, 4096]),
            "pace": draw.choice([1, 16, 4096]),
            "release_percent": draw.choice([-1, 0, 50, 100]),
        }

    for _ in range(150):
        rows = 8 * draw.randint(1, 200)
        pushes = [{}, {"heads": 3}, {"scatter": True}, {"pushed": 8 * draw.randint(1, rows // 8)}]
        cell = Cell(
            "drawn", tokens=draw.randint(9, 128), rows=rows, k=8 * draw.randint(1, 300),
            fp32=draw.random() < 0.3, blocks=draw.choice([1, 7, 132, 4096]),
            splits=draw.randint(1, 8), pipeline_kib=draw.choice([1, 48, 108, 208]),
            **draw.choice(pushes), **schedule(),
        )  # fmt: skip
        check_cell(gemv, cell, GPU)
    for cell in gemv.CELLS:
        check_cell(gemv, Cell(cell.why, **cell.spec | schedule()), GPU)
    torch.cuda.synchronize()
