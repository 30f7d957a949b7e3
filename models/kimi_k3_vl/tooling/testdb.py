"""Test lists in TensorRT-LLM's test-db schema, and selection from them by a machine's facts."""

import fnmatch
import math
import os
import platform
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import yaml

from kimi_k3_vl.config import machine
from kimi_k3_vl.tooling import entries
from kimi_k3_vl.tooling.checkout import read_text
from kimi_k3_vl.tooling.entries import Entry, ListError

VERSION = "0.0.1"
Facts = dict[str, object]


@dataclass(frozen=True)
class Condition:
    ranges: dict[str, tuple[float, float]]  # Both bounds are inclusive.
    wildcards: dict[str, tuple[str, ...]]
    terms: dict[str, str]

    @property
    def gpus(self) -> int:
        """The fewest GPUs that a matching machine has."""
        least = self.ranges.get("system_gpu_count", (0, 0))[0]
        return int(max(least, "gpu" in self.wildcards))

    def unmet(self, facts: Facts) -> Iterator[str]:
        """Each clause that fails. A missing fact fails its clause."""
        known = {name.lower(): str(fact) for name, fact in facts.items() if fact is not None}
        for name, (low, high) in self.ranges.items():
            if not low <= _number(known.get(name, "")) <= high:
                span = f"at least {low:g}" if high == math.inf else f"within {low:g} to {high:g}"
                yield f"{name} is {known.get(name, 'unknown')}, not {span}"
        for name, patterns in self.wildcards.items():
            if name not in known or not any(
                fnmatch.fnmatchcase(known[name].lower(), pattern.lower()) for pattern in patterns
            ):
                yield f"{name} is {known.get(name, 'unknown')}, not {' or '.join(patterns)}"
        for name, term in self.terms.items():
            if name not in known or not (
                known[name].lower() == term.lower() or _number(known[name]) == _number(term)
            ):
                yield f"{name} is {known.get(name, 'unknown')}, not {term}"


@dataclass(frozen=True)
class Block:
    path: Path
    line: int
    context: str
    condition: Condition
    entries: tuple[Entry, ...]


def local_facts() -> Facts:
    """This machine's facts, and the stage and backend that apply unless a CI stage gives others."""
    gpus = machine.gpus()
    nodes = int(os.environ.get("SLURM_JOB_NUM_NODES") or 1)
    facts: Facts = {"stage": "pre_merge", "backend": "pytorch", "cpu": platform.machine()}
    facts["system_gpu_count"] = len(gpus) * nodes
    if gpus:
        facts |= {"gpu": gpus[0].name, "compute_capability": gpus[0].compute_capability}
    with suppress(OSError):
        facts["linux_distribution_name"] = platform.freedesktop_os_release()["ID"]
    return facts


def load_directory(directory: Path) -> list[Block]:
    paths = sorted(path for path in directory.iterdir() if is_yaml(path))
    return [block for path in paths for block in load(path)]


def is_yaml(path: Path) -> bool:
    return path.suffix.lower() in (".yml", ".yaml")


def select(blocks: list[Block], facts: Facts) -> list[Entry]:
    """The entries of the blocks that match. Raises `ListError` if none does, saying why."""
    chosen: list[Entry] = []
    reasons = []
    for block in blocks:
        if unmet := "; ".join(block.condition.unmet(facts)):
            reasons.append(f"{block.path}:{block.line}: {unmet}")
        else:
            chosen += [entry for entry in block.entries if entry.applies_to(facts)]
    if not chosen:
        raise ListError("\n".join(["no tests are listed for this machine", *reasons]))
    return list(dict.fromkeys(chosen))


def load(path: Path) -> list[Block]:
    text = read_text(path)
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        marks = [mark.line + 1 for mark in (error.problem_mark, error.context_mark) if mark]
        start = f" ({error.context} from line {marks[-1]})" if error.context else ""
        raise ListError(f"{path}:{marks[0]}: invalid YAML: {error.problem}{start}") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise ListError(f"{path}:{line}: invalid YAML: {error.reason}") from None
    if root is None:
        raise ListError(f"{path}:1: the list is empty")
    return list(_Reader(path).blocks(root))


