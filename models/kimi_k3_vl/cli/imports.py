"""Importing torch quickly."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def without_collection() -> Iterator[None]:
    """The garbage collector would spend a third of torch's import on objects that never die."""
    if "torch" in sys.modules:  # The process is another program's, whose objects may be garbage.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
