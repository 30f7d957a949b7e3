"""A new target as a copy of another: its directory, route, gate and list entries."""

import re
from collections import defaultdict
from pathlib import Path

from kimi_k3_vl.config import requirements, tilings
from kimi_k3_vl.config.deployment import Mapping
from kimi_k3_vl.tooling import drift, sync, testdb
from kimi_k3_vl.tooling.checkout import Checkout, assignment, constant
from kimi_k3_vl.tooling.drift import Copy, read_lines
from kimi_k3_vl.tooling.sync import Edits

GPUS_PER_NODE = 4  # The smallest supported nodes, GB200 and GB300, have this many.

_INIT = '''\
"""{tp} ranks; each holds 1/{moe_tp} of the width of 1/{moe_ep} of the experts."""

ORIGINAL = "{original}"
OMITTED = {omitted}
'''

_GATE = """\
import pytest

from tests.gates import accuracy, gate

TARGET = "{name}"
pytestmark = pytest.mark.gate


@pytest.mark.parametrize("case", ["tiny", "heads128"])
def test_{name}_matches_the_oracle_in_fp32(case, tmp_path):
    gate.check(TARGET, case, "float32", tmp_path)


@pytest.mark.gpu
def test_{name}_matches_the_oracle_on_one_gpu(tmp_path):
    gate.check(TARGET, "heads128", "bfloat16", tmp_path)


def test_{name}_answers_the_demo_tasks(tmp_path):
    accuracy.check_briefly(TARGET, tmp_path)


@pytest.mark.gpu
def test_{name}_scores_on_the_demo_tasks_on_one_gpu(tmp_path, capsys):
    with capsys.disabled():
        accuracy.check_fully(TARGET, tmp_path)
"""

_MULTI_GPU_GATE = """

@pytest.mark.multi_gpu({tp})
def test_{name}_matches_the_oracle_with_a_gpu_for_each_rank(tmp_path):
    gate.check(TARGET, "heads128", "bfloat16", tmp_path, mpi=True)
"""

_MULTI_GPU_BLOCK = """\
- condition:
    ranges:
      system_gpu_count: {{gte: {tp}}}
    wildcards:
      gpu: ['*h100*', '*h200*', '*b200*', '*b300*']
    terms: {{stage: pre_merge, backend: pytorch}}
  tests:
  - tests/gates/test_{name}.py -m multi_gpu TIMEOUT (15)
"""


def parse_layout(name: str) -> Mapping:
    if not (match := re.fullmatch(r"tp([1-9]\d*)_moetp([1-9]\d*)ep([1-9]\d*)", name)):
        raise ValueError(
            f"{name!r} names no layout: write tp<N>_moetp<N>ep<N>, as in tp8_moetp2ep4. "
            "A target is the layout of one stage, and runs at any pipeline_parallel_size"
        )
    tp, moe_tp, moe_ep = map(int, match.groups())
    if moe_tp * moe_ep != tp:
        raise ValueError(f"{name}: moetp ({moe_tp}) times ep ({moe_ep}) must equal tp ({tp})")
    if tp > requirements.MAX_GPU_RANKS:
        raise ValueError(f"{name}: the kernels take at most {requirements.MAX_GPU_RANKS} ranks")
    return Mapping(tp_size=tp, moe_tp_size=moe_tp, moe_ep_size=moe_ep)


def plan(checkout: Checkout, name: str, source: str) -> Edits:
    """Every file to write. Raises `ValueError` before anything is written."""
    mapping = parse_layout(name)
    routing = checkout.package / "routing.py"
    known = constant(routing, "TARGETS")
    if source not in known:
        raise ValueError(f"there is no target {source!r} to copy; use one of {', '.join(known)}")
    for taken in (checkout.targets / name, checkout.gate(name)):
        if taken.is_file() or any(taken.glob("*.py")):
            raise ValueError(f"{taken} already exists")
    if name in known:
        raise ValueError(f"{name} is already in TARGETS of {routing}")
    if problems := drift.check(checkout.targets):
        raise ValueError("\n".join(["run `kimi-k3 sync-targets` first:", *problems]))
    routes = ["TARGETS = (", *(f'    "{target}",' for target in (*known, name)), ")"]
    lines, span = read_lines(routing), _statement(routing, "TARGETS")
    return {
        **_directory(checkout.targets / source, name, mapping),
        routing: [*lines[: span.start], *routes, *lines[span.stop :]],
        checkout.gate(name): gate_text(name).splitlines(),
        **_list_entries(checkout, name, source, mapping.tp_size),
    }


def gate_text(name: str) -> str:
    tp = parse_layout(name).tp_size
    return (_GATE + _MULTI_GPU_GATE * (tp > 1)).format(name=name, tp=tp)


def _directory(source: Path, name: str, mapping: Mapping) -> Edits:
    """A copy of a copy keeps that one's blocks and omissions, and follows the same original."""
    copy = Copy.declared_by(source)
    omitted = [f'"{file}"' for file in copy.omitted] if copy else []
    tp, (moe_tp, moe_ep) = mapping.tp_size, mapping.expert_split
    init = _INIT.format(
        tp=tp,
        moe_tp=moe_tp,
        moe_ep=moe_ep,
        original=(copy.original if copy else source).name,
        omitted=f"({', '.join(omitted)}{',' * (len(omitted) == 1)})",
    )
    edits: Edits = {source.with_name(name) / "__init__.py": init.splitlines()}
    edits[source.with_name(name) / tilings.FILE_NAME] = read_lines(source / tilings.FILE_NAME)
    for file in drift.source_files(source):
        lines = read_lines(source / file)
        if file == "requirements.py":
            if len(span := _statement(source / file, "MAPPING")) != 1:
                raise ValueError(f"{source / file}:{span.start + 1}: MAPPING must be on one line")
            after = lines.copy()
            after[span.start] = (
                f"MAPPING = Mapping(tp_size={tp}, moe_tp_size={moe_tp}, moe_ep_size={moe_ep})"
            )
            lines = sync.mark_changes(lines, after, source.name, "its parallel layout")
        edits[source.with_name(name) / file] = sync.rename(lines, source.name, name)
    return edits


def _list_entries(checkout: Checkout, name: str, source: str, tp: int) -> Edits:
    """The new gate runs wherever the source's does, and on as many GPUs as it has ranks."""
    twins: dict[Path, list[int]] = defaultdict(list)
    for block in testdb.load_directory(checkout.test_lists):
        if block.condition.gpus in (0, 1, tp):
            for entry in block.entries:
                if checkout.root / entry.path == checkout.gate(source):
                    twins[block.path].append(int(entry.origin.rpartition(":")[2]))
    files = {path: read_lines(path) for path in twins}
    for path, numbers in twins.items():
        for number in sorted(numbers, reverse=True):
            files[path].insert(number, files[path][number - 1].replace(source, name))
    if tp > 1 and tp != parse_layout(source).tp_size:
        scale = "gpus" if tp <= GPUS_PER_NODE else "nodes"
        path = checkout.test_lists / f"l0_gb200_multi_{scale}.yml"
        block_text = _MULTI_GPU_BLOCK.format(name=name, tp=tp)
        files[path] = [*files.get(path, read_lines(path)), *block_text.splitlines()]
    return dict(files)


def _statement(path: Path, name: str) -> range:
    if (node := assignment(path, name)) is None:
        raise ValueError(f"{path} does not set {name}")
    return range(node.lineno - 1, node.end_lineno or node.lineno)
