"""The package as it is installed, and on machines that lack a part."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
NOT_SOURCE = shutil.ignore_patterns("__pycache__", "*.egg-info")


def test_a_wheel_holds_every_file_of_the_package_and_the_licence(tmp_path):
    source = shutil.copytree(ROOT / "models", tmp_path / "models", ignore=NOT_SOURCE)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    wanted = {str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()}
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=tmp_path, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        sizes = {entry.filename: entry.file_size for entry in archive.infolist()}
    assert {name for name in sizes if ".dist-info/" not in name} == wanted
    assert any(name.endswith("/LICENSE") for name in sizes)
    assert sum(size for name, size in sizes.items() if "/demo/" in name) <= 16e6


def test_a_launched_rank_without_an_mpi_library_says_so_in_one_line(tmp_path):
    environment = os.environ | {"PMI_SIZE": "2", "MPI4PY_LIBMPI": str(tmp_path / "libmpi.so")}
    command = [sys.executable, "-m", "kimi_k3_vl.cli.main", "generate", "model", "--ids", "1"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2 and "mpi4py finds no MPI library" in line
