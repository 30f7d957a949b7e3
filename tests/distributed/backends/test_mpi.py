"""Ranks as real processes."""

import json
import sys
from pathlib import Path

import pytest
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


def assert_match_the_oracle(engines):
    for prompts in engines:
        for rows, name in zip(prompts, ("short", "image"), strict=True):
            oracle.assert_rows_within(rows, WANT[f"{name}.greedy_logits"][:3], oracle.FP32_LIMIT)


def test_a_script_on_16_processes_runs_once_and_matches_the_oracle_in_every_model(tmp_path):
    two_stages = support.target_options("tp8_moetp8ep1") | {"pipeline_parallel_size": 2}
    engines = [
        *map(support.target_options, list(support.TARGETS)[:2]),
        two_stages,
        {"tensor_parallel_size": 16, "decode_context_parallel_size": 16},
    ]
    drafter = drafters.fitted("dspark", oracle.HERE / "tiny", tmp_path)
    engines.append(support.target_options("tp16_moetp4ep4") | {"speculative_config": drafter})
    status, output = run_script(tmp_path, 16, engines)
    assert status == 0, output
    assert output.count("the script has ended") == 1
    names, cycles, logits = zip(*torch.load(tmp_path / "out.pt"), strict=True)
    assert names == (*support.TARGETS, "generic", "tp16_moetp4ep4")
    assert [count > 0 for count in cycles] == [False] * 4 + [True]
    assert_match_the_oracle(logits)


def test_four_processes_match_the_oracle_as_two_and_as_four_stages(tmp_path):
    drafter = drafters.fitted("dflash", oracle.HERE / "tiny", tmp_path)
    engines = [
        {"tensor_parallel_size": 2, "pipeline_parallel_size": 2, "max_num_tokens": 13},
        {"pipeline_parallel_size": 4, "pp_partition": [1, 3, 1, 5], "speculative_config": drafter},
    ]
    status, output = run_script(tmp_path, 4, engines)
    assert status == 0, output
    _, cycles, logits = zip(*torch.load(tmp_path / "out.pt"), strict=True)
    assert [count > 0 for count in cycles] == [False, True]
    assert_match_the_oracle(logits)


def test_three_processes_match_the_oracle_as_three_stages(tmp_path):
    status, output = run_script(tmp_path, 3, [{"pipeline_parallel_size": 3, "max_num_tokens": 7}])
    assert status == 0, output
    assert_match_the_oracle([logits for _, _, logits in torch.load(tmp_path / "out.pt")])


def test_a_world_of_the_wrong_size_is_refused_once(tmp_path):
    status, output = run_script(tmp_path, 2, [{"tensor_parallel_size": 16}])
    assert status != 0
    assert output.count("is 16 and pipeline_parallel_size is 1, but MPI started 2 processes") == 1


@pytest.mark.parametrize("split", ["tensor_parallel_size", "pipeline_parallel_size"])
def test_a_rank_that_fails_ends_the_job_and_is_named(tmp_path, split):
    status, output = run_script(tmp_path, 2, [{split: 2}], failing_rank=1)
    assert status != 0
    assert "rank 1 failed: division by zero" in output
