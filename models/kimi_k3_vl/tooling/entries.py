"""One line of a test list or of `waives.txt`: `PATH [-k EXPR] [-m EXPR] [TIMEOUT (n)] ...`."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from kimi_k3_vl.tooling.checkout import read_text
from kimi_k3_vl.tooling.former_names import FILES

_HEAD = re.compile(r"(?:(?i:full):(?P<hardware>[^/]+)/)?(?P<node>[^\s\[]+(?:\[.*?\](?=\s|$))?)")
_PART = re.compile(
    r"""\s+(?: (?P<flag>-[km]) \s* (?P<expression>"[^"]*"|'[^']*'|[^\s"']+)
             | (?P<marker>[A-Za-z]+) \s* \( (?P<text>.*?) \) (?=\s*$|\s+[-\#]|\s+[A-Z]+\s*\()
             | \#.* )""",
    re.VERBOSE,
)


class ListError(ValueError):
    """A fault in a test list. The message starts with its file and line."""


@dataclass(frozen=True)
class Entry:
    origin: str = field(compare=False)  # This is the entry's place, as `file:line`.
    text: str = field(compare=False)
    node: str  # This is a directory, a file or a pytest node id, from the root of the checkout.
    hardware: str | None = None  # This comes from the prefix `full:HARDWARE/`.
    keywords: str | None = None
    marks: str | None = None
    minutes: float | None = None
    skip: str | None = None
    xfail: str | None = None

    @property
    def path(self) -> str:
        return self.node.partition("::")[0]

    def paths(self, root: Path) -> list[Path]:
        """The files and folders that hold its tests, including those that have moved out."""
        moved = [now for now, then in FILES.items() if f"tests/{then}/".startswith(f"{self.path}/")]
        candidates = [root / self.path, *(root / "tests" / path for path in moved)]
        return [path for path in candidates if path.exists()]

    def covers(self, node_id: str) -> bool:
        """Whether a test lies under this entry's node, `-k` and `-m` aside."""
        below = tuple(self.node + separator for separator in ("/", "::", "["))
        return self.node in (node_id, ".") or node_id.startswith(below)

    def applies_to(self, facts: dict[str, object]) -> bool:
        if self.hardware is None:
            return True
        hardware = self.hardware.lower()
        if sm := re.fullmatch(r"sm_?(\d+)(\d)", hardware):
            return str(facts.get("compute_capability")) == f"{sm[1]}.{sm[2]}"
        gpu = str(facts.get("gpu", "cpu")).lower()
        return re.search(rf"(?<![a-z0-9]){re.escape(hardware)}(?![a-z0-9])", gpu) is not None

    def problem(self, cause: str) -> str:
        return f"{self.origin}: {cause}: {self.text}"


def parse(text: str, origin: str) -> Entry:
    text = text.strip()
    if not (head := _HEAD.match(text)):
        raise ListError(f"{origin}: an entry must start with a path, not {text!r}")
    parts: dict[str, str] = {}
    position = head.end()
    while position < len(text):
        if not (part := _PART.match(text, position)):
            raise ListError(
                f"{origin}: cannot read {text[position:].strip()!r}; a path may be followed by "
                "-k EXPR, -m EXPR, TIMEOUT (minutes), SKIP (reason) or XFAIL (reason)"
            )
        position = part.end()
        if not (name := part["flag"] or (part["marker"] or "").upper()):
            continue
        value = part["expression"].strip("\"'") if part["flag"] else part["text"].strip()
        if name not in ("-k", "-m", "TIMEOUT", "SKIP", "XFAIL"):
            raise ListError(f"{origin}: unknown marker {name}; use TIMEOUT, SKIP or XFAIL")
        if name in parts or not value:
            raise ListError(f"{origin}: {name} is {'given twice' if value else 'empty'}")
        parts[name] = value
    path, separator, test = head["node"].partition("::")
    return Entry(
        origin=origin,
        text=text,
        node=f"{PurePosixPath(path)}{separator}{test}",
        hardware=head["hardware"],
        keywords=parts.get("-k"),
        marks=parts.get("-m"),
        minutes=_minutes(parts["TIMEOUT"], origin) if "TIMEOUT" in parts else None,
        skip=parts.get("SKIP"),
        xfail=parts.get("XFAIL"),
    )


def read(path: Path) -> list[Entry]:
    """Reads a file that has one entry on each line."""
    lines = enumerate(read_text(path).split("\n"), start=1)
    return [parse(line, f"{path}:{n}") for n, line in lines if line.strip()[:1] not in ("", "#")]


def read_waivers(path: Path) -> list[Entry]:
    waivers = read(path)
    for waiver in waivers:
        if not (waiver.skip or waiver.xfail):
            raise ListError(waiver.problem("a waiver needs SKIP (reason) or XFAIL (reason)"))
        if not waiver.path.endswith(".py"):
            raise ListError(waiver.problem("a waiver names a file or a test, never a directory"))
    return waivers


def _minutes(text: str, origin: str) -> float:
    try:
        if 0 < (minutes := float(text)) < math.inf:
            return minutes
    except ValueError:
        pass
    raise ListError(f"{origin}: TIMEOUT is {text!r}; it must be a number of minutes above 0")
