"""The demonstration model: a miniature K3 that ships in the package. Imports no torch."""

import hashlib
import tempfile
from pathlib import Path

from kimi_k3_vl.config.environment import cache_folder

NAME = "demo"
STORED = Path(__file__).with_name("model")
DRAFTERS = {f"{NAME}-{kind}": STORED.with_name(kind) for kind in ("dspark", "dflash")}


def is_demo(model: str | Path) -> bool:
    """A checkpoint of the user's own in `./demo` keeps its name."""
    return str(model) == NAME and not Path(NAME, "config.json").exists()


def locate(model: str | Path) -> Path:
    """The folder that a model path names. `demo` is expanded into the cache on first use."""
    if str(model) in DRAFTERS and not Path(model, "config.json").exists():
        return DRAFTERS[str(model)]
    if not is_demo(model):
        return Path(model).expanduser()
    sources = [*sorted(STORED.iterdir()), Path(__file__).parents[1] / "weights/narrow.py"]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    folder = cache_folder() / "models" / digest[:16] / NAME
    if not folder.exists():
        try:
            _expand(folder)
        except OSError as error:
            raise OSError(
                f"cannot expand the demo model into {folder}: {error.strerror or error}; "
                "set KIMI_K3_CACHE to a folder that can be written"
            ) from None
    return folder


def _expand(folder: Path) -> None:
    """The folder appears whole or not at all, however many processes start at once."""
    from filelock import FileLock

    from kimi_k3_vl.weights.narrow import publish

    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                publish(STORED, Path(scratch, NAME))
                Path(scratch, NAME).rename(folder)
