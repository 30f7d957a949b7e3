"""Where things are in a checkout of this project, which need not be the one that is installed."""

import ast
from dataclasses import dataclass
from pathlib import Path
from typing import Any

_PACKAGE = Path("models", "kimi_k3_vl")


@dataclass(frozen=True)
class Checkout:
    root: Path

    @classmethod
    def find(cls) -> "Checkout":
        """Finds the checkout around the working directory, or else the one that is installed."""
        for root in (Path.cwd(), *Path.cwd().parents, Path(__file__).parents[3]):
            if (root / _PACKAGE / "routing.py").is_file():
                return cls(root)
        raise ValueError(f"run this in a checkout of the project: no {_PACKAGE} above {Path.cwd()}")

    @property
    def package(self) -> Path:
        return self.root / _PACKAGE

    @property
    def targets(self) -> Path:
        return self.package / "targets"

    @property
    def test_lists(self) -> Path:
        return self.root / "test_lists"

    def gate(self, target: str) -> Path:
        return self.root / "tests" / "gates" / f"test_{target}.py"


def read_text(path: Path) -> str:
    """UTF-8 or UTF-16 text, without its byte order mark and with plain line ends."""
    data = path.read_bytes()
    try:
        text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise ValueError(f"{path}:{line}: this is not UTF-8 text") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def assignment(path: Path, name: str) -> ast.Assign | None:
    """A module's top-level `name = ...`, found without importing it."""
    try:
        module = ast.parse(read_text(path))
    except SyntaxError as error:
        raise ValueError(f"{path}:{error.lineno}: {error.msg}") from None
    for node in module.body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return node
    return None


def constant(path: Path, name: str, default: Any = None) -> Any:
    if (node := assignment(path, name)) is None:
        return default
    try:
        return ast.literal_eval(node.value)
    except ValueError:
        raise ValueError(f"{path}:{node.lineno}: {name} must be a literal") from None
