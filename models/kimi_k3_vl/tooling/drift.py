"""Keeps a copied target equal to its original outside marked blocks, by comparing their text."""

from collections.abc import Iterator
from dataclasses import dataclass
from difflib import SequenceMatcher
from pathlib import Path

from kimi_k3_vl.config import tilings
from kimi_k3_vl.tooling import blocks
from kimi_k3_vl.tooling.checkout import constant, read_text
from kimi_k3_vl.tooling.former_names import TARGET_FILES

MAX_MARKED_SHARE = 1 / 5
_SHOWN_LINES = 5


@dataclass(frozen=True)
class Copy:
    """A target whose `__init__.py` sets `ORIGINAL`, and `OMITTED` for files that it leaves out."""

    directory: Path
    original: Path
    omitted: tuple[str, ...]

    @classmethod
    def declared_by(cls, directory: Path) -> "Copy | None":
        path = directory / "__init__.py"
        original, omitted = constant(path, "ORIGINAL"), constant(path, "OMITTED", ())
        if original is None:
            return None
        source = directory.parent / str(original)
        if source not in target_directories(directory.parent):
            raise ValueError(f"{path}: ORIGINAL is {original!r}, which is not a target")
        if constant(source / "__init__.py", "ORIGINAL") is not None:
            raise ValueError(f"{path}: ORIGINAL is {original!r}, which is itself a copy")
        if not isinstance(omitted, tuple | list) or not all(isinstance(n, str) for n in omitted):
            raise ValueError(
                f'{path}: OMITTED must be a tuple of names, as in ("decode_drafter.py",)'
            )
        files = (f"{name.removesuffix('.py')}.py" for name in omitted)
        return cls(directory, source, tuple(TARGET_FILES.get(file, file) for file in files))

    @property
    def lacks_tilings(self) -> bool:
        own, theirs = self.directory / tilings.FILE_NAME, self.original / tilings.FILE_NAME
        return theirs.exists() and not own.exists()

    @property
    def wanted(self) -> list[str]:
        return [name for name in source_files(self.original) if name not in self.omitted]


class FilePair:
    """One file of a copy, lined up with the original's."""

    def __init__(self, copy: Copy, name: str) -> None:
        self.paths = (copy.original / name, copy.directory / name)
        self.original, self.copy = (read_lines(path) for path in self.paths)
        try:
            self.blocks = blocks.parse(self.copy, copy.directory.name)
        except blocks.MarkerError as error:
            raise ValueError(f"{self.paths[1]}:{error}") from None
        self.placements = blocks.place(self.original, self.copy, self.blocks)

    def unmarked(self) -> Iterator[tuple[range, range]]:
        """Ranges of the original and of the copy that must be equal, in order.

        A block owns the blank lines that touch it.
        """
        theirs = blocks.between([each.lines for each in self.placements], len(self.original))
        ours = blocks.between([each.lines for each in self.blocks], len(self.copy))
        for number, (their_span, our_span) in enumerate(zip(theirs, ours, strict=True)):
            touches = (number > 0, number < len(self.blocks))
            yield _trim(self.original, their_span, *touches), _trim(self.copy, our_span, *touches)

    def problems(self) -> Iterator[str]:
        for theirs, ours in self.unmarked():
            texts = self.original[theirs.start : theirs.stop], self.copy[ours.start : ours.stop]
            for tag, i, i_end, j, j_end in SequenceMatcher(None, *texts, False).get_opcodes():
                if tag != "equal":
                    yield self._difference(theirs[i:i_end], ours[j:j_end])
        for block, placement in zip(self.blocks, self.placements, strict=True):
            replaced = blocks.solid(self.original[placement.lines.start : placement.lines.stop])
            where = f"{self.paths[1]}:{block.lines.start + 1}"
            if replaced == block.body:
                yield f"{where}: the block no longer differs from the original; unmark it"
            elif block.replaces not in (None, len(replaced)):
                yield (
                    f"{where}: the block says that it replaces {block.replaces}, but the original "
                    f"has {len(replaced)} lines there"
                )

    def _difference(self, *spans: range) -> str:
        report = ["a difference outside any marked block"]
        sides = zip(self.paths, (self.original, self.copy), spans, "-+", strict=True)
        for path, lines, span, sign in sides:
            place = f"{span.start + 1}-{span.stop}" if span else f"{span.start + 1} (nothing)"
            report.append(f"  {path}:{place}")
            report += [f"  {sign} {lines[index]}" for index in span[:_SHOWN_LINES]]
        return "\n".join(report)


def target_directories(targets: Path) -> list[Path]:
    return sorted(path.parent for path in targets.glob("*/__init__.py"))


def source_files(directory: Path) -> list[str]:
    names = (path.relative_to(directory).as_posix() for path in directory.rglob("*.py"))
    return sorted(name for name in names if name != "__init__.py")


def read_lines(path: Path) -> list[str]:
    return read_text(path).splitlines()


def check(targets: Path) -> list[str]:
    """Everything that is wrong with the originals and copies in the folder `targets`."""
    problems: list[str] = []
    for directory in target_directories(targets):
        try:
            copy = Copy.declared_by(directory)
            problems += markers_in(directory) if copy is None else _check_copy(copy)
        except ValueError as error:
            problems.append(str(error))
    return problems


def markers_in(original: Path) -> Iterator[str]:
    for name in source_files(original):
        for number, line in enumerate(read_lines(original / name), start=1):
            if blocks.MARKER.fullmatch(line):
                yield f"{original / name}:{number}: a marker in a target that declares no ORIGINAL"


def _check_copy(copy: Copy) -> Iterator[str]:
    present, wanted = set(source_files(copy.directory)), set(copy.wanted)
    for name in sorted(set(copy.omitted) - set(source_files(copy.original))):
        yield f"{copy.directory}: OMITTED names {name}, which the original does not have"
    for name in sorted(wanted - present):
        yield f"{copy.directory / name}: missing; copy it, or name it in OMITTED"
    for name in sorted(present - wanted):
        cause = "is declared OMITTED" if name in copy.omitted else "is not in the original"
        yield f"{copy.directory / name}: this file {cause}"
    if copy.lacks_tilings:
        yield f"{copy.directory / tilings.FILE_NAME}: missing; `kimi-k3 sync-targets` copies it"
    marked = total = 0
    for name in sorted(present & wanted):
        pair = FilePair(copy, name)
        yield from pair.problems()
        marked += sum(len(block.lines) for block in pair.blocks)
        total += len(pair.copy)
    if marked > total * MAX_MARKED_SHARE:
        yield (
            f"{copy.directory}: marked blocks cover {marked} of its {total} lines, "
            f"and may cover at most {MAX_MARKED_SHARE:.0%}"
        )


def _trim(lines: list[str], span: range, head: bool, tail: bool) -> range:
    while head and span and not lines[span[0]].strip():
        span = span[1:]
    while tail and span and not lines[span[-1]].strip():
        span = span[:-1]
    return span
