"""Temporary folders in the cache, in which an entry is made before it is moved into place."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock


@contextlib.contextmanager
def scratch_for(entry: Path) -> Iterator[Path]:
    """Holds the entry's file lock, and gives a folder beside it that lasts as long."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    with (
        FileLock(entry.with_name(f"{entry.name}.lock")),
        tempfile.TemporaryDirectory(".scratch", f"{entry.name}.", entry.parent) as folder,
    ):
        yield Path(folder)


def clear_scratch(cache: Path) -> None:
    """Removes the folders of processes that were killed, whose locks are therefore free."""
    for folder in [*cache.glob("sm_*/*.scratch"), *cache.glob("models/*/*.scratch")]:
        lock = folder.with_name(f"{folder.name.rsplit('.', 2)[0]}.lock")
        # A held lock raises a TimeoutError, and a read-only cache another OSError.
        with contextlib.suppress(OSError), FileLock(lock, timeout=0):
            shutil.rmtree(folder)
