"""The maintainer's commands and CI's audit, each on a scratch copy of this checkout."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

from kimi_k3_vl import routing
from kimi_k3_vl.cli.main import main
from kimi_k3_vl.tooling import drift
from kimi_k3_vl.tooling.checkout import Checkout
from tests import oracle

ROOT = Path(__file__).parents[2]
ORIGINAL, COPY = "tp16_moetp4ep4", "tp16_moetp16ep1"


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    for name in ("models", "tests", "test_lists", "docs", "examples"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    oracle.CACHE.mkdir(parents=True, exist_ok=True)
    (tmp_path / ".cache").symlink_to(oracle.CACHE.parent)
    monkeypatch.chdir(tmp_path)
    return Checkout(tmp_path)


def unused(*layouts):
    """The first that this checkout does not have, since a maintainer may add any of them."""
    return next(layout for layout in layouts if layout not in routing.TARGETS)


def python(*arguments):
    environment = os.environ | {
        "PYTHONPATH": str(Path.cwd() / "models"),
        "CUDA_VISIBLE_DEVICES": "",
    }
    result = subprocess.run(
        [sys.executable, "-m", *arguments], env=environment, capture_output=True, text=True
    )
    return result.returncode, result.stdout + result.stderr


def passes(*arguments):
    status, output = python(*arguments)
    assert status == 0, output
    return output


def contents(checkout):
    paths = (
        path
        for name in ("models", "tests", "test_lists")
        for path in (checkout.root / name).rglob("*")
    )
    return {path: path.read_bytes() for path in paths if path.is_file()}


def test_the_documented_commands_give_working_targets_with_no_edits(scratch):
    page = (ROOT / "docs" / "adding-a-target.md").read_text()
    make, test = map(shlex.split, re.search(r"```sh\n(.*)\n(.*)\n", page).groups())
    documented = make[2]
    names = [
        unused(documented, "tp8_moetp4ep2", "tp8_moetp8ep1", "tp8_moetp1ep8"),
        unused("tp3_moetp3ep1", "tp6_moetp3ep2", "tp6_moetp6ep1"),  # the oracle must be padded
        unused("tp1_moetp1ep1", "tp2_moetp2ep1", "tp2_moetp1ep2"),
    ]
    assert main([word.replace(documented, names[0]) for word in make[1:]]) == 0
    assert main(["new-target", names[1], "--from", COPY]) == 0
    assert main(["new-target", names[2], "--from", names[1]]) == 0
    gates = [str(scratch.gate(name)) for name in names[1:]]
    test = [word.replace(documented, names[0]) for word in test[2:]]
    # The slower oracle case, and the targets that were already there, have their own entries.
    others = ["not heads128", *routing.TARGETS, f"{names[0]}_answers", f"{names[2]}_answers"]
    output = passes(*test, *gates, "-v", "-k", " and not ".join(others))
    assert f"test_{names[1]}_answers_the_demo_tasks PASSED" in output
    for name in names:
        assert f"test_{name}_matches_the_oracle_in_fp32[tiny] PASSED" in output
        assert f"test_every_op_that_a_target_calls_has_cells[{name}] PASSED" in output
    passes("pytest", "--check-lists", "--collect-only")
    for gpu in "H100", "GB300":
        facts = f'{{"gpu": "{gpu}", "system_gpu_count": 8}}'
        assert main(["test-list", "--gpu", "--match", facts, "--output", "list.txt"]) == 0
        assert f"test_{names[0]}.py -m multi_gpu" in Path("list.txt").read_text()
    written = [*(f"models/kimi_k3_vl/targets/{name}" for name in names), *gates]
    passes("ruff", "format", "--check", "models/kimi_k3_vl/routing.py", *written)


def test_a_new_target_keeps_its_sources_blocks_and_omissions_and_follows_the_original(scratch):
    name = unused("tp32_moetp8ep4", "tp32_moetp4ep8", "tp32_moetp2ep16")
    (scratch.targets / ORIGINAL / "extra.py").write_text("DRAFTS = 7\n")
    with (scratch.targets / COPY / "__init__.py").open("a") as init:
        init.write('OMITTED = ("extra.py",)\n')
    with (scratch.targets / COPY / "weights.py").open("a") as weights:
        weights.write(f"# >>> {COPY}: tuned\nSPLIT = 2\n# <<< {COPY}\n")
    assert main(["sync-targets"]) == 0
    assert main(["new-target", name, "--from", COPY]) == 0
    assert not (scratch.targets / name / "extra.py").exists()
    edited = scratch.targets / ORIGINAL / "weights.py"
    edited.write_text(f"# An edit.\n{edited.read_text()}")
    assert main(["sync-targets", "--check"]) == 1
    assert main(["sync-targets"]) == 0
    text = (scratch.targets / name / "weights.py").read_text()
    assert text.startswith("# An edit.\n")
    assert text.endswith(f"# >>> {name}: tuned\nSPLIT = 2\n# <<< {name}\n")
    assert drift.check(scratch.targets) == []


def test_syncing_brings_the_targets_of_release_0_1_0_up_to_date(scratch):
    """The archive holds what that release's `new-target` wrote, from each of its two targets."""
    names = [name for name in ("tp8_moetp2ep4", "tp4_moetp4ep1") if name not in routing.TARGETS]
    with tarfile.open(Path(__file__).with_name("made_by_0_1_0.tar.gz")) as archive:
        ours = [each for each in archive if any(name in each.name for name in names)]
        archive.extractall(members=ours, filter="data")
    routes = scratch.package / "routing.py"
    lines = "".join(f'    "{name}",\n' for name in names)
    routes.write_text(routes.read_text().replace("TARGETS = (\n", f"TARGETS = (\n{lines}"))
    assert main(["sync-targets", "--check"]) == bool(names)
    assert main(["sync-targets"]) == 0
    for name in names:
        passes("pytest", f"{scratch.gate(name)}::test_{name}_matches_the_oracle_in_fp32[tiny]")
    for folder in (scratch.targets / name for name in names if name == "tp4_moetp4ep1"):
        assert not (folder / "decode_drafter.py").exists()
        for file, cut in ("__init__.py", "OMITTED.*"), ("requirements.py", "    # >>>.*"):
            (folder / file).write_text(re.sub(cut, "", (folder / file).read_text(), flags=re.S))
        assert main(["sync-targets"]) == 0
        assert (folder / "decode_drafter.py").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fast"], "'fast' names no layout"),
        (["tp8_pp2_moetp2ep4"], "runs at any pipeline_parallel_size"),
        (["tp8_moetp4ep4"], "moetp (4) times ep (4) must equal tp (8)"),
        (["tp64_moetp8ep8"], "at most 32 ranks"),
        ([COPY], "already exists"),
        (["tp7_moetp7ep1", "--from", "tp9"], "there is no target 'tp9' to copy"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(scratch, capsys, arguments, message):
    before = contents(scratch)
    assert main(["new-target", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert contents(scratch) == before


def test_removing_a_test_from_its_list_fails_the_run_that_ci_makes(scratch):
    removed = {
        "l0_cpu": ("tests/test_claims.py", "no list for a CPU"),
        "l0_b200": (f"tests/gates/test_{COPY}.py", "no list like l0_b200"),
        "l0_gb200_multi_nodes": (f"tests/gates/test_{ORIGINAL}.py", "no list for enough GPUs"),
    }
    for context, (test, _) in removed.items():
        path = scratch.test_lists / f"{context}.yml"
        path.write_text(re.sub(rf".*{test}.*\n", "", path.read_text()))
    make = ["make", "-f", ROOT / "Makefile", "test", f"PYTHON={sys.executable}"]
    result = subprocess.run([*make, "PYTEST_ARGS=--collect-only"], capture_output=True, text=True)
    assert result.returncode != 0
    for test, lists in removed.values():
        assert f"{test}: on {lists}" in result.stderr
