"""Lets a long computation with no exchanges in it tell a watchdog that it is advancing."""

import threading
from collections.abc import Callable

_thread = threading.local()


def listen(on_beat: Callable[[], None]) -> None:
    """From now on, each `beat` of the calling thread calls `on_beat`."""
    _thread.on_beat = on_beat


def beat() -> None:
    if on_beat := vars(_thread).get("on_beat"):
        on_beat()
