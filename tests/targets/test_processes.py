"""A target's exchanges between real processes."""

import sys

import pytest

from kimi_k3_vl import routing
from tests import oracle
from tests.runner.processes import mpiexec, started


@pytest.mark.parametrize(
    ("way", "case", "target"),
    [
        pytest.param("gloo", "tiny", "tp8_moetp8ep1", id="general collectives"),
        pytest.param(
            "ipc",
            "heads128",
            "tp16_moetp4ep4",
            id="peer memory with a late rank",
            marks=pytest.mark.whole_gpu,
        ),
    ],
)
def test_every_path_matches_the_oracle_with_the_same_bytes_in_each_process(
    way, case, target, monkeypatch
):
    oracle.checkpoint(case)
    monkeypatch.chdir(oracle.HERE.parents[1])
    ranks = routing.target_mapping(target).tp_size
    script = [sys.executable, "-m", "tests.targets.rank_script", way, target]
    with started([*mpiexec(ranks), *script]) as process:
        output, _ = process.communicate(timeout=240)
    assert (process.returncode, output.count("matches")) == (0, ranks), output
