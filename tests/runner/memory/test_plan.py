"""What is planned, what is refused, and that it happens before anything is read."""

import dataclasses
import re
import subprocess
import sys

import pytest

from kimi_k3_vl import LLM
from kimi_k3_vl.bench import REAL_SIZE
from kimi_k3_vl.cli.main import main
from kimi_k3_vl.config import machine
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.config.options import Options
from kimi_k3_vl.errors import ConfigError
from kimi_k3_vl.runner.executor.worker import Worker
from kimi_k3_vl.runner.memory.plan import MemoryPlan
from kimi_k3_vl.weights.checkpoint import Checkpoint
from tests import oracle

SMALL = oracle.HERE / "heads128"
# Two KDA layers of two heads a rank, and two MLA layers.
SLOT_BYTES = 2 * (2 * 128 * 128 * 4 + 3 * 2 * 128 * 3 * 2)
PAGE_BYTES = 2 * 64 * 576 * 2
H200_FREE = (143_771 - 1024) * 2**20


def plan(*settings, free, ranks=1, folder=SMALL):
    options = Options.load(None, {"tensor_parallel_size": 16}, settings)
    deployment = options.deployment(ModelConfig.load(folder), "sm_90")
    return MemoryPlan(folder, options, deployment, free, ranks)


def leaving(spare, *settings):
    """With four requests, on a GPU that has `spare` bytes beside all but the caches."""
    bare = plan("max_batch_size=4", *settings, free=0)
    return dataclasses.replace(bare, free=sum(bare.devices[0].fixed.values()) + spare)


def test_the_cache_takes_its_fraction_of_what_all_else_leaves():
    half = "kv_cache_config.free_gpu_memory_fraction=0.5"
    chosen = leaving(2 * (5 * SLOT_BYTES + 101 * PAGE_BYTES), half)
    assert (chosen.slots, chosen.pages, chosen.max_seq_len) == (4, 100, 6400)
    reuse = "kv_cache_config.enable_block_reuse=true", "kv_cache_config.max_state_snapshots=6"
    chosen = leaving(2 * (11 * SLOT_BYTES + 101 * PAGE_BYTES), half, *reuse)
    assert (chosen.slots, chosen.snapshots, chosen.pages) == (4, 6, 100)


@pytest.mark.parametrize("free", [None, H200_FREE])
def test_ranks_that_share_a_device_take_2_gib_unless_more_is_asked_for(free):
    assert plan(free=free, ranks=16).pages == (2 << 30) // 16 // PAGE_BYTES
    assert plan("max_seq_len=128000", free=free, ranks=16).pages == 2000
    assert plan("kv_cache_config.max_tokens=192000", free=free, ranks=16).pages == 3000


def test_no_more_pages_are_taken_than_a_full_batch_can_use():
    assert leaving(10**11, "max_seq_len=100").pages == 4 * 2


@pytest.mark.parametrize("groups", [4, 1])
@pytest.mark.parametrize("reuse", ["false", "true"])
def test_the_defaults_start_on_an_h200_with_room_for_a_million_tokens(groups, reuse):
    settings = f"moe_expert_parallel_size={groups}", f"kv_cache_config.enable_block_reuse={reuse}"
    chosen = plan(*settings, "max_seq_len=1000000", free=H200_FREE, folder=REAL_SIZE)
    assert chosen.fits and chosen.devices[0].fixed["weights"] <= 102e9
    assert sum(chosen.parts(chosen.devices[0]).values()) < H200_FREE


