"""A copied file's marked blocks, and which lines of its original each one stands for."""

import functools
import re
from collections import Counter
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import accumulate, pairwise

MARKER = re.compile(r"\s*#\s*(>>>|<<<)\s*(.*?)\s*")
_COUNT = re.compile(r"\(replaces (\d+) lines?\)\s*$")
_RESEMBLANCE = 0.5  # Two texts that share fewer of their tokens than this are unrelated.


class MarkerError(ValueError):
    def __init__(self, index: int, cause: str) -> None:
        super().__init__(f"{index + 1}: {cause}")


@dataclass(frozen=True)
class Block:
    lines: range  # These are lines of the copy, and include both markers.
    body: tuple[str, ...]  # It leaves out blank lines.
    replaces: int | None  # The marker may count the original's non-blank lines that it replaces.


@dataclass(frozen=True)
class Placement:
    lines: range  # These are lines of the original.
    certain: bool


def mark(lines: list[str], target: str, reason: str) -> list[str]:
    """Puts markers around `lines`, as a block that replaces the same number of lines."""
    count = len(solid(lines))
    first, last = (line[: len(line) - len(line.lstrip())] for line in (lines[0], lines[-1]))
    last += "    " if lines[-1].endswith(":") else ""
    opening = f"{first}# >>> {target}: {reason} (replaces {count} line{'s' * (count != 1)})"
    return [opening, *lines, f"{last}# <<< {target}"]


def solid(lines: list[str]) -> tuple[str, ...]:
    return tuple(line for line in lines if line.strip())


def parse(lines: list[str], target: str) -> list[Block]:
    blocks, opened = [], None
    for index, line in enumerate(lines):
        if not (marker := MARKER.fullmatch(line)):
            continue
        if marker[1] == ">>>":
            name, _, reason = marker[2].partition(":")
            if opened is not None:
                raise MarkerError(index, f"a block opens inside the one from line {opened + 1}")
            if name.strip() != target:
                raise MarkerError(index, f"the marker must be `# >>> {target}: REASON`")
            if not _COUNT.sub("", reason).strip():
                raise MarkerError(index, "the block gives no reason")
            opened = index
        elif opened is None:
            raise MarkerError(index, "this closes no block")
        elif marker[2] != target:
            raise MarkerError(index, f"the marker must be `# <<< {target}` and nothing more")
        else:
            count = _COUNT.search(lines[opened])
            body = solid(lines[opened + 1 : index])
            blocks.append(Block(range(opened, index + 1), body, int(count[1]) if count else None))
            opened = None
    if opened is not None:
        raise MarkerError(opened, "the block is never closed")
    return blocks


def between(spans: list[range], length: int) -> list[range]:
    """The ranges before, between and after `spans`."""
    edges = [0, *(edge for span in spans for edge in (span.start, span.stop)), length]
    return [range(*pair) for pair in zip(edges[::2], edges[1::2], strict=True)]


def place(original: list[str], copy: list[str], blocks: list[Block]) -> list[Placement]:
    """Where each block goes in the original, which may have been edited since the copy was made.

    The copy's unmarked lines are matched with the original's, blank lines aside. What is left
    over around a block is shared out between it and its unmatched neighbours.
    """
    skeleton: list[str | Block] = []
    for number, span in enumerate(between([block.lines for block in blocks], len(copy))):
        skeleton += [*solid(copy[span.start : span.stop]), *blocks[number : number + 1]]
    # The empty line at each end pins the first and last runs of matches to the files' ends.
    ours: list[str | Block] = ["", *skeleton, ""]
    theirs = ["", *solid(original), ""]
    index = [-1, *(i for i, line in enumerate(original) if line.strip())]
    placements = []
    for _, i, i_end, j, j_end in SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes():
        pieces: list[tuple[str, ...] | Block] = [()]
        for item in filter(None, ours[i:i_end]):
            if isinstance(item, Block):
                pieces += [item, ()]
            elif isinstance(last := pieces[-1], tuple):
                pieces[-1] = (*last, item)
        if len(pieces) == 1:
            continue
        j, j_end = max(j, 1), max(min(j_end, len(index)), 1)
        sizes, certain = _share_out(pieces, theirs[j:j_end])
        for start, stop in list(pairwise(accumulate(sizes, initial=j)))[1::2]:
            end = index[stop - 1] + 1
            placements.append(Placement(range(index[start] if stop > start else end, end), certain))
    return placements


def _share_out(pieces: list[tuple[str, ...] | Block], gap: list[str]) -> tuple[list[int], bool]:
    """Divides `gap` among the pieces by resemblance, and says whether the best division is unique.

    Pieces alternate between unmarked lines and blocks. A block with no count takes whatever lies
    beside it, unless unmarked lines that lost their match do.
    """
    counts = [piece.replaces if isinstance(piece, Block) else None for piece in pieces]
    if sum(count or 0 for count in counts) > len(gap):
        counts = [None] * len(pieces)

    @functools.cache
    def best(number: int, start: int) -> list[tuple[float, list[int]]]:
        if number == len(pieces):
            return [(0.0, [])] if start == len(gap) else []
        piece = pieces[number]
        neighbours = [n for n in (number - 1, number + 1) if 0 <= n < len(pieces)]
        sizes = range(len(gap) - start + 1)
        if (count := counts[number]) is not None:
            sizes = sizes[count : count + 1]
        elif piece == () and any(counts[n] is None for n in neighbours):
            sizes = sizes[:1]
        text = piece.body if isinstance(piece, Block) else piece
        ways = [
            (score + _resemblance(text, gap[start : start + size]), [size, *rest])
            for size in sizes
            for score, rest in best(number + 1, start + size)
        ]
        return sorted(ways, reverse=True)[:2]

    (score, sizes), *others = best(0, 0)
    # Blocks that touch may share their lines in any way: the unmarked text is the same.
    return sizes, all(score > other + 1e-9 or sizes[::2] == rest[::2] for other, rest in others)


def _resemblance(ours: tuple[str, ...], theirs: list[str]) -> float:
    a, b = (Counter(re.findall(r"\w+|\S", "\n".join(lines))) for lines in (ours, theirs))
    share = 2 * (a & b).total() / max(a.total() + b.total(), 1)
    return share if share >= _RESEMBLANCE else 0.0
