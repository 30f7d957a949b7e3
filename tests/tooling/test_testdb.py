import json

import pytest

from kimi_k3_vl import routing
from kimi_k3_vl.cli.main import main
from kimi_k3_vl.tooling import entries

LIST = """\
version: 0.0.1
l0_b200:
- condition:
    ranges:
      system_gpu_count: {gte: 1, lte: 2}
    wildcards:
      gpu: ['*b100*', '*b200*']
      linux_distribution_name: ubuntu*
    terms: {stage: pre_merge, backend: pytorch}
  tests:
  - tests/test_a.py -k "routing"  # a comment
  - tests/test_b.py::TestX::test_y[param] TIMEOUT (90)
- condition:
    terms: {stage: post_merge, compute_capability: 10}
  tests:
  - tests/test_slow.py
"""
PRE_MERGE = 'tests/test_a.py -k "routing"\ntests/test_b.py::TestX::test_y[param] TIMEOUT (90)\n'
B200 = {
    "gpu": "NVIDIA B200",
    "system_gpu_count": "1",
    "compute_capability": "10.0",
    "linux_distribution_name": "Ubuntu 24.04",
    "stage": "pre_merge",
    "backend": "pytorch",
}


@pytest.fixture
def select(tmp_path, capsys):
    def run(text=LIST, encoding="utf-8", **changes):
        (tmp_path / "l0_b200.yml").write_bytes(text.encode(encoding))
        facts = json.dumps(B200 | changes)
        status = main(
            ["test-list", "-d", str(tmp_path), "--context", "l0_b200", "--match-exact", facts]
        )
        out, err = capsys.readouterr()
        return status, out + err

    return run


@pytest.mark.parametrize("changes", [{}, {"system_gpu_count": 2}, {"gpu": "b100-pcie"}])
def test_a_block_is_selected_when_all_its_clauses_hold(select, changes):
    assert select(**changes) == (0, PRE_MERGE)


def test_the_stage_chooses_between_blocks(select):
    assert select(stage="post_merge") == (0, "tests/test_slow.py\n")


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"system_gpu_count": 0}, "system_gpu_count is 0, not within 1 to 2"),
        ({"system_gpu_count": "3"}, "system_gpu_count is 3, not within 1 to 2"),
        ({"system_gpu_count": None}, "system_gpu_count is unknown"),
        ({"gpu": "NVIDIA H200"}, "gpu is NVIDIA H200, not *b100* or *b200*"),
        ({"gpu": None}, "gpu is unknown"),
        ({"backend": "tensorrt"}, "backend is tensorrt, not pytorch"),
        ({"backend": None}, "backend is unknown"),
    ],
)
def test_selecting_nothing_fails_and_names_the_clause(select, changes, reason):
    status, output = select(**changes)
    assert status == 1
    assert f"l0_b200.yml:3: {reason}" in output


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_list_saved_on_windows_or_in_other_case_reads_the_same(select, encoding):
    text = LIST.replace("\n", "\r\n").replace("condition", "Condition").replace("l0_b", "L0_B")
    assert select(text, encoding) == (0, PRE_MERGE)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (LIST, "", "1: the list is empty"),
        (LIST, "- tests", "1: a test list must hold `key: value` lines"),
        ("0.0.1", "0.0.2", "1: the list must say `version: 0.0.1`"),
        ("wildcards", "wildcard", "6: unknown key 'wildcard' in a condition"),
        ("gte", "gt", "5: unknown key 'gt' in the range of system_gpu_count"),
        ("lte: 2", "lte: two", "5: lte is 'two'; it must be a number"),
        ("lte: 2", "lte: 0", "5: the range of system_gpu_count is empty"),
        ("'*b200*']", "*b200*]", "7: invalid YAML"),
        ("    wildcards", "\twildcards", "6: invalid YAML"),
        ("ubuntu*", "ubuntu\x00", "8: invalid YAML"),
        ("    wildcards", "    ranges", "6: the key 'ranges' is given twice"),
        ("  tests:\n  - tests/test_slow.py\n", "", "13: the block has no `tests`"),
        ("  - tests/test_slow.py\n", "", "15: tests must be a list of at least one item"),
        ("(90)", "(soon)", "12: TIMEOUT is 'soon'; it must be a number of minutes"),
        ("(90)", "(0)", "12: TIMEOUT is '0'"),
        ("(90)", "90", "12: cannot read 'TIMEOUT 90'"),
        ("(90)", "(90) TIMEOUT (1)", "12: TIMEOUT is given twice"),
        ("TIMEOUT (90)", "SKIP ()", "12: SKIP is empty"),
        ("TIMEOUT (90)", "RETRY (2)", "12: unknown marker RETRY"),
        ("TIMEOUT (90)", "SKIP (bug: hangs)", "12: an entry (quote one that contains `: `)"),
        ('"routing"', '"routing', "11: cannot read '-k \"routing'"),
        ("slow.py\n", "slow.py\n    tests/test_c.py\n", "16: the entry runs into the next line"),
    ],
)
def test_a_malformed_list_gets_its_file_line_and_cause(select, old, new, message):
    status, output = select(LIST.replace(old, new))
    assert status == 2
    assert f"l0_b200.yml:{message}" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--context", "l0_tpu"], "there is no context 'l0_tpu'"),
        (["--context", "l0_cpu", "--match", "{gpu: 1}"], "--match is not valid JSON"),
        (["--context", "l0_cpu", "--match", "[]"], "--match must be a JSON object"),
    ],
)
def test_a_bad_argument_is_named(capsys, arguments, message):
    assert main(["test-list", *arguments]) == 2
    assert message in capsys.readouterr().err


