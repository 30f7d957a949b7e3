import sys
from pathlib import Path

import pytest

from kimi_k3_vl.tooling import former_names

TESTS = """
import pytest

def test_routing(): assert True
def test_routing_twice(): assert True
@pytest.mark.parametrize("n", [1, 2])
def test_sizes(n): assert n
def test_skips(): pytest.skip("no reason")
@pytest.mark.outside_data("SOME_DATA")
def test_data(): pytest.skip("the data is there, and it still skips")
@pytest.mark.gpu
def test_kernel(): assert True
@pytest.mark.multi_gpu(4)
def test_ranks(): assert True
"""
FILE = "tests/test_a.py"
LISTS = {
    "l0_cpu": ("terms: {stage: pre_merge}", 'tests -m "not gpu"'),
    "l0_h200": ("wildcards: {gpu: '*h200*'}", f"{FILE}::test_kernel"),
    "l0_b200": ("wildcards: {gpu: '*b200*'}", 'tests -m "gpu and not multi_gpu"'),
    "l0_four": ("ranges: {system_gpu_count: {gte: 4}}", "tests -m multi_gpu"),
}


@pytest.fixture
def run(pytester, monkeypatch):
    """Runs pytest on a small project, given its list's lines and changes to `LISTS`."""
    monkeypatch.delenv("SOME_DATA", raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    pytester.makeini("[pytest]\ntestpaths = tests\naddopts = --import-mode=importlib")
    (pytester.mkdir("tests") / "test_a.py").write_text(TESTS)
    lists = pytester.mkdir("test_lists")

    def run(*lines, waives="", options=(), **changes):
        for name, (condition, entry) in LISTS.items():
            block = f"- condition: {{{condition}}}\n  tests:\n  - {changes.get(name, entry)}\n"
            (lists / f"{name}.yml").write_text(f"version: 0.0.1\n{name}:\n{block}")
        (lists / "waives.txt").write_text(waives)
        (pytester.path / "list.txt").write_text("\n".join(lines))
        result = pytester.runpytest_inprocess(
            "-p", "kimi_k3_vl.tooling.pytest_plugin", "--test-list", "list.txt", *options
        )
        result.text = f"{result.stdout}\n{result.stderr}"
        return result

    return run


@pytest.mark.parametrize(
    ("lines", "passed"),
    [
        ([f"{FILE}::test_routing"], 1),
        ([f"{FILE}::test_sizes"], 2),
        ([f"{FILE}::test_sizes[2]", "", "# a comment"], 1),
        ([f'{FILE} -k "routing and not twice"', f"{FILE}::test_sizes"], 3),
        (["tests/ -m gpu"], 2),
        (["tests -k sizes", f"{FILE}::test_sizes[1]"], 2),
    ],
)
def test_a_list_runs_its_entries_once_and_nothing_else(run, lines, passed):
    result = run(*lines)
    result.assert_outcomes(passed=passed)
    assert result.ret == 0


@pytest.mark.parametrize(
    ("line", "waiver", "outcomes"),
    [
        ("tests/csrc", "", {"passed": 2}),
        ("tests/csrc/test_cache.py::test_op[route-a]", "", {"passed": 1}),
        ('tests -k "test_cache and route"', "", {"passed": 1}),
        (
            "tests/ops",
            "tests/csrc/test_cache.py::test_op[route-a] SKIP (old)",
            {"passed": 1, "skipped": 1},
        ),
    ],
)
def test_the_first_releases_names_still_select_tests(
    run, pytester, monkeypatch, line, waiver, outcomes
):
    monkeypatch.delitem(sys.modules, "tests.ops.core.test_build", raising=False)  # the real one
    (moved := pytester.path / "tests/ops/core/test_build.py").parent.mkdir(parents=True)
    moved.write_text(
        "import pytest\n@pytest.mark.parametrize('op', ['select_experts-a', 'gemv-a'])\n"
        "def test_op(op): assert op"
    )
    result = run(line, waives=waiver)
    result.assert_outcomes(**outcomes)
    assert result.ret == 0


def test_each_test_file_that_has_moved_is_where_the_table_says():
    tests = Path(__file__).parents[1]
    assert [path for path in former_names.FILES if not (tests / path).is_file()] == []


def test_a_yaml_list_is_selected_from_and_run(run):
    result = run(options=["--test-list", "test_lists/l0_cpu.yml"])
    result.assert_outcomes(passed=4, skipped=2)


def test_a_timeout_is_in_minutes_and_the_narrowest_entry_sets_it(run, pytester):
    (pytester.path / "tests" / "test_b.py").write_text(
        "def test_limit(request): assert request.node.get_closest_marker('timeout').args == (90,)\n"
        "def test_hangs(): import threading; threading.Event().wait()\n"
    )
    result = run("tests/test_b.py::test_limit TIMEOUT (1.5)", "tests/test_b.py TIMEOUT (0.001)")
    result.assert_outcomes(passed=1, failed=1)
    assert "Timeout" in result.text


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("tests/test_gone.py", "the entry collects nothing (there is no tests/test_gone.py)"),
        (f"{FILE}::test_rout", "the entry collects nothing"),
        (f"{FILE} -k absent", "the entry collects nothing"),
        (f'{FILE} -k "a and"', "cannot read 'a and'"),
        (f"{FILE}::test_skips", "the entry only skips (no reason)"),
        (f'{FILE} -k "test_skips or test_data"', "the entry only skips (no reason)"),
    ],
)
def test_an_entry_that_runs_nothing_fails(run, line, cause):
    result = run(f"{FILE}::test_routing", line)
    assert result.ret != 0
    assert f"list.txt:2: {cause}" in result.text


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{FILE}::test_skips", "list.txt:2: the entry only skips"),
        (f"{FILE}::test_rout", "list.txt:2: the entry collects nothing"),
        (f'{FILE} -k "test_skips or test_sizes"', None),
    ],
)
def test_a_list_is_held_to_the_same_rules_on_several_workers(run, line, cause):
    result = run(f"{FILE}::test_routing", line, options=["-n", "2"])
    if cause:
        assert result.ret != 0 and cause in result.text
    else:
        assert result.ret == 0
        result.assert_outcomes(passed=3, skipped=1)


