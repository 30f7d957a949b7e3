"""The kernel cache, and the dry run that fills it."""

import shutil
import subprocess
import sys

import pytest

from kimi_k3_vl import routing
from kimi_k3_vl.bench import REAL_SIZE
from kimi_k3_vl.cli.main import main
from kimi_k3_vl.config.deployment import Deployment
from kimi_k3_vl.config.model import ModelConfig
from kimi_k3_vl.dry_run import kernels_of
from kimi_k3_vl.ops.core import build
from kimi_k3_vl.ops.core.check import cell_kernels
from tests import oracle

KERNEL = build.Kernel.of(
    "experts_down", latent=128, width=32, peers=1, exclusive_sm=False, pdl=True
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


def test_a_miss_without_nvcc_says_what_to_do(monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    assert main(["build", "--model", str(oracle.HERE / "heads128"), "--sm", "9.0"]) == 2
    assert "nvcc is not on PATH" in capsys.readouterr().err


def test_a_model_that_the_kernels_cannot_run_is_refused(capsys):
    assert main(["build", "--model", str(oracle.HERE / "tiny"), "--sm", "9.0"]) == 2
    assert "head_dim" in capsys.readouterr().err