MULTI = "l0_gb200_multi_gpus", "l0_gb200_multi_nodes"


@pytest.mark.parametrize(
    ("gpu", "count", "nodes", "contexts"),
    [
        ("NVIDIA H200, 9.0", 1, 1, ["l0_h200"]),
        ("NVIDIA H100 80GB HBM3, 9.0", 1, 1, ["l0_h200"]),
        ("NVIDIA B200, 10.0", 1, 1, ["l0_b200"]),
        ("NVIDIA GB200, 10.0", 4, 1, ["l0_b200", "l0_gb200_multi_gpus"]),
        ("NVIDIA H100 80GB HBM3, 9.0", 8, 4, ["l0_h200", *MULTI]),
        ("NVIDIA H200, 9.0", 8, 2, ["l0_h200", *MULTI]),
        ("NVIDIA B200, 10.0", 8, 2, ["l0_b200", *MULTI]),
        ("NVIDIA B300 SXM6 AC, 10.3", 8, 2, ["l0_b200", *MULTI]),
        ("NVIDIA GB200, 10.0", 4, 4, ["l0_b200", *MULTI]),
        ("NVIDIA GB300, 10.3", 4, 4, ["l0_b200", *MULTI]),
        ("NVIDIA A100-SXM4-80GB, 8.0", 1, 1, []),
    ],
)
def test_each_machine_gets_its_own_lists(
    tmp_path, monkeypatch, capsys, gpu, count, nodes, contexts
):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\n" + f"echo '{gpu}'\n" * count)
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", str(nodes))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert [main(["test-list", "--context", name]) for name in contexts] == [0] * len(contexts)
    wanted = set(capsys.readouterr().out.splitlines())
    assert main(["test-list", "--gpu"]) == (0 if contexts else 1)
    assert set(capsys.readouterr().out.splitlines()) == wanted


@pytest.mark.parametrize("gpu", ["H100", "H200", "B200", "B300", "GB200", "GB300"])
@pytest.mark.parametrize("target", routing.TARGETS)
def test_a_gate_runs_with_a_gpu_for_each_rank_on_every_kind_that_has_enough(target, gpu, capsys):
    facts = {"gpu": f"NVIDIA {gpu}", "system_gpu_count": routing.target_mapping(target).tp_size}
    assert main(["test-list", "--gpu", "--match", json.dumps(facts)]) == 0
    listed = f"tests/gates/test_{target}.py -m multi_gpu" in capsys.readouterr().out
    assert listed == (facts["system_gpu_count"] > 1)


def test_an_entry_may_hold_spaces_brackets_and_a_comment():
    entry = entries.parse(
        "full:sm100/./t/a.py::test[a b-[c]] -m 'not gpu' xfail (see #4 (old)) TIMEOUT(1.5) # x",
        "f:1",
    )
    assert (entry.hardware, entry.node) == ("sm100", "t/a.py::test[a b-[c]]")
    assert (entry.marks, entry.xfail, entry.minutes) == ("not gpu", "see #4 (old)", 1.5)


@pytest.mark.parametrize(
    ("hardware", "applies"),
    [("sm100", True), ("sm90", False), ("GB200", True), ("B200", False), ("cpu", False)],
)
def test_a_prefix_limits_a_line_to_its_hardware(hardware, applies):
    facts = {"gpu": "NVIDIA GB200", "compute_capability": "10.0"}
    assert entries.parse(f"full:{hardware}/a.py", "f:1").applies_to(facts) == applies