def test_an_empty_list_fails(run):
    result = run("# nothing")
    assert result.ret != 0
    assert "list.txt lists no tests" in result.text


def test_an_entry_may_skip_for_outside_data_only_while_that_is_missing(run, monkeypatch):
    result = run(f"{FILE}::test_data", options=["-rs"])
    assert result.ret == 0
    assert "set SOME_DATA" in result.text
    monkeypatch.setenv("SOME_DATA", ".")
    assert run(f"{FILE}::test_data").ret == 1


@pytest.mark.parametrize(
    ("prefix", "outcomes"),
    [("", {"skipped": 1}), ("full:cpu/", {"skipped": 1}), ("full:sm100/", {"passed": 1})],
)
def test_a_waiver_skips_its_test_on_its_hardware(run, prefix, outcomes):
    result = run(f"{FILE}::test_routing", waives=f"{prefix}{FILE}::test_routing SKIP (flaky)")
    result.assert_outcomes(**outcomes)
    assert result.ret == 0


def test_a_waiver_lets_a_failing_test_fail(run, pytester):
    (pytester.path / "tests" / "test_b.py").write_text("def test_broken(): assert False")
    result = run("tests/test_b.py", waives="tests/test_b.py::test_broken XFAIL (known)")
    result.assert_outcomes(xfailed=1)
    assert result.ret == 0


@pytest.mark.parametrize(
    ("waiver", "cause"),
    [
        (f"{FILE}::test_gone SKIP (old)", "waives.txt:2: the waiver is stale"),
        ("full:sm100/tests/test_gone.py SKIP (old)", "waives.txt:2: the waiver is stale"),
        (f"{FILE}::test_routing XFAIL (mended)", "waives.txt:2; stale once the test passes"),
        (f"{FILE}::test_routing", "waives.txt:2: a waiver needs SKIP (reason) or XFAIL"),
        ("tests SKIP (all)", "waives.txt:2: a waiver names a file or a test, never a directory"),
    ],
)
def test_a_stale_or_sweeping_waiver_fails(run, waiver, cause):
    result = run(f"{FILE}::test_routing", waives=f"# Waivers\n{waiver}")
    assert result.ret != 0
    assert cause in result.text


def test_lists_that_reach_every_test_pass_the_audit(run):
    run(f"{FILE}::test_routing", options=["--check-lists"]).assert_outcomes(passed=1)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"l0_cpu": 'tests -k "not twice"'}, "on no list for a CPU: test_routing_twice"),
        ({"l0_h200": f"{FILE}::test_routing"}, "on no list like l0_h200: test_kernel"),
        ({"l0_four": f"{FILE}::test_kernel"}, "on no list for enough GPUs: test_ranks"),
        ({"l0_b200": "tests -m multi_gpu"}, "l0_b200.yml:5: every test of the entry needs more"),
        ({"l0_b200": "tests/ops"}, "l0_b200.yml:5: the entry collects nothing"),
    ],
)
def test_the_audit_fails_a_test_that_no_list_runs_where_it_can(run, changes, cause):
    result = run(f"{FILE}::test_routing", options=["--check-lists"], **changes)
    assert result.ret != 0
    assert cause in result.text


@pytest.mark.parametrize("options", [[], ["-n", "2"]], ids=["one process", "workers"])
def test_an_import_error_is_reported_as_itself_and_nothing_runs(run, pytester, options):
    (pytester.path / "tests" / "test_b.py").write_text("import a_missing_module")
    result = run("tests -k twice", options=options)
    assert result.ret != 0
    assert "passed" not in result.parseoutcomes()
    assert "a_missing_module" in result.text
    assert "collects nothing" not in result.text
