"""`kimi-k3 check`, and the check that an architecture passes before it first serves."""

import pytest
import torch

from kimi_k3_vl.cli.main import main
from kimi_k3_vl.ops.comm.gather import gather
from kimi_k3_vl.ops.core import build, self_check
from kimi_k3_vl.ops.core.op import Op
from kimi_k3_vl.ops.core.self_check import SelfCheckError, require_checked
from kimi_k3_vl.ops.moe.situ import situ

CPU, KERNELS = torch.device("cpu"), [build.Kernel("situ"), build.Kernel("gather")]


@pytest.fixture
def gpu(tmp_path, monkeypatch):
    """A new kind of GPU, played by the CPU. `wrong` ops err by 5%, and `ran` lists the calls."""

    class Gpu:
        def __init__(self):
            self.arch, self.name, self.wrong, self.ran = "sm_100", "B200", set(), []

    gpu, run = Gpu(), Op.run

    def noted(op, **arguments):
        result = run(op, **arguments)
        if result.is_meta:
            return result
        gpu.ran.append(op)
        return result * 1.05 if op in gpu.wrong else result

    monkeypatch.setenv("KIMI_K3_CACHE", str(tmp_path))
    monkeypatch.setattr(self_check, "all_ops", lambda: [gather, situ])
    monkeypatch.setattr(self_check, "arch_of", lambda _: gpu.arch)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: gpu.name)
    monkeypatch.setattr(build, "build", lambda *_: 0)
    monkeypatch.setattr(Op, "run", noted)
    return gpu


def test_a_new_architecture_is_checked_once_for_each_kind_of_gpu(gpu):
    for name, runs in (("B200", 1), ("B200", 1), ("GB200", 2)):
        gpu.name = name
        require_checked(KERNELS, CPU)
        assert [gpu.ran.count(op) for op in (gather, situ)] == [
            runs * len(op.CELLS) for op in (gather, situ)
        ]


def test_only_ops_that_are_used_and_have_not_run_there_are_checked(gpu):
    require_checked(KERNELS[:1], CPU)
    assert set(gpu.ran) == {situ}
    gpu.arch, gpu.ran = "sm_90", []
    require_checked(KERNELS, CPU)
    assert not gpu.ran


def test_a_wrong_kernel_is_refused_by_name_at_every_start_until_it_is_right(gpu):
    gpu.wrong = {situ}
    for _ in range(2):
        with pytest.raises(SelfCheckError, match=f"on B200.*\n  situ, {situ.CELLS[0].why}: "):
            require_checked(KERNELS, CPU)
    gpu.wrong, gpu.ran = set(), []
    require_checked(KERNELS, CPU)
    assert set(gpu.ran) == {situ}


def test_a_fault_that_leaves_the_gpu_unusable_ends_the_run(gpu, monkeypatch):
    gpu.wrong = {gather}
    monkeypatch.setattr(self_check, "_usable", lambda _: False)
    (outcome,) = self_check.check_ops([gather, situ], CPU)
    assert (outcome.op, outcome.passed, len(outcome.failures)) == (gather, 0, 1)


def test_a_cache_that_cannot_be_written_says_what_to_do(gpu, tmp_path):
    (tmp_path / "sm_100").touch()
    with pytest.raises(SelfCheckError, match=r"cannot record .* run `kimi-k3 check`"):
        require_checked(KERNELS, CPU)


@pytest.mark.parametrize(("ops", "cause"), [(["gemm"], "no op 'gemm'"), ([], "no CUDA GPU")])
def test_the_command_names_what_is_missing(capsys, monkeypatch, ops, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["check", *ops]) == 2
    assert cause in capsys.readouterr().err


@pytest.mark.gpu
def test_the_command_prints_a_row_for_each_op_and_fails_with_a_kernel(capsys, monkeypatch):
    assert main(["check", "situ", "gather"]) == 0
    cells = f"{len(situ.CELLS)} of {len(situ.CELLS)}"
    assert any(
        line.startswith("situ") and cells in line and " ok " in line
        for line in capsys.readouterr().out.splitlines()
    )
    launch = type(situ).launch
    monkeypatch.setattr(type(situ), "launch", lambda *args, **kw: 1.05 * launch(*args, **kw))
    assert main(["check", "situ", "gather"]) == 1
    out = capsys.readouterr().out
    assert out.count("FAIL") == 1 and "situ differs from its reference" in out
