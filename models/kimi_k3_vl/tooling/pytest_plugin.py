"""`pytest --test-list FILE` runs a list's entries; `--check-lists` audits all the lists."""

import os
from collections.abc import Generator
from pathlib import Path

import pytest

from kimi_k3_vl.tooling import collected, entries, testdb
from kimi_k3_vl.tooling.checkout import Checkout
from kimi_k3_vl.tooling.entries import Entry

MARKERS = (
    "gate: a target's accuracy gate, which the lists name one by one",
    "gpu: needs a CUDA GPU",
    "multi_gpu(count): needs that many GPUs, one for each rank",
    "whole_gpu: needs a CUDA GPU that no other test is using",
    "outside_data(variable): needs files that are not in the repository, in the folder it names",
)


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("test lists")
    group.addoption("--test-list", metavar="FILE", help="run the entries of this list")
    group.addoption("--waives", metavar="FILE", help="default: test_lists/waives.txt")
    group.addoption(
        "--check-lists",
        action="store_true",
        help="fail on a test that is on no list, and on an entry or waiver that names no test",
    )


def pytest_configure(config: pytest.Config) -> None:
    for marker in MARKERS:
        config.addinivalue_line("markers", marker)
    if config.option.test_list is not None or config.option.check_lists:
        try:
            config.pluginmanager.register(ListRun(config))
        except (ValueError, OSError) as error:
            raise pytest.UsageError(str(error)) from None


def pytest_itemcollected(item: pytest.Item) -> None:
    if item.get_closest_marker("multi_gpu"):
        item.add_marker("whole_gpu")
    if item.get_closest_marker("whole_gpu"):
        item.add_marker("gpu")
    if variables := collected.missing_data(item):
        item.add_marker(pytest.mark.skip(reason=f"needs outside data: set {', '.join(variables)}"))


class ListRun:
    """Runs all entries in one session, and keeps track of which of them ran a test."""

    def __init__(self, config: pytest.Config) -> None:
        if config.args_source == pytest.Config.ArgsSource.ARGS:
            raise ValueError("a test list chooses the tests: give no paths, and narrow it with -k")
        self.root = config.rootpath
        self.facts = testdb.local_facts()
        lists = Path(os.path.relpath(Checkout(self.root).test_lists))
        waives = Path(config.option.waives or lists / "waives.txt")
        self.waivers = (
            entries.read_waivers(waives) if config.option.waives or waives.exists() else []
        )
        self.entries = self._read(config.option.test_list)
        self.blocks = testdb.load_directory(lists) if config.option.check_lists else None
        self.tests: dict[Entry, set[str]] = {}
        self.excused: set[str] = set()  # These tests are waived, or lack their outside data.
        self.skipped: dict[str, str] = {}  # This maps a test to its reason for skipping.
        self.problems: list[str] = []
        paths = [
            path for entry in (*self.entries, *self.waivers) for path in entry.paths(self.root)
        ]
        if self.blocks is not None:
            paths += [self.root / path for path in config.getini("testpaths") or ["."]]
        config.args[:] = _outermost(paths)

    def _read(self, name: str | None) -> list[Entry]:
        if name is None:
            return []
        if testdb.is_yaml(path := Path(name)):
            listed = testdb.select(testdb.load(path), self.facts)
        else:
            listed = [entry for entry in entries.read(path) if entry.applies_to(self.facts)]
        if not listed:
            raise ValueError(f"{path} lists no tests")
        for entry in listed:
            if not entry.paths(self.root):
                raise ValueError(entry.problem(collected.nothing_collected(entry, self.root)))
        return listed

    @pytest.hookimpl(wrapper=True)
    def pytest_collection(self, session: pytest.Session) -> Generator[None, object, object]:
        # Under xdist only workers collect, but the controller needs the tests to judge the entries.
        if session.config.pluginmanager.has_plugin("dsession"):
            session.perform_collect()
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_collection_modifyitems(
        self, session: pytest.Session, items: list[pytest.Item]
    ) -> Generator[None, None, None]:
        # A collection error stops the run, even under xdist, or the lists would be blamed for it.
        if session.testsfailed:
            items.clear()
        else:
            try:
                self._select(session.config, items)
            except ValueError as error:
                items.clear()
                raise pytest.UsageError(str(error)) from None
        yield

    def _select(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        problems = [] if self.blocks is None else [*collected.audit(self.blocks, items, self.root)]
        for waiver in self.waivers:
            if not (waived := collected.selected_by(waiver, items)):
                problems.append(waiver.problem("the waiver is stale, since it names no test"))
            elif waiver.applies_to(self.facts):
                self._mark(waiver, waived)
        # A marker added later comes first, so the narrowest entry's timeout is the one that holds.
        for entry in sorted(self.entries, key=lambda entry: len(entry.node)):
            if not (chosen := collected.selected_by(entry, items)):
                problems.append(entry.problem(collected.nothing_collected(entry, self.root)))
            self._mark(entry, chosen)
            self.tests[entry] = {item.nodeid for item in chosen}
        if problems:
            raise ValueError("\n".join(["the test lists and the tests disagree", *problems]))
        self.excused |= {item.nodeid for item in items if collected.missing_data(item)}
        if self.entries:
            listed = set().union(*self.tests.values())
            config.hook.pytest_deselected(items=[i for i in items if i.nodeid not in listed])
            items[:] = [item for item in items if item.nodeid in listed]

    def _mark(self, entry: Entry, items: list[pytest.Item]) -> None:
        for item in items:
            if entry.minutes:
                item.add_marker(pytest.mark.timeout(entry.minutes * 60), append=False)
            if entry.skip:
                item.add_marker(pytest.mark.skip(reason=entry.skip))
                self.excused.add(item.nodeid)
            if entry.xfail:
                reason = f"{entry.xfail} ({entry.origin}; stale once the test passes)"
                item.add_marker(pytest.mark.xfail(reason=reason, strict=True))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (
            report.skipped
            and not hasattr(report, "wasxfail")
            and isinstance(report.longrepr, tuple)
        ):
            self.skipped[report.nodeid] = report.longrepr[2].removeprefix("Skipped: ")

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(session.config, "workerinput"):
            return
        for entry, tests in self.tests.items():
            if (due := tests - self.excused) and due <= self.skipped.keys():
                reasons = "; ".join(sorted({self.skipped[test] for test in due}))
                self.problems.append(entry.problem(f"the entry only skips ({reasons})"))
        if self.problems and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        if self.problems:
            terminalreporter.section("FAILED: listed but not run", red=True)
            terminalreporter.write_line("\n".join(self.problems))


def _outermost(paths: list[Path]) -> list[str]:
    """The paths that exist and lie inside no other, so that pytest collects each test once."""
    found = dict.fromkeys(path for path in paths if path.exists())
    return [str(path) for path in found if not any(parent in found for parent in path.parents)]
