"""Ranks as real processes."""

import json
import sys
from pathlib import Path

import torch

from tests import oracle
from tests.oracle import drafters
from tests.runner import support
from tests.runner.processes import mpiexec, started

DEADLINE = 280
WANT = oracle.expected("tiny")


def run_script(folder, processes, engines, failing_rank=None):
    """The exit status and the output."""
    job = {
        "model": str(oracle.checkpoint("tiny")),
        "prompts": [support.prompt_ids("tiny", name) for name in ("short", "image")],
        "images": sorted(map(str, (oracle.HERE / "tiny").glob("image*.png"))),
        "engines": [{"dtype": "float32", "modeling_v2": "off", **options} for options in engines],
        "failing_rank": failing_rank,
    }
    (folder / "job.json").write_text(json.dumps(job))
    script = [Path(__file__).with_name("mpi_script.py"), folder / "job.json", folder / "out.pt"]
    with started([*mpiexec(processes), sys.executable, *script]) as process:
        output, _ = process.communicate(timeout=DEADLINE)
    return process.returncode, output


def test_a_script_on_16_processes_runs_once_and_matches_the_oracle_in_every_model(tmp_path):
    two_stages = support.target_options("tp8_moetp8ep1") | {"pipeline_parallel_size": 2}
    engines = [
        *map(support.target_options, list(support.TARGETS)[:2]),
        two_stages,
        {"tensor_parallel_size": 16},
    ]
    drafter = drafters.fitted("dspark", oracle.HERE / "tiny", tmp_path)
    engines.append(support.target_options("tp16_moetp4ep4") | {"speculative_config": drafter})
    status, output = run_script(tmp_path, 16, engines)
    assert status == 0, output
    assert output.count("the script has ended") == 1
    names, cycles, logits = zip(*torch.load(tmp_path / "out.pt"), strict=True)
    assert names == (*support.TARGETS, "generic", "tp16_moetp4ep4")
    assert [count > 0 for count in cycles] == [False] * 4 + [True]
    for prompts in logits:
        for rows, name in zip(prompts, ("short", "image"), strict=True):
            oracle.assert_rows_within(rows, WANT[f"{name}.greedy_logits"][:3], oracle.FP32_LIMIT)


def test_a_world_of_the_wrong_size_is_refused_once(tmp_path):
    status, output = run_script(tmp_path, 2, [{"tensor_parallel_size": 16}])
    assert status != 0
    assert output.count("is 16 and pipeline_parallel_size is 1, but MPI started 2 processes") == 1


def test_a_rank_that_fails_ends_the_job_and_is_named(tmp_path):
    status, output = run_script(tmp_path, 2, [{"tensor_parallel_size": 2}], failing_rank=1)
    assert status != 0
    assert "rank 1 failed: division by zero" in output
