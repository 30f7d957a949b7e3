"""The kernel cache, and the dry run that fills it."""

import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch

from kimi_k3_vl import routing
from kimi_k3_vl.bench import REAL_SIZE
from kimi_k3_vl.cli import build as build_command
from kimi_k3_vl.cli.main import main
from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.dry_run import kernels_of
from kimi_k3_vl.ops.core import build, launch, self_check
from kimi_k3_vl.ops.core.check import cell_kernels
from tests import oracle

KERNEL = build.Kernel.of(
    "experts_down",
    latent=128,
    width=32,
    peers=1,
    token_tiles=1,
    top_k=2,
    exclusive_sm=False,
    pdl=True,
)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("KIMI_K3_CACHE", str(tmp_path))


def shapes(kernels):
    """Each kernel's source and the constants that are not a matter of tuning."""
    keys = ("heads", "rows", "k", "pushed", "fp32", "latent", "width", "peers", "exclusive_sm")
    return {(k.name, *(dict(k.constants).get(key) for key in keys)) for k in kernels}


def test_every_source_file_has_a_cell_and_so_has_every_real_shape():
    cells, config = cell_kernels(), ModelConfig.load(REAL_SIZE)
    assert {kernel.name for kernel in cells} == set(build.kernel_sources())
    for target in ("tp16_moetp4ep4", "tp16_moetp16ep1"):
        deployment = Deployment(config, routing.target_mapping(target), "sm_90")
        launched = kernels_of(routing.target_class(target), deployment, peer_memory=True)
        assert {shape for shape in shapes(launched) if shape[-2] != 1} <= shapes(cells)


def test_the_key_holds_the_constants_and_the_architecture():
    other = build.Kernel.of("experts_down", **dict(KERNEL.constants) | {"width": 64})
    keys = (KERNEL, "sm_90"), (KERNEL, "sm_100"), (other, "sm_90")
    assert len({build.library_path(*key) for key in keys}) == 3


def test_a_miss_builds_once_and_a_hit_needs_neither_compiler():
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc")
    assert (build.build([KERNEL], "sm_90"), build.build([KERNEL], "sm_90")) == (1, 0)
    script = (
        "import sys; sys.modules['cutlass'] = None; from kimi_k3_vl.ops.core.build import *; "
        f"import os; os.environ['PATH'] = ''; assert callable(load({KERNEL!r}, 'sm_90'))"
    )
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)


@pytest.mark.parametrize(
    ("versions", "hit"),
    [
        (("0.1.6", "4.6.1"), True),
        (("0.1.7", "4.6.1"), False),
        (("0.1.6", "4.9.0"), False),
        (("0.1.6", None), True),
        (("0.1.7", None), False),
    ],
)
def test_an_upgrade_builds_anew_but_a_machine_without_the_dsl_takes_its_builds(
    versions, hit, monkeypatch
):
    monkeypatch.setattr(build, "versions", lambda: ("0.1.6", "4.6.1"))
    (built := build.library_path(KERNEL, "sm_90")).parent.mkdir()
    built.touch()
    monkeypatch.setattr(build, "versions", lambda: versions)
    assert build.library_path(KERNEL, "sm_90").exists() == hit


@pytest.mark.parametrize(
    ("name", "edited"),
    [
        ("kda_scan", "kda/kda_step.cuh"),
        ("kda_scan", "include/common.cuh"),
        ("experts_up", "moe/experts_up.py"),
        ("experts_up", "dsl/ptx.py"),
    ],
)
def test_an_edit_in_any_folder_changes_the_key_and_the_self_checks_digest(
    name, edited, tmp_path, monkeypatch
):
    def keys():
        for cached in (build.kernel_sources, build._source_digest, self_check._sources_digest):
            cached.cache_clear()
        return build.library_path(build.Kernel(name), "sm_90"), self_check._sources_digest()

    sources = shutil.copytree(build.SOURCES, tmp_path / "csrc")
    with monkeypatch.context() as patch:
        patch.setattr(build, "SOURCES", sources)
        patch.setattr(build, "_INCLUDE", sources / "include")
        before = keys()
        with open(sources / edited, "a") as file:
            file.write("\n")
        after = keys()
    keys()
    assert before[0] != after[0] and before[1] != after[1]


def test_a_later_start_clears_what_a_killed_one_left_and_nothing_of_a_living_one(
    tmp_path, monkeypatch
):
    (nvcc := tmp_path / "nvcc").write_text('#!/bin/sh\ntouch "$TMPDIR/begun"; exec sleep 60\n')
    nvcc.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    script = "from kimi_k3_vl.ops.core.build import *; build([Kernel('situ')], 'sm_90')"
    builder = subprocess.Popen([sys.executable, "-c", script], start_new_session=True)

    def left():
        return list(tmp_path.glob("sm_90/*/begun"))

    def start():
        assert main(["build", "--cells", "--sm", "9.0"]) == 0

    monkeypatch.setattr(build_command, "cell_kernels", set)
    try:
        while not left():
            assert builder.poll() is None
            time.sleep(0.05)
        start()
        assert left()
    finally:
        os.killpg(builder.pid, signal.SIGKILL)
        builder.wait()
    assert left()
    start()
    assert not [path for path in (tmp_path / "sm_90").iterdir() if path.is_dir()]


def test_a_kernel_that_refuses_its_arguments_is_not_blamed_on_the_user(monkeypatch):
    def refuse(*_):
        raise ValueError("axis 0 of out is 3, not 4")

    monkeypatch.setattr(launch, "arch_of", lambda _: "sm_90")
    monkeypatch.setattr(launch, "load", lambda *_: refuse)
    monkeypatch.setattr(
        build_command, "cell_kernels", lambda: launch.run(KERNEL, torch.device("cpu"))
    )
    with pytest.raises(RuntimeError, match="experts_down refused its arguments: axis 0 of out"):
        main(["build", "--cells", "--sm", "9.0"])


def test_a_miss_without_nvcc_says_what_to_do(monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    assert main(["build", "--model", str(oracle.HERE / "heads128"), "--sm", "9.0"]) == 2
    assert "nvcc is not on PATH" in capsys.readouterr().err


def test_the_command_builds_the_samplers_kernel_and_on_request_a_drafters(monkeypatch):
    def built(*flags):
        asked = []
        monkeypatch.setattr(build, "build", lambda kernels, arch: asked.extend(kernels) or 0)
        assert main(["build", "--model", "demo", "--sm", "9.0", *flags]) == 0
        return {kernel.name for kernel in asked}

    plain, drafting = built(), built("--drafter", "demo-dspark")
    assert {"sample", "kda_decode", "mla_broadcast", "mla_scatter"} <= plain < drafting
    assert {"draft_attend", "kda_verify", "accept"} <= drafting - plain


def test_a_model_that_the_kernels_cannot_run_is_refused(capsys):
    assert main(["build", "--model", str(oracle.HERE / "tiny"), "--sm", "9.0"]) == 2
    assert "head_dim" in capsys.readouterr().err
