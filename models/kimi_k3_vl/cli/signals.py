"""Ends a job on SIGTERM or Ctrl-C, even if its main thread is stuck in a library."""

import logging
import os
import select
import signal
import threading
import time
from collections.abc import Callable
from typing import NoReturn

logger = logging.getLogger(__name__)

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def watch(stop: Callable[[], None], abort: Callable[[], NoReturn], seconds: float) -> None:
    """The first signal calls `stop`. A second one, or `seconds` without an exit, calls `abort`.

    Python runs a handler only when the main thread returns to the interpreter, which it does not
    from a barrier with a stopped rank. So a thread reads the signals from the wakeup pipe.
    """
    reader, writer = os.pipe()
    os.set_blocking(writer, False)
    signal.set_wakeup_fd(writer)
    for number in _SIGNALS:
        signal.signal(number, lambda *_: None)

    def signalled(until: float | None) -> bool:
        while select.select([reader], [], [], until and max(0, until - time.monotonic()))[0]:
            if os.read(reader, 1)[0] in _SIGNALS:
                return True
        return False

    def run() -> None:
        signalled(None)
        logger.info("finishing the open requests; a second signal ends the job at once")
        stop()
        second = signalled(time.monotonic() + seconds)
        logger.error("ending the job %s", "on a second signal" if second else "at its deadline")
        abort()

    threading.Thread(target=run, name="signals", daemon=True).start()
