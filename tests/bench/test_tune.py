"""`kimi-k3 tune`."""

import pytest

from kimi_k3_vl import routing
from kimi_k3_vl.bench.sweep import Sweep
from kimi_k3_vl.cli.main import main
from kimi_k3_vl.config import machine, tilings
from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.config.tilings import Tiling
from kimi_k3_vl.distributed.backends.loopback import LoopbackRank
from kimi_k3_vl.ops.gemm.gemv import Gemv
from kimi_k3_vl.runner.scheduler.output import ScheduledRequest, SchedulerOutput
from kimi_k3_vl.targets.tp16_moetp4ep4.decode_gemv import Project
from kimi_k3_vl.weights.synthetic import SyntheticWeights
from tests import oracle
from tests.targets.support import CPU, Cluster

TARGET, MODEL = "tp16_moetp4ep4", oracle.HERE / "heads128"


def sweep_under(milliseconds):
    """A sweep of tile 16 whose clock is a function of the table."""
    config = ModelConfig.load(MODEL)
    deployment = Deployment(config, routing.target_mapping(TARGET), "cpu")
    cluster = Cluster(deployment, SyntheticWeights(config), ranks=LoopbackRank(16, CPU))
    table = cluster.models[0].project.tilings
    for site in table.sites:
        for tile in (8, 16):
            table.set(site, tile, Tiling())
    plan = SchedulerOutput([ScheduledRequest([1] * 12, 0, 1, [1])], [])
    return Sweep(table, 16, [lambda: cluster.step(plan)], lambda _: milliseconds(table), 132)


def test_a_sweep_finds_the_fastest_tiling_that_is_safe_and_ignores_noise():
    def milliseconds(table):
        kda, tail = table.get("kda_in", 16), table.get("moe_tail", 16)
        releases = kda.release_percent + tail.release_percent
        return 100 + abs(kda.l2_kib - 170) + abs(tail.pace - 50) + releases - kda.pace / 1e4

    sweep = sweep_under(milliseconds)
    saved = dict(sweep.run(["kda_in", "moe_tail", "dense_in", "head"]))
    assert sweep.tilings.get("kda_in", 16) == Tiling(l2_kib=160)
    assert sweep.tilings.get("moe_tail", 16) == Tiling(pace=48, release_percent=-1)
    assert sweep.tilings.get("kda_in", 8) == Tiling()
    # The head multiplies one row of this step, which belongs to another tile.
    assert saved == pytest.approx({"kda_in": 160 / 304, "dense_in": 0, "moe_tail": 33 / 144}, 1e-3)


@pytest.mark.parametrize("pipeline_kib", [96, 200])
def test_each_grid_is_tried_once_with_the_largest_pipeline(pipeline_kib):
    sweep, present = sweep_under(lambda _: 1), Tiling(pipeline_kib=pipeline_kib)
    sweep.tilings.set("kda_in", 16, present)
    tried = [
        present.model_copy(update=change)
        for changes in sweep.rounds("kda_in", 7168)
        for change in changes
    ]
    assert tried.count(Tiling(blocks=123, splits=4, pipeline_kib=200)) == 1


def test_a_candidate_that_is_wrong_stops_the_sweep(monkeypatch):
    def run(op, x, weight, tiling, outbox=None, fp32=False):
        return op.reference(x, weight, tiling, outbox, fp32) * (1.05 if tiling.pace == 24 else 1)

    monkeypatch.setattr(Gemv, "run", run)
    with pytest.raises(AssertionError, match=r"gemv differs .* pace=24"):
        list(sweep_under(lambda _: 1).run(["kda_in"]))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tiles 8,24", "--tiles: '24' is not one of 8, 16, 32, 64, 128"),
        ("--sites kda", "--sites: 'kda' is not one of kda_in,"),
        ("--layers 0", "--layers must be 1 or more"),
    ],
)
def test_a_wrong_flag_is_named_before_the_gpu_is_needed(flags, message, capsys):
    assert main(["tune", "--target", TARGET, *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.gpu
def test_the_command_mends_a_slow_tiling_and_writes_the_table(tmp_path, monkeypatch, capsys):
    slow = Project(arch := machine.local_arch()).tilings
    slow.set("kda_in", 32, Tiling(blocks=1, pipeline_kib=1))
    monkeypatch.setattr(tilings, "FILE_NAME", path := tmp_path / "tilings.yaml")
    path.write_text(slow.text())
    flags = f"--target {TARGET} --model {MODEL} --pp 2 --tiles 32 --sites kda_in --write"
    assert main(["tune", *flags.split()]) == 0
    assert "tile 32: the winners are kept" in capsys.readouterr().err
    tuned = Project(arch).tilings
    assert tuned.get("kda_in", 32).blocks > 1
    assert tuned.sites | {"kda_in": None} == slow.sites | {"kda_in": None}
