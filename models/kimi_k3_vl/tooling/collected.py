"""Matches list entries with the tests that pytest collected, and finds the unlisted tests."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import pytest
from _pytest.mark import KeywordMatcher, MarkMatcher
from _pytest.mark.expression import Expression

from kimi_k3_vl.tooling.entries import Entry, ListError
from kimi_k3_vl.tooling.former_names import former_id
from kimi_k3_vl.tooling.testdb import Block

_SHOWN_TESTS = 3


def selected_by(entry: Entry, items: Sequence[pytest.Item]) -> list[pytest.Item]:
    """What `pytest NODE -k KEYWORDS -m MARKS` would run."""
    chosen = [i for i in items if entry.covers(i.nodeid) or entry.covers(former_id(i.nodeid))]
    if entry.keywords:
        keywords = _compile(entry, entry.keywords)
        chosen = [item for item in chosen if keywords.evaluate(_keywords(item))]
    if entry.marks:
        marks = _compile(entry, entry.marks)
        chosen = [
            item for item in chosen if marks.evaluate(MarkMatcher.from_markers(item.iter_markers()))
        ]
    return chosen


def gpus_needed(item: pytest.Item) -> int:
    if marker := item.get_closest_marker("multi_gpu"):
        return marker.args[0]
    return 1 if item.get_closest_marker("gpu") else 0


def missing_data(item: pytest.Item) -> list[str]:
    """The variables that the test declares with `outside_data` and that are not set."""
    declared = [name for marker in item.iter_markers("outside_data") for name in marker.args]
    return [name for name in declared if not os.environ.get(name)]


def audit(blocks: list[Block], items: Sequence[pytest.Item], root: Path) -> Iterator[str]:
    """Entries that select nothing, and tests that no list runs on hardware that they need.

    Each kind of GPU that has a one-GPU list must run every one-GPU test.
    """
    on_cpu: set[pytest.Item] = set()
    on_one_gpu: dict[tuple[str, ...], set[pytest.Item]] = defaultdict(set)
    on_several: set[pytest.Item] = set()
    names: dict[tuple[str, ...], str] = {}
    for block in blocks:
        gpus, kind = block.condition.gpus, block.condition.wildcards.get("gpu", ())
        for entry in block.entries:
            chosen = selected_by(entry, items)
            runnable = {item for item in chosen if gpus_needed(item) <= gpus}
            if not chosen:
                yield entry.problem(nothing_collected(entry, root))
            elif not runnable:
                yield entry.problem("every test of the entry needs more GPUs than its block has")
            if gpus == 1:
                names.setdefault(kind, block.context)
            (on_cpu if gpus == 0 else on_one_gpu[kind] if gpus == 1 else on_several).update(
                runnable
            )
    duties = [(0, "no list for a CPU", on_cpu), (2, "no list for enough GPUs", on_several)]
    duties += [(1, f"no list like {names[kind]}", run) for kind, run in on_one_gpu.items()]
    for need, lists, run in duties if on_one_gpu else [*duties, (1, "no list for a GPU", set())]:
        unlisted = defaultdict(list)
        for item in items:
            if min(gpus_needed(item), 2) == need and item not in run:
                unlisted[item.nodeid.partition("::")[0]].append(item.name)
        for path, tests in unlisted.items():
            more = f" and {len(tests) - _SHOWN_TESTS} more" if len(tests) > _SHOWN_TESTS else ""
            yield f"{path}: on {lists}: {', '.join(tests[:_SHOWN_TESTS])}{more}"


def nothing_collected(entry: Entry, root: Path) -> str:
    detail = "" if entry.paths(root) else f" (there is no {entry.path})"
    return f"the entry collects nothing{detail}"


def _keywords(item: pytest.Item) -> KeywordMatcher:
    former_path, *former_names = former_id(item.nodeid).split("::")
    return KeywordMatcher(
        {*KeywordMatcher.from_item(item)._names, *former_path.split("/"), *former_names}
    )


def _compile(entry: Entry, expression: str) -> Expression:
    try:
        return Expression.compile(expression)
    except Exception as error:  # The parser's error class differs between pytest 8 and 9.
        raise ListError(entry.problem(f"cannot read {expression!r} ({error})")) from None
