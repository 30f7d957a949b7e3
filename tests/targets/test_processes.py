"""A target's exchanges between 16 real processes."""

import sys

import pytest

from tests import oracle
from tests.runner.processes import mpiexec, started


@pytest.mark.parametrize(
    ("way", "case"),
    [
        pytest.param("gloo", "tiny", id="general collectives"),
        pytest.param(
            "ipc", "heads128", id="peer memory with a late rank", marks=pytest.mark.whole_gpu
        ),
    ],
)
def test_every_path_matches_the_oracle_with_the_same_bytes_in_each_process(way, case, monkeypatch):
    oracle.checkpoint(case)
    monkeypatch.chdir(oracle.HERE.parents[1])
    with started([*mpiexec(16), sys.executable, "-m", "tests.targets.rank_script", way]) as process:
        output, _ = process.communicate(timeout=240)
    assert (process.returncode, output.count("matches")) == (0, 16), output