@dataclass(frozen=True)
class _Reader:
    """Walks YAML nodes instead of values, because nodes know their lines."""

    path: Path

    def blocks(self, root: yaml.Node) -> Iterator[Block]:
        contexts = self.mapping(root, "a test list")
        version = contexts.pop("version", None)
        if version is None or self.scalar(version, "version") != VERSION:
            raise self.error(version or root, f"the list must say `version: {VERSION}`")
        if not contexts:
            raise self.error(root, "the list has no context")
        for context, blocks in contexts.items():
            for block in self.sequence(blocks, f"context {context}"):
                fields = self.mapping(block, "a block", ("condition", "tests"))
                if missing := {"condition", "tests"} - set(fields):
                    raise self.error(block, f"the block has no `{min(missing)}`")
                condition = self.condition(fields["condition"])
                tests = tuple(map(self.entry, self.sequence(fields["tests"], "tests")))
                yield Block(self.path, block.start_mark.line + 1, context, condition, tests)

    def condition(self, node: yaml.Node) -> Condition:
        kinds = self.mapping(node, "a condition", ("ranges", "wildcards", "terms"))
        ranges, wildcards, terms = (
            self.mapping(kinds[kind], kind) if kind in kinds else {}
            for kind in ("ranges", "wildcards", "terms")
        )
        return Condition(
            {name: self.bounds(bounds, name) for name, bounds in ranges.items()},
            {name: self.patterns(patterns, name) for name, patterns in wildcards.items()},
            {name: self.scalar(term, name) for name, term in terms.items()},
        )

    def bounds(self, node: yaml.Node, name: str) -> tuple[float, float]:
        bounds = {"gte": -math.inf, "lte": math.inf}
        for key, bound in self.mapping(node, f"the range of {name}", tuple(bounds)).items():
            bounds[key] = _number(self.scalar(bound, key))
            if math.isnan(bounds[key]):
                raise self.error(bound, f"{key} is {bound.value!r}; it must be a number")
        if bounds["gte"] > bounds["lte"]:
            raise self.error(node, f"the range of {name} is empty: gte is above lte")
        return bounds["gte"], bounds["lte"]

    def patterns(self, node: yaml.Node, name: str) -> tuple[str, ...]:
        nodes = [node] if isinstance(node, yaml.ScalarNode) else self.sequence(node, name)
        return tuple(self.scalar(pattern, f"a pattern of {name}") for pattern in nodes)

    def entry(self, node: yaml.Node) -> Entry:
        text = self.scalar(node, "an entry (quote one that contains `: `)")
        if node.start_mark.line != node.end_mark.line:
            raise self.error(node, "the entry runs into the next line, which may lack its `- `")
        return entries.parse(text, f"{self.path}:{node.start_mark.line + 1}")

    def mapping(
        self, node: yaml.Node, what: str, keys: tuple[str, ...] = ()
    ) -> dict[str, yaml.Node]:
        if not isinstance(node, yaml.MappingNode):
            raise self.error(node, f"{what} must hold `key: value` lines")
        fields = {}
        for key, value in node.value:
            name = self.scalar(key, "a key").lower()
            if keys and name not in keys:
                raise self.error(key, f"unknown key {key.value!r} in {what}; use {', '.join(keys)}")
            if name in fields:
                raise self.error(key, f"the key {name!r} is given twice")
            fields[name] = value
        return fields

    def sequence(self, node: yaml.Node, what: str) -> list[yaml.Node]:
        if not isinstance(node, yaml.SequenceNode) or not node.value:
            raise self.error(node, f"{what} must be a list of at least one item")
        return node.value

    def scalar(self, node: yaml.Node, what: str) -> str:
        if not isinstance(node, yaml.ScalarNode) or not node.value.strip():
            raise self.error(node, f"{what} must be one value")
        return node.value.strip()

    def error(self, node: yaml.Node, cause: str) -> ListError:
        return ListError(f"{self.path}:{node.start_mark.line + 1}: {cause}")


def _number(text: str) -> float:
    """Gives NaN for a fact that is not a number, so that it fails every comparison."""
    try:
        return float(text)
    except ValueError:
        return math.nan