@pytest.mark.parametrize(
    ("settings", "cause", "options"),
    [
        (
            ["max_seq_len=1000000", "max_batch_size=400"],
            "max_seq_len is 1000000, but the cache holds",
            {"max_seq_len", "max_batch_size"},
        ),
        (["max_batch_size=2000"], "holds no cache beside 2000 KDA states", {"max_batch_size"}),
        (["max_num_tokens=900000"], "before any cache", {"max_num_tokens"}),
        (
            ["max_seq_len=500000", "kv_cache_config.free_gpu_memory_fraction=0.25"],
            "max_seq_len is 500000",
            {"kv_cache_config.free_gpu_memory_fraction"},
        ),
        (
            ["kv_cache_config={enable_block_reuse: true, max_state_snapshots: 5000}"],
            "beside 5032 KDA states",
            {"kv_cache_config.max_state_snapshots"},
        ),
        (
            ["max_seq_len=256", "kv_cache_config.max_tokens=128"],
            "max_seq_len is 256, but the cache holds 128 tokens",
            {"max_seq_len", "kv_cache_config.max_tokens"},
        ),
    ],
)
def test_a_refusal_gives_the_last_value_of_each_option_that_fits(settings, cause, options):
    def changed(*more):
        return plan(*settings, *more, free=H200_FREE, folder=REAL_SIZE)

    with pytest.raises(ConfigError, match=cause) as refusal:
        changed().check()
    remedies = re.findall(r"^  (\S+) of at (most|least) (\S+)$", str(refusal.value), re.MULTILINE)
    assert options <= {option for option, _, _ in remedies}
    for option, side, text in remedies:
        value, step = (float(text), 0.01) if "." in text else (int(text), 1)
        beyond = value + step if side == "most" else value - step
        assert changed(f"{option}={value}").fits
        assert not changed(f"{option}={beyond}").fits


def test_weights_that_do_not_fit_are_refused_with_the_ranks_and_the_memory_that_would():
    eight = plan("tensor_parallel_size=8", free=H200_FREE, folder=REAL_SIZE)
    assert "tensor_parallel_size 16, with a process and a GPU" in eight.refusal()
    more = float(re.search(r"(\S+) GB more", eight.refusal())[1]) * 1e9
    assert dataclasses.replace(eight, free=H200_FREE + more).fits
    assert not dataclasses.replace(eight, free=H200_FREE + more - 0.11e9).fits
    shared = plan(free=H200_FREE, ranks=16, folder=REAL_SIZE).refusal()
    assert "16 ranks on one GPU need" in shared and "tensor_parallel_size 16, with" in shared


def test_an_engine_refuses_before_it_reads_a_weight(monkeypatch):
    monkeypatch.setattr(Checkpoint, "read_stack", lambda *_: pytest.fail("a weight was read"))
    monkeypatch.setattr(Worker, "_free_bytes", lambda _: 10**9)
    with pytest.raises(ConfigError, match=r"before any cache.*but 1\.0 GB are free"):
        LLM(oracle.checkpoint("tiny"), dtype="float32")


def test_the_real_model_is_refused_on_a_cpu_that_cannot_hold_it(monkeypatch):
    monkeypatch.setattr(machine, "host_memory", lambda: 64 * 10**9)
    with pytest.raises(ConfigError, match=r"weights need 1\d{3}\.\d GB, but this machine has 64"):
        LLM(REAL_SIZE, dtype="float32", load_format="dummy")


@pytest.mark.parametrize(
    ("flags", "status", "line"),
    [
        ("--gpu-memory 143771MiB", 0, "it fits, with max_seq_len 1048576"),
        ("--gpu-memory 80", 1, "GB more of free GPU memory"),
        ("--gpu-memory 0.5", 1, "but 0.0 GB are free"),
        ("--gpu-memory 141 --set max_seq_len=2000000", 1, "max_position_embeddings is 1048576"),
        ("--gpu-memory 141 --sm cpu", 2, "plans for a GPU, but --sm is cpu"),
        ("--gpu-memory 143771", 2, "such as 141 (in GB) or 143771MiB"),
        ("--gpu-memory 140,4", 2, "'140,4' is not a GPU's memory"),
    ],
)
def test_explain_prints_the_plan_and_exits_0_only_if_it_fits(capsys, flags, status, line):
    arguments = ["explain", "--model", str(REAL_SIZE), "--tp", "16", "--ep", "4"]
    assert main([*arguments, *flags.split()]) == status
    assert line in "".join(capsys.readouterr())


@pytest.mark.parametrize("text", ["143,771 MiB", "143771mib", "150.75", "150.75GB", "140.4 GiB"])
def test_a_memory_size_may_have_a_unit(text):
    assert machine.parse_memory(text) == pytest.approx(143_771 * 2**20, rel=1e-4)


def test_explain_plans_without_torch():
    arguments = ["explain", "--model", str(SMALL), "--tp", "16", "--ep", "4", "--gpu-memory", "80"]
    script = f"from kimi_k3_vl.cli.main import main; import sys; assert not main({arguments}); "
    script += "assert 'torch' not in sys.modules"
    assert "vision tower" in subprocess.check_output([sys.executable, "-c", script], text=True)
