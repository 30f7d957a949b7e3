"""Carries an original's text into its copies, around their marked blocks."""

import re
from itertools import groupby
from pathlib import Path

from kimi_k3_vl.config import tilings
from kimi_k3_vl.routing import class_name
from kimi_k3_vl.tooling import blocks, drift
from kimi_k3_vl.tooling.drift import Copy, FilePair

Edits = dict[Path, list[str] | None]  # This gives each file's new lines, or None to remove it.


def plan(targets: Path) -> Edits:
    """The edits that bring every copy up to date. Raises `ValueError` where it would guess."""
    edits: Edits = {}
    for copy in filter(None, map(Copy.declared_by, drift.target_directories(targets))):
        if markers := list(drift.markers_in(copy.original)):
            raise ValueError("\n".join(markers))
        if copy.lacks_tilings:
            table = drift.read_lines(copy.original / tilings.FILE_NAME)
            edits[copy.directory / tilings.FILE_NAME] = table
        present = drift.source_files(copy.directory)
        for name in copy.wanted:
            if name not in present:
                lines = drift.read_lines(copy.original / name)
                edits[copy.directory / name] = rename(
                    lines, copy.original.name, copy.directory.name
                )
            elif (lines := _merge(pair := FilePair(copy, name))) != pair.copy:
                edits[copy.directory / name] = lines
        for path in (copy.directory / name for name in present if name not in copy.wanted):
            if any(map(blocks.MARKER.fullmatch, drift.read_lines(path))):
                raise ValueError(f"{path} has marked blocks but no original; move or remove it")
            edits[path] = None
    return edits


def apply(edits: Edits) -> None:
    for path, lines in edits.items():
        if lines is None:
            path.unlink()
        else:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")


def rename(lines: list[str], old: str, new: str) -> list[str]:
    """Rewrites a file of target `old` for target `new`, and marks the lines that name the
    target."""
    renamed = []
    for line in lines:
        if blocks.MARKER.fullmatch(line) or re.match(r"\s*name\b[^=]*=", line):
            line = re.sub(rf"\b{old}\b", new, line)
        renamed.append(re.sub(rf"\b{class_name(old)}\b", class_name(new), line))
    return mark_changes(lines, renamed, new, "its name")


def mark_changes(before: list[str], after: list[str], target: str, reason: str) -> list[str]:
    """`after`, with a block around each unmarked run of lines that differ from `before`'s."""
    marked = {index for block in blocks.parse(after, target) for index in block.lines}
    result = []
    for changed, run in groupby(
        range(len(after)), lambda index: index not in marked and before[index] != after[index]
    ):
        lines = [after[index] for index in run]
        result += blocks.mark(lines, target, reason) if changed else lines
    return result


def _merge(pair: FilePair) -> list[str]:
    for block, placement in zip(pair.blocks, pair.placements, strict=True):
        if not placement.certain:
            raise ValueError(
                f"{pair.paths[1]}:{block.lines.start + 1}: the original changed next to this "
                "block, and it is unclear which lines the block replaces; make that edit by hand"
            )
    spans = blocks.between([block.lines for block in pair.blocks], len(pair.copy))
    their_spans = blocks.between([each.lines for each in pair.placements], len(pair.original))
    merged: list[str] = []
    for number, (theirs, ours) in enumerate(pair.unmarked()):
        new, old = pair.original[theirs.start : theirs.stop], pair.copy[ours.start : ours.stop]
        # The copy keeps its blank lines beside a block, unless the adjacent line has changed.
        if new[:1] == old[:1]:
            merged += pair.copy[spans[number].start : ours.start]
        else:
            merged += pair.original[their_spans[number].start : theirs.start]
        merged += new
        if new[-1:] == old[-1:]:
            merged += pair.copy[ours.stop : spans[number].stop]
        else:
            merged += pair.original[theirs.stop : their_spans[number].stop]
        for block in pair.blocks[number : number + 1]:
            merged += pair.copy[block.lines.start : block.lines.stop]
    return merged
